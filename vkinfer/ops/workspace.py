"""What all the steps of one model share on the device."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, Protocol, TypeVar, runtime_checkable

from vkinfer.gpu import cache
from vkinfer.gpu.capabilities import Capabilities
from vkinfer.gpu.commands import Clear, Stage
from vkinfer.gpu.description import Description, Driver
from vkinfer.gpu.device import Device
from vkinfer.gpu.kernel import Kernel
from vkinfer.gpu.memory import Arena, Buffer
from vkinfer.gpu.program import run_once
from vkinfer.gpu.speed import assumed_speed
from vkinfer.ops.fragments import BFLOAT, HALF, probe_bytes, probe_fragments
from vkinfer.progress import Progress, silent

Tile = TypeVar("Tile")
Key = TypeVar("Key")

_KEY_FIELDS = (
    "subgroup_size half_shuffles fp16 bf16 int_dot coopmat matrix_attention overlapping_submissions cpu cores "
    "shared_memory max_threads quirks"
)


class Problem(Protocol[Tile]):
    """The shape of a kernel's work: a hashable value that knows which tiles could do it."""

    def default(self, workspace: "Workspace") -> Tile:
        """A good tile, from the device's properties alone."""

    def candidates(self, workspace: "Workspace") -> list[Tile]:
        """The tiles that are worth timing."""


@runtime_checkable
class HasFallbacks(Problem[Tile], Protocol[Tile]):
    def fallbacks(self, workspace: "Workspace") -> list[Tile]:
        """The tiles to try in turn while registers spill: the default, and then those that need ever fewer."""


class Workspace:
    """The device, memory and tiles that a model's steps share.

    Steps take their activations from `scratch`. What must outlast a step comes from `lasting`.
    """

    def __init__(self, device: Device, lasting: Arena, scratch: Arena) -> None:
        self.device, self._lasting, self.scratch = device, lasting, scratch
        self.capabilities = device.capabilities
        self.tiles: dict[Problem[Any], Any] = {}
        """The tile of every problem met so far: the one that `save_tile` kept for this device, or its default."""
        self._tiles_key = _key(device.description, self.capabilities)
        saved = json.loads(cache.read("tiles", self._tiles_key) or "{}")
        self._saved_tiles = {_values(problem): _values(tile) for problem, tile in saved.items()}
        self._spilled: set[tuple[Problem[Any], Any]] = set()
        self._settled: set[Problem[Any]] = set()
        self._zeroed: dict[tuple[str, int], Buffer] = {}

    @cached_property
    def fragments(self) -> dict[str, int] | None:
        return probe_fragments(self.device, HALF)

    @cached_property
    def byte_fragments(self) -> bool:
        return self.capabilities.int8_coopmat and self.fragments is not None and probe_bytes(self.device)

    @cached_property
    def bfloat_matrices(self) -> bool:
        """Whether BF16 weights can go to the matrix hardware as they are, by the kernel that halves take."""
        return self.capabilities.bf16 and (not self.fragments or self.fragments == probe_fragments(self.device, BFLOAT))

    @cached_property
    def paired_halves(self) -> bool:
        """Whether halves are the fastest arithmetic for quantized weights, as on AMD's Vega and Apple's GPUs."""
        has = self.capabilities
        return has.fp16 and has.subnormal_halves and not (has.cpu or has.int_dot or has.coopmat)

    @property
    def hears_of_spills(self) -> bool:
        """Whether the driver is worth asking about spills.

        Asking the driver costs a compilation. NVIDIA's own says nothing of spills, and a CPU always has some.
        """
        description = self.device.description
        return description.tells_statistics and description.driver != Driver.NVIDIA and not self.capabilities.cpu

    def choice(self, problem: Problem[Tile]) -> Tile:
        """What is in use for a problem, or else what tuning saved for it, or else its default."""
        if problem in self.tiles:
            tile: Tile = self.tiles[problem]
            return tile
        saved = self._saved_tiles.get(_values(problem))
        winners = [tile for tile in problem.candidates(self) if _values(tile) == saved] if saved else []
        return winners[0] if winners else problem.default(self)

    def tile(self, problem: Problem[Tile]) -> Tile:
        self.tiles[problem] = tile = self.choice(problem)
        return tile

    def spilling(self, kernels: Mapping[Key, Collection[Kernel]], progress: Progress = silent) -> list[Key]:
        """The keys that have a kernel whose registers spill. The driver's answers are cached on disk."""
        if not self.hears_of_spills:
            return []
        told = self.device.pipelines.statistics(chain(*kernels.values()), progress)
        return [key for key, each in kernels.items() if any(told[kernel].spills for kernel in each)]

    def avoid_spills(self, kernels: Mapping[Problem[Any], Collection[Kernel]], progress: Progress = silent) -> bool:
        """Give each problem whose kernels spill its next fallback. Returns whether any had one."""
        asked = {p: each for p, each in kernels.items() if isinstance(p, HasFallbacks) and p not in self._settled}
        spilling = self.spilling(asked, progress)
        for problem in asked:
            if problem in spilling:
                self._spilled.add((problem, self.tiles[problem]))
                if untried := [tile for tile in problem.fallbacks(self) if (problem, tile) not in self._spilled]:
                    self.tiles[problem] = untried[0]
                    continue
            self._settled.add(problem)
        return not self._settled.issuperset(asked)

    def forget(self, problems: Collection[Problem[Any]]) -> None:
        """Has these problems' tiles chosen anew when they are next met."""
        self._settled.difference_update(problems)
        for problem in problems:
            del self.tiles[problem]

    def save_tile(self, problem: Problem[Any]) -> bool:
        """Keeps a problem's present tile for this device. Returns whether the cache could be written."""
        self._saved_tiles[_values(problem)] = _values(self.tiles[problem])
        return cache.write("tiles", self._tiles_key, json.dumps(self._saved_tiles).encode())

    def zeroed(self, name: str, size: int) -> Buffer:
        """A buffer that starts as zeros. Unlike scratch memory, it is only ever given out under this name."""
        if (name, size) not in self._zeroed:
            buffer = self._lasting.allocate(size)
            run_once(self.device, [Stage("clear", [Clear(buffer)])])
            self._zeroed[name, size] = buffer
        return self._zeroed[name, size]


def _key(device: Description, capabilities: Capabilities) -> str:
    """The text that saved tiles are filed under. Neither a new capability nor a new measurement changes it."""
    stated = replace(capabilities, cores=assumed_speed(device).cores)
    fields = ", ".join(f"{name}={getattr(stated, name)!r}" for name in _KEY_FIELDS.split())
    return f"{device.uuid.hex()} {device.driver_name} Capabilities({fields})"


def _values(dataclass: object) -> str:
    """A value's text without the names of classes and fields, so that saved tiles outlive a renaming.

    A tile with the usual subgroup size reads as one that has no such field. Any other size keeps its name, or it
    could be taken for the last field of another kind of tile.
    """
    return re.sub(r", subgroup_size=0\b|\b(?!subgroup_size=)\w+=|\w+(?=\()", "", str(dataclass))
