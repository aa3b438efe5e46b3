"""Every kernel that multiplies, against NumPy in float64 on the weights that `gguf` dequantizes."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rig import best_device, error, open_rig, random_tensor, read
from vkinfer.gpu.description import Kind
from vkinfer.measure.check import multiplications
from vkinfer.ops import epilogues
from vkinfer.ops.epilogues import Activation
from vkinfer.ops.few_rows import SplitTile, TeamTile
from vkinfer.ops.formats import FORMATS
from vkinfer.ops.linear import linear
from vkinfer.ops.matmul_tiles import CoopmatTile, Int8Tile, PortableTile, RegisterTile
from vkinfer.ops.matvec import MatvecTile
from vkinfer.ops.norm import Norm

# What each kind of arithmetic loses: f32 rounding, 11-bit and 8-bit operands, activations in 1/127 of a peak.
FLOATS, HALVES, BFLOATS, BYTES = 1e-5, 1.5e-3, 4e-3, 1e-2
# With both operands in 1/127 of a peak. The groups of random blocks aren't centred, so their peaks are high.
BYTE_BLOCKS = 2.5e-2


@dataclass
class Path:
    tile: object
    tolerance: float
    tokens: int = 1
    rig: dict = field(default_factory=dict)


# Small tiles in the shape that GPUs get, so that several of them are needed.
PATHS = {
    "matvec-float": Path(MatvecTile(64, 8, 1, 2), FLOATS, rig={"disabled": ["int-dot"]}),
    "matvec-int8": Path(MatvecTile(64, 8, 1, 2), BYTES, rig={"needs": "int-dot"}),
    "portable-float": Path(PortableTile(32, 16, 1, 4, 1), FLOATS, 21, {"disabled": ["int-dot"]}),
    "portable-int8": Path(PortableTile(32, 16, 1, 4, 2), BYTES, 21, {"needs": "int-dot"}),
    "portable-halves": Path(PortableTile(32, 16, 1, 4, 1), HALVES, 21, {"needs": "halves"}),
    "coopmat": Path(CoopmatTile(32, 16, 2), HALVES, 21, {"needs": "coopmat"}),
    "registers": Path(RegisterTile(1, 1, 2), HALVES, 21, {"needs": "fragments"}),
    "int8-matrices": Path(Int8Tile(1, 1, 2), BYTE_BLOCKS, 21, {"needs": "fragments"}),
    "few-matrices": Path(SplitTile(2, 32, 2), HALVES, 21, {"needs": "fragments"}),
    "few-int8": Path(TeamTile(32, 8, 2, 4), BYTES, 6, {"needs": "int-dot"}),
}


def silu(x):
    return x / (1 + np.exp(-x))


def multiply(rig, tokens, tensors, norm=False, magnitude=1.0, count=32, decodes=False, as_q8_0=False):
    """Returns our results and NumPy's. With `as_q8_0`, NumPy's activations are rounded to 8 bits as `gguf` does it."""
    rng, weights = np.random.default_rng(1), np.vstack([values for _, values in tensors])
    x = rng.normal(size=(tokens, weights.shape[1])).astype(np.float32) * np.float32(magnitude)
    gains = rng.uniform(0.5, 1.5, weights.shape[1]).astype(np.float32)
    count = count if tokens > 1 else 1
    step, y = rig.step(count, tokens, decodes), rig.rows(np.zeros((0, len(weights))), count)
    matrix = rig.loader.stacked(*(tensor for tensor, _ in tensors))
    linear(
        step,
        "test",
        rig.rows(x, count),
        matrix,
        epilogues.store(y),
        Norm(rig.loader.array(gains), 0.25) if norm else None,
    )
    rig.run(step.stages)
    assert np.isnan(read(y)[tokens:]).all(), "rows past the batch were written"
    if norm:
        x = x * gains / np.sqrt((x.astype(float) ** 2).mean(axis=1, keepdims=True) + 0.25)
    if as_q8_0:
        x = quants.dequantize(quants.quantize(x, GGMLQuantizationType.Q8_0), GGMLQuantizationType.Q8_0)
    return read(y)[:tokens], x @ weights.T


# Compiling is most of a run on a CPU. There, a format of each kind will do: test_formats.py checks all that they give.
KINDS = ["F32", "BF16", "Q5_1", "Q6_K", "IQ4_XS", "IQ2_XS"]


@pytest.mark.parametrize("name", KINDS if best_device().kind == Kind.CPU else FORMATS)
@pytest.mark.parametrize("path", ["matvec-float", "matvec-int8", "registers"])
def test_every_format_in_every_way_that_it_decodes(path, name):
    path = PATHS[path]
    with open_rig(**path.rig) as rig:
        rig.force(path.tile)
        rig.workspace.bfloat_matrices = False
        ours, expected = multiply(rig, path.tokens, [random_tensor(name, 45, 768)])
    assert error(ours, expected) < (path.tolerance if FORMATS[name].quantized else min(path.tolerance, HALVES))


# A format of each number of scales with offsets and without, and one whose codes come from a table.
SCALINGS = ["Q2_K", "Q4_1", "Q3_K", "TQ2_0", "NVFP4"]


@pytest.mark.parametrize("name", SCALINGS if best_device().kind == Kind.CPU else FORMATS)
def test_every_format_in_a_prefill_with_integer_dots(name):
    path = PATHS["portable-int8"]
    with open_rig(**path.rig) as rig:
        rig.force(path.tile)
        results = multiply(rig, path.tokens, [random_tensor(name, 45, 768)], as_q8_0=FORMATS[name].quantized)
    assert error(*results) < HALVES


def in_bytes(values):
    """Rounds each 128 values to 1/127 of their peak."""
    blocks = values.reshape(len(values), -1, 128)
    steps = np.abs(blocks).max(axis=-1, keepdims=True) / 127
    return (np.round(blocks / steps) * steps).reshape(values.shape)


COARSE = [name for name, format in FORMATS.items() if format.bits <= 6]


@pytest.mark.parametrize("name", COARSE)
def test_int8_matrices_lose_what_rounding_to_bytes_loses(name):
    """A format's peak is that of its codes' range, which few blocks reach. So it may lose half as much again."""
    path, (tensor, weights) = PATHS["int8-matrices"], random_tensor(name, 45, 768)
    x = np.random.default_rng(1).normal(size=(path.tokens, 768))
    with open_rig(**path.rig) as rig:
        rig.force(path.tile)
        ours, expected = multiply(rig, path.tokens, [(tensor, weights)])
    assert np.linalg.norm(ours - expected) < 1.5 * np.linalg.norm(in_bytes(x) @ in_bytes(weights).T - expected)


@pytest.mark.parametrize("path", ["coopmat", "registers", "few-matrices"])
def test_bfloat_matrices_take_weights_beyond_f16(path):
    path, (tensor, values) = PATHS[path], random_tensor("BF16", 45, 768)
    tensor.data.view(np.uint16)[:] += 40 << 7
    with open_rig(**path.rig) as rig:
        if "EMULATED" in (rig.workspace.fragments or {}):
            rig.workspace.bfloat_matrices = True
        elif not rig.device.capabilities.bf16:
            pytest.skip("the device has no bf16 matrices")
        rig.force(path.tile)
        assert error(*multiply(rig, path.tokens, [(tensor, values * 2.0**40)])) < BFLOATS


@pytest.mark.parametrize(("name", "columns"), [("Q8_0", 576), ("Q5_0", 2880), ("F16", 101), ("Q6_K", 256)])
@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
@pytest.mark.slow
def test_awkward_sizes_with_a_norm(path, name, columns):
    if isinstance(path.tile, Int8Tile) and not FORMATS[name].quantized:
        pytest.skip("that kernel takes integer codes")
    with open_rig(**path.rig) as rig:
        rig.force(path.tile)
        assert error(*multiply(rig, path.tokens, [random_tensor(name, 77, columns)], norm=True)) < path.tolerance


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_mixed_formats_and_activations_beyond_f16(path):
    tensors = [random_tensor("Q4_K", 40, 512), random_tensor("Q8_0", 18, 512)]
    with open_rig(**path.rig) as rig:
        rig.force(path.tile)
        for magnitude in (1e7, 1e-7):
            assert error(*multiply(rig, path.tokens, tensors, magnitude=magnitude)) < path.tolerance


@pytest.mark.parametrize(
    ("tokens", "tile", "options"),
    [
        (1, None, {}),
        (21, None, {}),
        (1, MatvecTile(128, 64, 2, 1), {"needs": "int-dot"}),  # a team wider than a subgroup
        (1, MatvecTile(64, 16, 1, 4, fused=False), {"needs": "int-dot"}),
        (1, MatvecTile(64, 8, 1, 1), {"needs": "int-dot", "disabled": ["subgroups"]}),
        (21, PortableTile(64, 32, 2, 8, 2), {"needs": "int-dot", "disabled": ["subgroups"]}),
        (21, RegisterTile(2, 1, 2, 2), {"needs": "fragments"}),
        (21, RegisterTile(1, 2, 2), {"needs": "fragments"}),
        (3, SplitTile(1, 32, 8), {"needs": "fragments"}),  # more warps than results for each
        (19, SplitTile(1, 16, 8), {"needs": "fragments"}),
        (7, SplitTile(1, 4, 2), {"needs": "fragments"}),  # several tiles, each less than a fragment
        (7, TeamTile(64, 4, 2, 4), {"disabled": ["int-dot", "subgroups"]}),  # more results than a team has threads
    ],
    ids=str,
)
@pytest.mark.slow
def test_other_tiles(tokens, tile, options):
    with open_rig(**options) as rig:
        rig.force(tile)
        assert error(*multiply(rig, tokens, [random_tensor("Q4_0", 301, 2304)], norm=True)) < BYTES


@pytest.mark.slow
def test_a_tile_with_so_many_sums_that_its_weights_are_loaded_late():
    with open_rig(needs="fragments") as rig:
        rig.force(RegisterTile(4, 4, 2))
        assert error(*multiply(rig, 70, [random_tensor("Q6_K", 142, 512)], count=128)) < HALVES


@pytest.mark.parametrize(
    ("count", "decodes", "name", "rows", "columns"),
    [(8, True, "Q4_K", 384, 512), (32, True, "Q4_K", 384, 512), (128, False, "F32", 32, 1024)],
    ids=["8 sequences", "32 sequences", "a router"],
)
def test_few_results_with_the_default_tiles(count, decodes, name, rows, columns):
    with open_rig(needs="fragments") as rig:
        rig.workspace.capabilities = replace(rig.workspace.capabilities, cores=16)  # the same tiles on any device
        tensor = random_tensor(name, rows, columns)
        assert error(*multiply(rig, count - 1, [tensor], count=count, decodes=decodes)) < HALVES
        assert [type(tile) for tile in rig.workspace.tiles.values() if tile] == [SplitTile]


@pytest.mark.parametrize("tile", [Int8Tile(2, 2, 2), Int8Tile(1, 1, 2, 2)], ids=str)
@pytest.mark.slow
def test_other_int8_tiles(tile):
    with open_rig(needs="fragments") as rig:
        rig.force(tile)
        assert error(*multiply(rig, 37, [random_tensor("Q4_0", 301, 2336)], norm=True, count=64)) < BYTE_BLOCKS


@pytest.mark.parametrize(
    ("tokens", "tile", "options", "name"),
    [
        (3, MatvecTile(64, 8, 1, 2), {"needs": "int-dot"}, "Q4_K"),
        (4, MatvecTile(128, 64, 2, 1), {"needs": "int-dot"}, "Q6_K"),
        (2, MatvecTile(64, 4, 1, 2, fused=False), {"needs": "int-dot"}, "Q2_K"),
        (4, MatvecTile(32, 8, 1, 1), {"disabled": ["int-dot", "subgroups"]}, "F16"),
    ],
    ids=str,
)
def test_a_few_tokens_in_a_matvec(tokens, tile, options, name):
    with open_rig(**options) as rig:
        rig.workspace.capabilities = replace(rig.workspace.capabilities, cpu=False, cores=4)
        rig.force(tile)
        tensors = [random_tensor(name, 76, 768), random_tensor("Q5_0", 19, 768)]
        results = multiply(rig, tokens, tensors, norm=True, count=4, decodes=True)
    assert error(*results) < (BYTES if rig.device.capabilities.int_dot else FLOATS)


def test_a_row_too_long_for_shared_memory():
    with open_rig(disabled=["int-dot"]) as rig:
        rig.force(MatvecTile(64, 8, 1, 2))
        assert error(*multiply(rig, 1, [random_tensor("Q4_0", 6, 28672)], norm=True)) < FLOATS


@pytest.mark.parametrize("path", ["matvec-float", "portable-float", "coopmat", "registers", "few-matrices"])
def test_epilogues(path):
    path, rng = PATHS[path], np.random.default_rng(2)
    (gate, gates), (up, ups) = (random_tensor("F16", 38, 64, seed) for seed in (1, 2))
    x, residual = (rng.normal(size=(path.tokens, columns)).astype(np.float32) for columns in (64, 38))
    bias = rng.normal(size=38).astype(np.float32)
    with open_rig(**path.rig) as rig:
        rig.force(path.tile)
        step, rows = rig.step(path.tokens), rig.rows(x)
        added, fused, gated = rig.rows(residual), rig.rows(residual), rig.rows(residual)
        linear(
            step,
            "add",
            rows,
            rig.loader.stacked(up),
            epilogues.accumulate(added).after("Biased", rig.loader.array(bias)),
        )
        linear(step, "fused", rows, rig.loader.interleaved(gate, up), epilogues.gated(fused, Activation.SILU))
        linear(step, "gated", rows, rig.loader.stacked(up), epilogues.gated(gated, Activation.SILU, gated))
        rig.run(step.stages)
        assert error(read(added), residual + x @ ups.T + bias) < path.tolerance
        assert error(read(fused), silu(x @ gates.T) * (x @ ups.T)) < path.tolerance
        assert error(read(gated), silu(x @ ups.T) * residual) < path.tolerance


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_nan_is_not_lost(path):
    with open_rig(**path.rig) as rig:
        rig.force(path.tile)
        x, y = np.ones((path.tokens, 512), np.float32), rig.rows(np.zeros((path.tokens, 18)))
        x[-1, 100] = np.nan
        step = rig.step(path.tokens)
        linear(step, "test", rig.rows(x), rig.loader.stacked(random_tensor("Q8_0", 18, 512)[0]), epilogues.store(y))
        rig.run(step.stages)
        assert np.isnan(read(y)[-1]).all()
        assert np.isfinite(read(y)[:-1]).all()


@settings(max_examples=5, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["F16", "BF16", "Q4_1", "Q8_0"]), st.integers(2, 200), st.integers(1, 20), st.integers(1, 32))
def test_any_size_with_the_default_tiles(name, rows, blocks, tokens):
    columns = blocks * (32 if FORMATS[name].quantized else 27)
    with open_rig(disabled=["int-dot", "bf16"]) as rig:
        ours, expected = multiply(rig, tokens, [random_tensor(name, rows, columns)], norm=True)
    assert np.linalg.norm(ours - expected) < HALVES * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("tile", "disabled"),
    [
        (MatvecTile(64, 32, 1, 2), []),
        pytest.param(MatvecTile(64, 2, 2, 1, fused=False), ["subgroups"], marks=pytest.mark.slow),
    ],
    ids=["a team wider than the rank", "a narrow team"],
)
def test_loras_of_two_layers_share_a_stage(tile, disabled):
    with open_rig(disabled) as rig:
        rig.force(tile)
        expectation = next(case for case in multiplications.CASES if "LoRA" in case.name).prepare(rig)
        rig.run(expectation.stages)
        assert error(expectation.read(), expectation.expected) < FLOATS
        assert sum(stage.kernels[0].path.stem == "lora" for stage in expectation.stages) == 2
