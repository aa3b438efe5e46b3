import numpy as np
import pytest

from tests.rig import TEST_SHADERS, open_rig, read
from tests.tensors import random_tensor
from vkinfer.files.tensor_types import BLOCK_SIZES, TYPES, dequantize
from vkinfer.gpu.commands import Dispatch, Out, Stage
from vkinfer.gpu.kernel import Kernel, kernel
from vkinfer.ops import weights
from vkinfer.ops.embed import embed
from vkinfer.ops.formats import FORMATS

ROWS = 401
"""Enough for random blocks to use every point of the largest grid."""


def rows_on_device(rig, matrix):
    """Every row, through the repacking at load and the embedding lookup."""
    step = rig.step(matrix.rows, tokens=range(matrix.rows))
    rows = embed(step, matrix)
    rig.run(step.stages)
    return read(rows)


def awkward_columns(name):
    """An odd number of blocks, so that rows start unaligned and planes need padding."""
    block = BLOCK_SIZES[TYPES[name]][0]
    return 77 if block == 1 else 3 * block


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_decodes_as_gguf_does(name):
    tensor, expected = random_tensor(name, ROWS, awkward_columns(name))
    with open_rig() as rig:
        ours = rows_on_device(rig, rig.loader.stacked(tensor))
    np.testing.assert_allclose(ours, expected, rtol=0, atol=3e-7 * np.abs(expected).max())


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_multiplications_the_same_weights(name):
    """Kernels know a format only as `floats`, which the embedding lookup shows, and in these two ways."""
    tensor, expected = random_tensor(name, ROWS, awkward_columns(name))
    decode = Kernel(TEST_SHADERS / "decode.slang", (("THREADS", 64), ("Weights", name), ("COLUMNS", tensor.shape[1])))
    with open_rig() as rig:
        (part,) = rig.loader.stacked(tensor).parts
        halves, codes = (rig.rows(np.full(tensor.shape, np.nan)) for _ in range(2))
        rig.run([Stage("decode", [Dispatch(decode, (ROWS,), (part.buffer, Out(halves.buffer), Out(codes.buffer)))])])
        np.testing.assert_allclose(read(halves), expected, rtol=0, atol=1.5e-3 * np.abs(expected).max())
        if part.format.quantized:
            np.testing.assert_allclose(read(codes), expected, rtol=0, atol=3e-7 * np.abs(expected).max())


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_takes_about_its_size_in_the_file(name):
    tensor, _ = random_tensor(name, 1, 4096)
    most = {"TQ1_0": 1.04, "IQ3_S": 1.03}.get(name, 1.02)
    assert tensor.data.size <= FORMATS[name].row_bytes(4096) <= tensor.data.size * most


@pytest.mark.parametrize(("name", "scales"), [("MXFP4", range(252)), ("NVFP4", range(256))])
def test_every_8_bit_scale(name, scales):
    """MXFP4's last four exponents overflow f32, and its first two are below f32's normal numbers."""
    tensor, _ = random_tensor(name, 128, awkward_columns(name))
    blocks = tensor.data.reshape(-1, BLOCK_SIZES[tensor.type][1])
    blocks[: len(scales), 0] = scales
    with open_rig() as rig:
        ours = rows_on_device(rig, rig.loader.stacked(tensor))
    np.testing.assert_allclose(ours.ravel(), dequantize(blocks, tensor.type).ravel(), rtol=0, atol=12 * 2.0**-127)


def test_q2_0_is_four_codes_a_byte_after_its_scale():
    """`gguf` doesn't know the type, so the other tests rest on our own decoder. This block is spelled out."""
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b11_10_01_00, *[0b01010101] * 14, 0b00_01_01_10]), "u1")
    assert dequantize(block, TYPES["Q2_0"]).tolist() == [-0.5, 0, 0.5, 1, *[0] * 56, 0.5, 0, 0, -0.5]


def test_a_kernel_compiles_only_the_format_that_it_uses():
    definitions = {name: kernel("embed", Weights=name).definitions() for name in FORMATS}
    for name, format in FORMATS.items():
        imported = {other.module for other in FORMATS.values() if f"formats.{other.module};" in definitions[name]}
        assert imported == {format.module}


def test_tensors_are_stacked_or_interleaved_across_several_buffers(monkeypatch):
    monkeypatch.setattr(weights, "PART_BYTES", 1000)
    (a, first), (b, second) = (random_tensor("Q8_0", 11, 96, seed) for seed in (1, 2))
    c, third = random_tensor("Q4_0", 30, 96)
    with open_rig() as rig:
        stacked, interleaved = rig.loader.stacked(a, b, c), rig.loader.interleaved(a, b)
        assert (len(stacked.parts), len(interleaved.parts)) == (6, 3)
        np.testing.assert_allclose(rows_on_device(rig, stacked), np.vstack([first, second, third]), atol=1e-6)
        np.testing.assert_allclose(
            rows_on_device(rig, interleaved), np.hstack([first, second]).reshape(22, 96), atol=1e-6
        )


def test_every_row_finds_its_own_grid(monkeypatch):
    monkeypatch.setattr(weights, "PART_BYTES", 2000)
    (a, first), (b, second) = (random_tensor("IQ2_XS", 12, 768, seed) for seed in (1, 2))
    c, third = random_tensor("IQ1_S", 30, 768)
    with open_rig() as rig:
        stacked, interleaved = rig.loader.stacked(a, c, b), rig.loader.interleaved(a, b)
        assert (len(stacked.parts), len(interleaved.parts)) == (7, 3)
        np.testing.assert_allclose(rows_on_device(rig, stacked), np.vstack([first, third, second]), atol=1e-6)
        np.testing.assert_allclose(
            rows_on_device(rig, interleaved), np.hstack([first, second]).reshape(24, 768), atol=1e-6
        )
