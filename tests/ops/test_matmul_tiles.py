"""The tiles that other GPUs get, run on this device: its own matrices and subgroups, and others in emulation."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.gpu import described
from tests.ops.test_linear import BYTES, HALVES, multiply
from tests.rig import TEST_SHADERS, best_device, error, open_rig, random_tensor
from vkinfer.gpu import slang
from vkinfer.gpu.capabilities import capabilities
from vkinfer.gpu.description import Kind, MatrixShape
from vkinfer.ops.few_rows import FewRows, TeamTile
from vkinfer.ops.formats import FORMATS
from vkinfer.ops.matmul import Family, Matmul
from vkinfer.ops.matmul_tiles import CoopmatTile, PortableTile
from vkinfer.ops.matvec import Matvec, MatvecTile
from vkinfer.ops.staging import operand_for

pytestmark = pytest.mark.slow

ON_GPU = best_device().kind != Kind.CPU
SQUARE = MatrixShape(16, 16, 16)


class Interleaved(CoopmatTile):
    def launch(self, *arguments):
        plan = super().launch(*arguments)
        return replace(plan, constants=plan.constants | {"INTERLEAVED": True})


def matmul_of(names, has, *sizes):
    formats = tuple(FORMATS[name] for name in names)
    return Matmul(formats, operand_for(formats, has), *sizes)


@contextmanager
def like(gpu, **changes):
    """A rig that chooses tiles as a described GPU would, and has that GPU's subgroups and matrices in emulation."""
    with open_rig(needs="int-dot") as rig, pytest.MonkeyPatch.context() as patch:
        if not rig.capabilities.fp16:
            pytest.skip("the device has no fp16")
        patch.setattr(slang, "SEARCH_PATH", (TEST_SHADERS / "matrices", *slang.SEARCH_PATH))
        theirs, pipelines = replace(capabilities(gpu), **changes), rig.device.pipelines
        pipelines._description = replace(pipelines._description, can_pin_subgroup_size=False, unpinned_subgroup_size=0)
        rig.workspace.capabilities = pipelines._capabilities = theirs
        del rig.workspace.paired_halves  # so that it follows from those
        yield rig


@pytest.mark.parametrize(
    ("gpu", "shape", "tile"),
    [
        (described.RDNA3, SQUARE, Interleaved(32, 32, 2)),
        (described.RDNA3, SQUARE, CoopmatTile(32, 32, 4)),
        (described.RDNA3, SQUARE, CoopmatTile(32, 16, 1, 64)),
        (described.XE2, MatrixShape(8, 16, 16), CoopmatTile(16, 32, 4, 16)),
        (described.XE1, MatrixShape(8, 8, 16), CoopmatTile(16, 16, 2, 8)),
    ],
    ids=["RDNA3", "RDNA4", "RDNA4, subgroups of 64", "Xe2", "Xe1"],
)
def test_another_gpus_matrices(gpu, shape, tile):
    with like(gpu, coopmat=shape) as rig:
        rig.force(tile)
        assert error(*multiply(rig, 37, [random_tensor("Q5_0", 45, 160)], norm=True, count=64)) < HALVES


@pytest.mark.parametrize("count", [8, 128], ids=["8 sequences", "a prompt"])
@pytest.mark.parametrize("name", ["XE1", "RDNA2", "GCN", "APPLE"] if ON_GPU else ["XE1", "GCN"])
def test_the_default_tiles_of_a_gpu_without_matrices(name, count):
    with like(getattr(described, name), coopmat=None, cores=1 if ON_GPU else 64) as rig:
        options = {"count": count, "decodes": count == 8, "as_q8_0": rig.workspace.capabilities.int_dot}
        assert error(*multiply(rig, count - 1, [random_tensor("Q4_K", 141, 256)], **options)) < HALVES
        assert [type(tile) for tile in rig.workspace.tiles.values()] == [TeamTile if count == 8 else PortableTile]


@pytest.mark.parametrize("size", capabilities(best_device()).subgroup_sizes)
def test_every_subgroup_size_that_the_device_offers(size):
    with open_rig(needs="int-dot") as rig:
        tiles = {
            MatvecTile(128, 16, 1, 2, subgroup_size=size): 1,
            TeamTile(128, 16, 1, 4, size): 6,
            PortableTile(64, 16, 1, 4, 2, size): 21,
        }
        if shape := rig.capabilities.coopmat:
            tiles[CoopmatTile(2 * shape.m, 2 * shape.n, 4, size)] = 21
        for tile, tokens in tiles.items():
            rig.force(tile)
            assert error(*multiply(rig, tokens, [random_tensor("Q4_0", 77, 768)], norm=True)) < BYTES, tile


@pytest.mark.parametrize("arithmetic", ["registers", "coopmat", "int8", "halves", "floats"])
def test_all_tiles_of_a_kernel_give_the_same_bits(arithmetic):
    """So a prompt's result depends neither on the size of its steps nor on which tiles tuning chose for them."""
    needs = {"registers": "fragments", "coopmat": "coopmat", "int8": "int-dot", "halves": "halves"}.get(arithmetic)
    family = {"registers": Family.REGISTERS, "coopmat": Family.COOPMAT}.get(arithmetic, Family.PORTABLE)
    if not ON_GPU and arithmetic in ("registers", "floats"):
        pytest.skip("test_invariance.py has what a CPU uses")
    with open_rig(disabled=["int-dot"], needs=needs) as rig:
        problem = matmul_of(["Q6_K"], rig.capabilities, 141, 512, 128)
        small = [CoopmatTile(32, 16, 1), CoopmatTile(16, 32, 4)]
        if family == Family.PORTABLE:
            small = [PortableTile(16, 4, 1, 4, 1), PortableTile(32, 8, 2, 2, 2)]
        results = []
        for tile in problem.tiles_of(family, rig.workspace) if ON_GPU else small:
            rig.force(tile)
            tensors = [random_tensor("Q6_K", 141, 512)]
            ours, expected = multiply(rig, 70, tensors, count=128, as_q8_0=arithmetic == "int8")
            assert error(ours, expected) < HALVES, tile
            results.append(ours.tobytes())
    assert len(results) > 1 == len(set(results))


@pytest.mark.parametrize("name", ["RDNA1", "RDNA3", "GCN", "SKYLAKE", "XE1", "XE2", "APPLE", "ADRENO", "PASCAL"])
def test_every_tile_that_a_gpu_may_get_is_within_its_limits(name):
    has = capabilities(replace(getattr(described, name), most_subgroups=64, shared_memory=16384))
    with open_rig() as rig:
        workspace = rig.workspace
        workspace.capabilities = has
        for formats, rows, tokens in [(("Q4_K", "Q6_K"), 6144, 512), (("F32",), 128, 32), (("Q8_0",), 768, 32)]:
            matmul = matmul_of(formats, has, rows, 2048, tokens)
            for problem in (
                matmul,
                FewRows(matmul),
                FewRows(replace(matmul, tokens=8)),
                Matvec(matmul.formats, rows, 64),
            ):
                for tile in [problem.default(workspace), *problem.fallbacks(workspace), *problem.candidates(workspace)]:
                    threads = tile.threads(has) if isinstance(tile, CoopmatTile) else tile.threads
                    size = tile.subgroup_size or has.subgroup_size
                    assert size in has.subgroup_sizes and threads % size == 0, tile
                    assert threads <= has.most_threads(tile.subgroup_size), tile


@pytest.mark.parametrize(("rows", "cores", "tokens"), [(6144, 132, 64), (28672, 132, 128), (6144, 32, 128)])
def test_a_portable_tile_is_halved_where_its_last_wave_would_leave_many_cores_idle(rows, cores, tokens):
    with like(described.PASCAL, cores=cores) as rig:
        tile = matmul_of(("Q4_K",), rig.workspace.capabilities, rows, 4096, 512).default(rig.workspace)
    assert (tile.rows, tile.tokens) == (128, tokens)
