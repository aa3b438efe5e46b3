"""A model whose matrices are stored in a rotated basis gives the logits that transformers gave for the plain one."""

import re

import numpy as np
import pytest

from tests.arch.variants import survey, tensors_of, worst_error, write
from tests.engine.models import TOLERANCE, fixture
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import read_gguf

LAYERS = r"output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ssm_out)"


def hadamard(size):
    """Sylvester's matrix: an element is negative if its row and column have an odd number of bits in common."""
    return np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]) / np.sqrt(size)


def write_rotated(path, name, layers=LAYERS, table=True, signed=True, block=32, **changes):
    """With the keys that llama.cpp's converter writes, except for `changes`."""
    tensors, metadata, random = tensors_of(name), read_gguf(fixture(name)[0]).metadata, np.random.default_rng(0)
    names = [tensor for tensor in tensors if re.fullmatch(rf"({layers})\.weight", tensor)]
    tables = ["token_embd.weight"] * table
    widths = sorted({tensors[tensor].shape[-1] for tensor in names + tables})
    signs = {width: random.choice([-1, 1] if signed else [1], width) for width in widths}
    grouped = name.startswith("qwen35") and any("ssm_out" in tensor for tensor in names)
    for tensor in names + tables:
        values = tensors[tensor].astype(np.float64)
        if grouped and "ssm_out" in tensor:  # back to transformers' order of heads
            keys, heads = (metadata.integer(f"{name}.ssm.{key}") for key in ("group_count", "time_step_rank"))
            values = values.reshape(len(values), heads // keys, keys, -1).swapaxes(1, 2).reshape(values.shape)
        turned = (values * signs[values.shape[-1]]).reshape(-1, block) @ hadamard(block)
        tensors[tensor] = turned.reshape(values.shape).astype(np.float16)
    tied = table and "output.weight" not in tensors
    keys = {
        "version": 2 if tied else 1,
        "tied_output": tied or None,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if signed else "identity",
        "weight_names": names,
        "inverse_weight_names": tables or None,
        "sign_widths": widths if signed else None,
        "sign_values": np.concatenate(list(signs.values())).tolist() if signed else None,
        "gdn_v_grouped": grouped or None,
    }
    return write(path, name, {f"prism.hadamard.{key}": value for key, value in (keys | changes).items()}, tensors)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen35", {}),
        ("llama", {"block": 64}),
        pytest.param("qwen35moe", {}, marks=pytest.mark.slow),
        pytest.param("qwen3", {"layers": r"blk.*(attn_k|ffn_down)", "table": False}, marks=pytest.mark.slow),
        pytest.param("qwen3moe", {"signed": False, "block": 4}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_logits_are_those_of_the_plain_model(name, options, tmp_path):
    _, tokens, expected = fixture(name)
    assert worst_error(write_rotated(tmp_path / "model.gguf", name, **options), tokens, expected) <= TOLERANCE


@pytest.mark.parametrize(
    "change",
    [
        {"version": 3},
        {"transform": "paley"},
        {"axis": "output"},
        {"block_size": 48},
        {"block_size": 256},
        {"block_size": 0},
        {"sign_mode": "seeded"},
        {"sign_widths": [64]},
        {"sign_values": [2] * 320},
        {"weight_names": ["blk.0.attn_norm.weight"]},
        {"weight_names": ["blk.9.attn_q.weight"]},
        {"inverse_weight_names": ["output.weight"]},
        {"invented_tomorrow": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_transform_is_refused_by_name(change, tmp_path):
    with pytest.raises(VkinferError, match=rf"prism\.hadamard\.{next(iter(change))}"):
        survey(write_rotated(tmp_path / "model.gguf", "llama", **change))


def test_a_gate_that_is_rotated_without_its_partner_is_refused(tmp_path):
    with pytest.raises(VkinferError, match=r"only one of 'blk\.0\.ffn_gate"):
        survey(write_rotated(tmp_path / "model.gguf", "llama", layers=r"blk.*ffn_gate"))
