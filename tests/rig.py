"""A device for kernel tests. Its buffers are NumPy arrays too, start as NaN, and lie between guard regions."""

import struct
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from vkinfer.files.gguf import Tensor
from vkinfer.gpu import slang
from vkinfer.gpu.capabilities import capabilities
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Arena
from vkinfer.gpu.physical import physical_devices
from vkinfer.gpu.program import run_once
from vkinfer.gpu.ranking import choose
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import WeightLoader
from vkinfer.ops.workspace import Workspace

TEST_SHADERS = Path(__file__).parent / "shaders"
GUARD = 256


class GuardedArena(Arena):
    def __init__(self, device):
        super().__init__(device, host=True)
        self.guards = []

    def allocate(self, size):
        whole = super().allocate(size + 2 * GUARD)
        whole.view()[:] = 0xFF
        self.guards += [whole.part(0, GUARD), whole.part(GUARD + size)]
        return whole.part(GUARD, size)


class Rig:
    def __init__(self, device):
        self.device, self.arena = device, GuardedArena(device)
        self.workspace = Workspace(device, self.arena)
        self.loader = WeightLoader(device, self.arena)

    def put(self, array):
        buffer = self.arena.allocate(array.nbytes)
        buffer.view(array.dtype)[:] = array.ravel()
        return buffer

    def rows(self, values, count=None):
        """Activations with room for `count` rows. What `values` doesn't fill is NaN."""
        padded = np.full((count or len(values), -(-values.shape[1] // 32) * 32), np.nan, np.float32)
        padded[: len(values), : values.shape[1]] = values
        return Rows(self.put(padded), len(padded), values.shape[1])

    def step(self, count, used=None, start=0, tokens=(0,), depth=0):
        batch = self.put(np.frombuffer(struct.pack("II", start, used or count), np.uint32))
        return Step(self.workspace, batch, self.put(np.array(tokens, np.uint32)), count, depth)

    def force(self, tile):
        """Make every op use this tile; None leaves the defaults."""
        if tile is not None:
            self.workspace.tile = lambda problem: tile

    def run(self, stages):
        self.loader.upload()
        run_once(self.device, stages)
        assert all((guard.view() == 0xFF).all() for guard in self.arena.guards), "a kernel wrote out of bounds"


def read(rows):
    return rows.buffer.view(np.float32).reshape(rows.count, rows.stride)[:, : rows.columns].copy()


def error(ours, reference):
    """The largest relative error of any row."""
    return (np.linalg.norm(ours - reference, axis=-1) / np.linalg.norm(reference, axis=-1)).max()


def best_device():
    return choose([physical.description for physical in physical_devices()], None)


@contextmanager
def open_rig(disabled=(), quirks=(), needs=None):
    """`needs` is "int-dot", "coopmat" or "fragments". Emulations stand in where they can, and otherwise it skips."""
    description = best_device()
    allowed = capabilities(description, disabled, quirks)
    if needs == "int-dot":
        allowed = replace(allowed, int_dot=description.int_dot)
    if (needs == "int-dot" and not allowed.int_dot) or (needs == "coopmat" and not allowed.coopmat):
        pytest.skip(f"the device has no {needs}")
    device = Device(capabilities=allowed)
    rig = Rig(device)
    try:
        with pytest.MonkeyPatch.context() as patch:
            if needs != "fragments":
                rig.workspace.fragments = None
            elif rig.workspace.fragments is None:
                patch.setattr(slang, "SEARCH_PATH", (TEST_SHADERS / "emulated", *slang.SEARCH_PATH))
                rig.workspace.fragments = {"EMULATED": True}
            yield rig
    finally:
        rig.arena.close()
        device.close()


# The offsets of a block's f16 scales, for the types that `gguf` can't quantize to. Their other bytes can be anything.
SCALE_OFFSETS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def random_tensor(type_name, rows, columns, seed=0, name="weights"):
    """A tensor with weights of about 1 / sqrt(columns), and its values according to `gguf`."""
    rng, kind = np.random.default_rng(seed), GGMLQuantizationType[type_name]
    if type_name in SCALE_OFFSETS:
        block, size = GGML_QUANT_SIZES[kind]
        data = rng.integers(0, 256, (rows * columns // block, size), dtype=np.uint8)
        scales = rng.uniform(0.5, 1.5, (len(data), 2)) * rng.choice([-1, 1], (len(data), 2))

        def set_scales(factor):
            for index, offset in enumerate(SCALE_OFFSETS[type_name]):
                data[:, offset : offset + 2] = (scales[:, index, None] * factor).astype(np.float16).view(np.uint8)

        set_scales(1)
        set_scales(columns**-0.5 / quants.dequantize(data, kind).std())
    else:
        data = quants.quantize(rng.normal(0, columns**-0.5, (rows, columns)).astype(np.float32), kind)
    data = data.view(np.uint8).reshape(rows, -1)
    return Tensor(name, (rows, columns), kind, data.ravel()), quants.dequantize(data, kind).astype(np.float64)
