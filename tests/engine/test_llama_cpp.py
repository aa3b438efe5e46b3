"""What the recorded models leave out, against llama.cpp on the CPU."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import synth
from agree import TOKENS, differences, peer_logits
from shapes import SHAPES

from tests.engine.models import DATA, TOLERANCE, load, write_variation

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama-perplexity is not on the PATH"),
]

SMALL = {"width": 64, "heads": 2, "kv_heads": 1, "ffn": 64, "vocab": 320}
VARIATIONS = {
    "Qwen3.5's heads of 256 and states of 128": replace(SHAPES["qwen35-9b"], **SMALL, layers=4, delta=(1, 2, 128)),
    "Gemma 4's heads of 512, and spare tensors on shared layers": replace(
        SHAPES["gemma4-e4b"],
        **SMALL,
        layers=12,
        window=20,
        global_heads=(1, 512),
        settings={"embedding_length_per_layer_input": 24, "attention.shared_kv_layers": 6},
    ),
    "Gemma 3 27B's scale": replace(SHAPES["tiny"], **SMALL, arch="gemma3", layers=62, head=16, window=20, tied=True),
}


def errors(path, ctx=TOKENS, theirs=None):
    """Of each position, in prefill and in decode. llama.cpp may be given another file of the same weights."""
    tokens, expected = peer_logits(str(theirs or path), "--device", "none", "--threads", "1")
    with load(path, ctx) as model:
        return np.array([differences(model.logits(tokens, n)[TOKENS // 2 : -1], expected) for n in (None, 1)])


@pytest.mark.parametrize("shape", VARIATIONS.values(), ids=VARIATIONS)
def test_real_checkpoints_habits(shape, tmp_path):
    synth.write(tmp_path / "model.gguf", shape, "f16")
    assert errors(tmp_path / "model.gguf").max() <= TOLERANCE


def test_longrope_takes_its_short_factors_for_a_short_sequence_in_any_context(tmp_path):
    metadata = {"phi3.rope.scaling.original_context_length": 256}
    path = write_variation(tmp_path / "model.gguf", None, metadata, DATA / "phi3.gguf")
    assert errors(path, ctx=None).max() <= TOLERANCE


def test_granite_without_rope(tmp_path):
    path = write_variation(
        tmp_path / "model.gguf", None, {"granite.rope.scaling.finetuned": False}, DATA / "granite.gguf"
    )
    assert errors(path).max() <= TOLERANCE


def test_quantized_experts(tmp_path):
    # llama.cpp rounds its activations to 8 bits, which now and then changes a choice of expert: hence the median.
    synth.write(tmp_path / "model.gguf", SHAPES["tiny-moe"], "q4_k_m")
    assert np.median(errors(tmp_path / "model.gguf"), axis=1).max() <= 3 * TOLERANCE
