import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from tests.rig import open_rig, random_tensor, read
from vkinfer.ops import weights
from vkinfer.ops.embed import embed
from vkinfer.ops.formats import FORMATS


def rows_on_device(rig, matrix):
    """Every row, through the repacking at load and the embedding lookup."""
    step = rig.step(matrix.rows, tokens=range(matrix.rows))
    rows = embed(step, matrix)
    rig.run(step.stages)
    return read(rows)


def awkward_columns(name):
    """An odd number of blocks, so that rows start unaligned and planes need padding."""
    block = GGML_QUANT_SIZES[GGMLQuantizationType[name]][0]
    return 77 if block == 1 else 3 * block


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_decodes_as_gguf_does(name):
    tensor, expected = random_tensor(name, 13, awkward_columns(name))
    with open_rig() as rig:
        ours = rows_on_device(rig, rig.loader.stacked(tensor))
    np.testing.assert_allclose(ours, expected, rtol=0, atol=3e-7 * np.abs(expected).max())


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_takes_about_its_size_in_the_file(name):
    tensor, _ = random_tensor(name, 1, 4096)
    assert tensor.data.size <= FORMATS[name].row_bytes(4096) <= tensor.data.size * 1.02


def test_tensors_are_stacked_or_interleaved_across_several_buffers(monkeypatch):
    monkeypatch.setattr(weights, "_PART_BYTES", 1000)
    (a, first), (b, second) = (random_tensor("Q8_0", 11, 96, seed) for seed in (1, 2))
    c, third = random_tensor("Q4_0", 30, 96)
    with open_rig() as rig:
        stacked, interleaved = rig.loader.stacked(a, b, c), rig.loader.interleaved(a, b)
        assert (len(stacked.parts), len(interleaved.parts)) == (6, 3)
        np.testing.assert_allclose(rows_on_device(rig, stacked), np.vstack([first, second, third]), atol=1e-6)
        np.testing.assert_allclose(
            rows_on_device(rig, interleaved), np.hstack([first, second]).reshape(22, 96), atol=1e-6
        )
