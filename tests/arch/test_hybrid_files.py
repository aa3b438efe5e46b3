"""Files with routing and Mamba-2: what they may leave out, and the sizes that are refused."""

import pytest

from tests.arch.variants import survey, worst_error, write
from tests.engine.models import TOLERANCE, fixture
from vkinfer import VkinferError


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("lfm2moe", {".expert_gating_func": None}),
        ("nemotron_h_moe", {".attention.layer_norm_epsilon": None, ".attention.layer_norm_rms_epsilon": 1e-5}),
        ("nemotron_h_moe", {".expert_shared_feed_forward_length": None, ".expert_shared_count": 2}),
        (
            "nemotron_h_moe",
            {".expert_feed_forward_length": [0, 32, 0, 0, 32, 0, 32], ".expert_used_count": [0, 2, 0, 0, 2, 0, 2]},
        ),
    ],
    ids=str,
)
def test_other_ways_to_say_the_same(name, keys, tmp_path):
    _, tokens, expected = fixture(name)
    assert worst_error(write(tmp_path / "model.gguf", name, keys), tokens[:20], expected[:20], [None]) <= TOLERANCE


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("nemotron_h_moe", {".expert_group_count": 3}, "expert_group_count"),
        ("nemotron_h_moe", {".expert_group_count": 8}, "fewer than 2 experts"),
        ("nemotron_h_moe", {".expert_gating_func": 3}, "exp_probs_b"),
        ("nemotron_h_moe", {".moe_latent_size": 32}, "ffn_latent_down"),
        ("nemotron_h_moe", {".ssm.group_count": 3}, "3 groups"),
        ("nemotron_h_moe", {".ssm.dt_b_c_rms": True}, "ssm.dt_b_c_rms"),
        ("nemotron_h_moe", {".hidden_activation": "silu"}, "hidden_activation"),
        ("granitehybrid", {".ssm.time_step_rank": 3}, "3 Mamba heads"),
        ("granitehybrid", {".ssm.state_size": 512}, "ssm.state_size"),
        ("granitehybrid", {".ssm.conv_kernel": 3}, "ssm_conv1d"),
        ("lfm2moe", {".expert_shared_count": 1}, "ffn_gate_shexp"),
        ("lfm2moe", {".shortconv.l_cache": 9}, "shortconv.l_cache"),
    ],
    ids=str,
)
def test_what_cannot_be_run_is_refused_with_its_cause(name, keys, cause, tmp_path):
    with pytest.raises(VkinferError, match=cause):
        survey(write(tmp_path / "model.gguf", name, keys))
