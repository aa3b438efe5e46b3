"""A device for kernel tests. Its buffers are NumPy arrays too, start as NaN, and lie between guard regions."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.tensors import random_tensor as random_tensor
from vkinfer.gpu import slang
from vkinfer.gpu.capabilities import capabilities
from vkinfer.gpu.device import Device
from vkinfer.gpu.physical import physical_devices
from vkinfer.gpu.program import run_once
from vkinfer.gpu.ranking import choose
from vkinfer.measure.check.harness import Harness, NanArena, view

TEST_SHADERS = Path(__file__).parent / "shaders"
GUARD = 256


class GuardedArena(NanArena):
    def __init__(self, device):
        super().__init__(device)
        self.guards = []

    def allocate(self, size):
        whole = super().allocate(size + 2 * GUARD)
        self.guards += [whole.part(0, GUARD), whole.part(GUARD + size)]
        return whole.part(GUARD, size)


class Rig(Harness):
    def __init__(self, device):
        super().__init__(device, GuardedArena(device))
        self.device = device

    def put(self, values, dtype=None):
        return super().put(values, dtype or values.dtype)

    def force(self, tile, kind=object):
        """Make every problem of that kind use this tile; None leaves the defaults."""
        if tile is not None:
            self.workspace.tile = lambda problem: tile if isinstance(problem, kind) else problem.default(self.workspace)

    def run(self, stages):
        self.loader.upload(self.device)
        run_once(self.device, stages)
        assert all((guard.view() == 0xFF).all() for guard in self.arena.guards), "a kernel wrote out of bounds"


def read(rows):
    return view(rows).copy()


def error(ours, reference):
    """The largest relative error of any row."""
    return (np.linalg.norm(ours - reference, axis=-1) / np.linalg.norm(reference, axis=-1)).max()


def best_device():
    return choose([physical.description for physical in physical_devices()], None)


@contextmanager
def open_rig(disabled=(), quirks=(), needs=None, **changed):
    """`needs` is "int-dot", "halves", "coopmat" or "fragments". What can't be emulated skips the test."""
    description = best_device()
    allowed = replace(capabilities(description, disabled, quirks), **changed)
    if needs in ("int-dot", "halves"):
        allowed = replace(allowed, int_dot=description.int_dot and needs == "int-dot")
    if not {"int-dot": allowed.int_dot, "halves": allowed.fp16, "coopmat": allowed.coopmat}.get(needs, True):
        pytest.skip(f"the device has no {needs}")
    device = Device(capabilities=allowed)
    rig = Rig(device)
    rig.workspace.paired_halves = needs == "halves"
    try:
        with pytest.MonkeyPatch.context() as patch:
            if needs != "fragments":
                rig.workspace.fragments = None
            elif rig.workspace.fragments is None:
                patch.setattr(slang, "SEARCH_PATH", (TEST_SHADERS / "emulated", *slang.SEARCH_PATH))
                rig.workspace.fragments, rig.workspace.byte_fragments = {"EMULATED": True}, True
            yield rig
    finally:
        rig.arena.close()
        device.close()
