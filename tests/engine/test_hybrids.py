"""Whole models with Mamba-2: repeatable despite its chunks, and like llama.cpp at its real head sizes."""

import shutil
import subprocess
from dataclasses import replace

import pytest
import synth
from shapes import SHAPES

from tests.engine import test_batching, test_llama_cpp, test_prefix_reuse
from tests.engine.models import DATA, TOLERANCE, load

pytestmark = pytest.mark.slow


def test_a_repeated_request_gets_the_same_bits_though_mamba_reads_in_chunks():
    with load(DATA / "granitehybrid.gguf") as model:
        asked = [test_prefix_reuse.ask(model, test_batching.prompt(70), checkpoints=[27]) for _ in range(2)]
    assert asked[0][0].reused == 0 < asked[1][0].reused
    assert [piece.logprobs for piece in asked[0][1]] == [piece.logprobs for piece in asked[1][1]]


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama-perplexity is not on the PATH")
def test_quantized_nemotron_with_its_real_heads_and_widths_that_are_no_multiples_of_256(tmp_path):
    """Every expert is used, so that rounding can't change a choice.

    llama.cpp gets the weights as floats: with quantized ones, its own rounding moves these logits by up to 3.4%.
    """
    sizes = {"width": 160, "heads": 2, "kv_heads": 1, "vocab": 320, "ffn": 96, "experts": (3, 3, 96), "shared": 224}
    shape = replace(SHAPES["nemotron3-nano"], **sizes, layers=3, pattern="ME*", mamba=(4, 64, 128, 2))
    synth.write(path := tmp_path / "model.gguf", shape, "q4_k_m")
    floats = tmp_path / "floats.gguf"
    subprocess.run(["llama-quantize", "--allow-requantize", path, floats, "F32"], check=True, capture_output=True)
    prefill, decode = test_llama_cpp.errors(path, theirs=floats).max(axis=1)
    assert prefill <= TOLERANCE and decode <= 3 * TOLERANCE  # decoding may round activations to 8 bits
