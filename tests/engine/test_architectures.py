"""Every architecture against the logits that transformers gave for a tiny model of it, with random weights."""

import numpy as np
import pytest

from tests.engine.models import DATA, TOLERANCE, fixture, llama_tensors, load, write_variation
from tests.rig import error

NAMES = sorted(path.stem for path in DATA.glob("*.npz") if path.stem != "llama")
# Between them, these have nearly every kind of block.
QUICK = ("deepseek2", "gemma4", "gpt2", "nemotron_h_moe", "phi3", "qwen35moe", "qwen4exp")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_logits_agree_with_transformers_at_any_chunk_size(name):
    path, tokens, expected = fixture(name)
    with load(path) as model:
        errors = {chunk: error(model.logits(tokens, chunk), expected) for chunk in (1, 7, None)}
        (piece,) = model.generate(tokens[:30], 1, temperature=0)  # the way that keeps only the last row
    assert max(errors.values()) <= (2e-2 if name == "gpt-oss" else TOLERANCE), errors
    assert piece.token == np.argmax(expected[29])


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.slow
def test_scales_of_whole_tensors_and_gates_of_another_type(name, tmp_path):
    """The same model: each matrix is divided by powers of two that its scales undo, as in NVFP4 files."""
    original, tokens, expected = fixture(name)
    rng, tensors = np.random.default_rng(0), {}
    for key, values in llama_tensors(original).items():
        if key.startswith("blk.") and values.dtype == np.float16:
            scales = 2 ** rng.integers(-3, 0, (*values.shape[:-2], 1, 1)).astype(np.float32)
            tensors[key] = (values / scales).astype(np.float32 if "0.ffn_gate" in key else np.float16)
            tensors[key.replace(".weight", ".scale")] = scales.ravel()
    with load(write_variation(tmp_path / "model.gguf", tensors, original=original)) as model:
        assert max(error(model.logits(tokens, chunk), expected) for chunk in (1, None)) <= TOLERANCE
