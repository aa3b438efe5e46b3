import shutil
import subprocess

import numpy as np
import pytest

from tests.rig import TEST_SHADERS, open_rig
from vkinfer.gpu.commands import Dispatch, Out, Stage
from vkinfer.gpu.kernel import Kernel, define
from vkinfer.gpu.slang import spirv

MODES = {
    "subgroups": {},
    "quirk": {"quirks": ["amd-windows-f16-shuffle"]},
    "quad swaps": {"native_shuffles": False},
    "shared-memory": {"disabled": ["subgroups"]},
}


def spans(unit):
    """(from, to): inside a subgroup, several groups that are each wider than one, and the whole workgroup."""
    inside = [(1, 1), (1, 4), (2, unit)]
    across = [(1, 2 * unit), (2, 2 * unit), (1, 4 * unit), (unit // 2, 4 * unit), (unit, 2 * unit)]
    return [*inside, *across, (2 * unit, 4 * unit), (2 * unit, 2 * unit)]


def variant(unit, halves, vectors):
    constants = {"THREADS": 4 * unit, "UNIT": unit, "HALVES": halves, "VECTORS": vectors}
    return Kernel(TEST_SHADERS / "reduce.slang", tuple(constants.items()))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("vectors", [False, True], ids=["scalar", "vector"])
@pytest.mark.parametrize("halves", [False, True], ids=["float", "half"])
def test_reduce_is_exact_on_integers(mode, vectors, halves):
    with open_rig(**MODES[mode]) as rig:
        if halves and not rig.device.capabilities.fp16:
            pytest.skip("the device has no f16 arithmetic")
        unit = max(rig.device.capabilities.subgroup_size, 8)
        # Every sum is exact in its own type, and the floats would not survive being narrowed to halves.
        largest = 7 if halves else 60_000
        values = np.random.default_rng(0).integers(-largest, largest + 1, (4 * unit, 4)).astype(np.float32)
        output = rig.arena.allocate(len(spans(unit)) * 2 * values.nbytes)
        rig.run([Stage("reduce", [Dispatch(variant(unit, halves, vectors), (1,), (rig.put(values), Out(output)))])])
        results = output.view(np.float32).reshape(-1, 2, *values.shape).copy()

    width = 4 if vectors else 1
    for (first, last), both in zip(spans(unit), results, strict=True):
        groups = values.reshape(-1, last // first, first, 4)
        for operator, ours in zip((np.sum, np.max), both, strict=True):
            expected = np.broadcast_to(operator(groups, axis=1, keepdims=True), groups.shape).reshape(-1, 4)
            np.testing.assert_array_equal(ours[:, :width], expected[:, :width], f"{operator.__name__} {first} {last}")


@pytest.mark.skipif(not shutil.which("spirv-dis"), reason="needs spirv-dis")
@pytest.mark.parametrize(
    ("subgroup", "half_shuffles", "shuffled"), [(8, True, {"%v4half"}), (8, False, {"%v4float"}), (1, True, set())]
)
def test_what_is_shuffled(subgroup, half_shuffles, shuffled):
    device = f"{define('SUBGROUP_SIZE', subgroup)} {define('HALF_SHUFFLES', half_shuffles)}"
    code = spirv(variant(8, halves=True, vectors=True), device)
    listing = subprocess.run(["spirv-dis", "-"], input=code, capture_output=True, check=True).stdout.decode()
    assert {line.split()[3] for line in listing.splitlines() if "OpGroupNonUniformShuffleXor" in line} == shuffled
    assert ("GroupNonUniform" in listing) == (subgroup > 1)
