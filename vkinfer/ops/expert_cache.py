"""The expert cache: experts live in host memory, and the device keeps those that were used of late.

The GPU runs it alone, so a step never waits for the host. After a layer's routing, `assign_slots` writes a table of
where each expert will be, `copy_experts` fetches the missing ones, and the usual kernels read through the table.

A long prompt needs nearly every expert, so it doesn't wait for the router. It *streams*: a layer's missing experts are
copied to one of two staging areas while the layer before it computes from the other.

The slots lie in the scratch memory. A step begins with `lend_slots`, which empties those that it needs for itself.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from vkinfer.gpu.commands import Dispatch, Out, Stage, barriers
from vkinfer.gpu.kernel import kernel
from vkinfer.gpu.memory import Arena, Buffer, padded_size
from vkinfer.ops.arithmetic import divide_up, power_of_two_from
from vkinfer.ops.expert_slots import Room, SlotMemory, slot_bytes
from vkinfer.ops.routing import Router, Routing
from vkinfer.ops.step import Step
from vkinfer.ops.weights import Experts, WeightLoader

FADING = 0.95  # on Granite's real choices, this misses less than plain LRU, which is what 0.5 gives
_STREAMED_TOKENS = 64  # for each expert, on average. With fewer, many go unused, and there is little to overlap with
_DEPTH = 4  # 16 KiB on their way for each workgroup, and a bus of 50 GB/s needs about 100 KiB in all
_CORES_A_STREAM = 4  # a streamed copy has a workgroup for so many cores, which leaves most of the GPU to the matmuls
_MOST_PIECES = 1 << 14  # for a workgroup: lavapipe silently ends a thread's loops after 65,535 iterations in all
_SHARES = 256
_FLOPS_A_BYTE = 100  # about what GPUs compute in the time that they read one
_EMPTY = 0xFFFFFFFF
_SLOT = np.dtype([("memory", np.uint64), ("position", np.uint32), ("expert", np.uint32)])


class Traffic(NamedTuple):
    """A lookup is an expert that one layer needs in one step, for however many tokens."""

    hits: int = 0
    misses: int = 0
    bytes: int = 0
    """The size of the experts that were missing, which have crossed the bus."""

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)

    @staticmethod
    def of(caches: "Iterable[ExpertCache]") -> "Traffic":
        return Traffic(*map(sum, zip(*(cache.traffic() for cache in caches), strict=True)))

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(*(now - then for now, then in zip(self, earlier, strict=True)))


@dataclass(frozen=True)
class _Layer:
    """The buffers are the arguments of `assign_slots.slang` that have their names."""

    number: int
    matrices: Sequence[Experts]
    rooms: list[Room]
    slots: Buffer
    heat: Buffer
    homes: Buffer
    table: Buffer
    moves: Buffer

    @property
    def experts(self) -> int:
        return self.matrices[0].count

    def of_matrix(self, addresses: Buffer, matrix: int) -> Buffer:
        return addresses.part(8 * self.experts * matrix, 8 * self.experts)


class ExpertCache:
    """Caches the experts of these mixtures, each of which is its matrices in the order of their use, in `memory`.

    The `loader` places the bookkeeping, and `host` the counts that the host reads.
    """

    def __init__(
        self, mixtures: Sequence[Sequence[Experts]], memory: Sequence[Buffer], loader: WeightLoader, host: Arena
    ) -> None:
        def addresses(values: Sequence[int]) -> Buffer:
            return loader.array(np.array([*values, 0], np.uint64).view(np.uint32))

        def zeros(words: int) -> Buffer:
            return loader.array(np.zeros(words, np.uint32))

        self._memory, sizes = SlotMemory(memory), list(map(slot_bytes, mixtures))
        dealt = self._memory.slots(sizes, [matrices[0].count for matrices in mixtures])
        slots = np.array([(room.address, room.start, _EMPTY) for rooms in dealt for room in rooms] + [(0, 0, 0)], _SLOT)
        self._slots, self._slot_count = loader.array(slots.view(np.uint32)), len(slots) - 1
        self._cells = list(self._memory.cells(max(sizes)))
        self._cell_addresses = addresses([cell.address for cell in self._cells])
        self._counts, self._report = zeros(4 * len(mixtures)), host.allocate(16 * len(mixtures))
        self._reported, self._reading = self._report.view(np.uint64).reshape(-1, 2), threading.Lock()
        self._reported[:] = 0

        self._layers: dict[Buffer, _Layer] = {}
        firsts = accumulate(map(len, dealt), initial=0)
        for number, (matrices, rooms, first) in enumerate(zip(mixtures, dealt, firsts, strict=False)):
            homes, count = [address for matrix in matrices for address in matrix.addresses()], matrices[0].count
            own = self._slots.part(first * _SLOT.itemsize, len(rooms) * _SLOT.itemsize)
            buffers = own, zeros(count), addresses(homes), addresses(homes), zeros(2 + 2 * count)
            self._layers[matrices[0].address] = _Layer(number, matrices, rooms, *buffers)

    def close(self) -> None:
        """Keeps the counts, before the host memory that they are in is freed."""
        with self._reading:
            self._reported = self._reported.copy()

    def traffic(self) -> Traffic:
        """The totals of the steps that have run. Any thread may ask at any time, and it doesn't wait for the GPU."""
        with self._reading:
            hits, misses = self._reported.T.tolist()
        sizes = (sum(matrix.bytes_each for matrix in layer.matrices) for layer in self._layers.values())
        return Traffic(sum(hits), sum(misses), sum(count * size for count, size in zip(misses, sizes, strict=True)))

    def fetch(self, step: Step, matrices: Sequence[Experts], routing: Routing) -> list[Experts]:
        """Brings a mixture's chosen experts to the device, and returns its matrices as the step must read them."""
        if not (layer := self._layers.get(matrices[0].address)):
            return list(matrices)
        if routing.choices >= _STREAMED_TOKENS * layer.experts:
            step.streamed[matrices[0].address] = len(step.stages)
        else:
            step.stages.append(self._assign(step, layer, routing))
            *first, last = range(len(matrices))
            for some in (first, [last]):  # the last matrix arrives while the others are multiplied
                step.stages.append(self._copy(step, layer, some, routing.busy, step.workspace.capabilities.cores))
        return [
            replace(matrix, address=layer.of_matrix(layer.table, index), per_buffer=1)
            for index, matrix in enumerate(matrices)
        ]

    def complete(self, step: Step) -> None:
        """Adds the stages that depend on how much scratch memory the step has taken, now that it has all its own."""
        streamed = [(self._layers[key], stage) for key, stage in step.streamed.items()]
        extent, stages = self._memory.extent(step.scratch_buffers), []
        first = bisect_left(self._cells, extent, key=lambda cell: cell.start)
        staged = self._staged_experts([layer for layer, _ in streamed], first, extent)
        extent = self._cells[first + 2 * staged - 1].end if staged else extent

        threads = step.threads(128)
        groups, arguments = divide_up(self._slot_count + 1, threads), (Out(self._slots), self._slot_count, extent)
        stages.append(Stage("lend slots", [Dispatch(kernel("lend_slots", THREADS=threads), (groups,), arguments)]))
        for turn, (layer, _) in enumerate(streamed):
            area = self._cell_addresses.part(8 * (first + turn % 2 * staged), 8 * staged)
            stages.append(self._assign(step, layer, None, area))
        # A layer's area is free once the layer before it has been routed, since the one before that has ended by then.
        start = 0
        for layer, end in streamed:
            stages += self._beside(step, layer, step.stages[start:end])
            start = end
        step.stages[:start] = stages

    def _staged_experts(self, layers: Sequence[_Layer], first: int, extent: int) -> int:
        """How many experts a staging area must hold, if the two begin at that cell. They take slots away too."""

        def suffices(count: int) -> bool:
            end = self._cells[first + 2 * count - 1].end if count else extent
            return all(count + sum(room.start >= end for room in layer.rooms) >= layer.experts for layer in layers)

        most = (len(self._cells) - first) // 2
        return next(filter(suffices, range(most)), most)

    def _beside(self, step: Step, layer: _Layer, stages: Sequence[Stage]) -> list[Stage]:
        """The stages, with the copy of a layer's experts running beside them.

        A barrier waits for everything. So each run of stages between two gets a share of the copy, by its own length.
        """
        starts = [index for index, waits in enumerate(barriers(stages)) if waits or not index]
        runs = [stages[start:end] for start, end in pairwise([*starts, len(stages)])]
        work = [1 + sum(max(stage.flops, _FLOPS_A_BYTE * stage.bytes) for stage in run) for run in runs]
        shares = pairwise(_SHARES * done // sum(work) for done in accumulate(work, initial=0))
        workgroups, joined = max(step.workspace.capabilities.cores // _CORES_A_STREAM, 8), []
        for (stage, *others), (first, end) in zip(runs, shares, strict=True):
            if first < end:  # the copy comes first, or it would find the GPU full
                copy = self._copy(step, layer, range(len(layer.matrices)), layer.experts, workgroups, first, end)
                stage = replace(stage, commands=[*copy.commands, *stage.commands], bus_bytes=copy.bus_bytes)
            joined += [stage, *others]
        return joined

    def _assign(self, step: Step, layer: _Layer, routing: Routing | None, staging: Buffer | None = None) -> Stage:
        """Without a routing, every expert is needed."""
        router = Router((routing.chosen if routing else step.batch,) * 4, {})
        if routing and routing.pending:
            router, routing.pending = routing.pending, None
        offsets = [*accumulate(padded_size(matrix.bytes_each) // 4 for matrix in layer.matrices)]
        variant = kernel(
            "assign_slots",
            THREADS=step.threads(min(max(power_of_two_from(4 * layer.experts), 64), 512)),
            EXPERTS=layer.experts,
            USED=routing.used if routing else 0,
            MATRICES=len(layer.matrices),
            SECOND=offsets[0],
            THIRD=offsets[1],
            STREAMS=routing is None,
            REPORTS=layer.number == len(self._layers) - 1,
            FADING=FADING,
            **router.constants,
        )
        staging = staging or self._cell_addresses.part(0, 0)
        state = Out(layer.slots), Out(layer.heat), layer.homes, Out(layer.table), Out(layer.moves)
        rest = Out(self._counts), Out(self._report), staging, staging.size // 8, len(layer.rooms), layer.number
        return Stage("assign slots", [Dispatch(variant, (1,), (step.batch, *router.arguments, *state, *rest))])

    def _copy(
        self,
        step: Step,
        layer: _Layer,
        matrices: Sequence[int],
        most: int,
        workgroups: int,
        first: int = 0,
        end: int = _SHARES,
    ) -> Stage:
        """Copies these matrices of `most` experts at most, or the shares of that work from `first` to `end`.

        The copies are written through the table, so that stands for them where barriers are derived.
        """
        threads, sizes, dispatches = step.threads(256), [layer.matrices[index].bytes_each for index in matrices], []
        groups = max(workgroups, divide_up(most * divide_up(max(sizes), 16 * threads * _DEPTH), _MOST_PIECES))
        for index, size in zip(matrices, sizes, strict=True):
            completes = index == len(layer.matrices) - 1 and end == _SHARES
            tables = layer.of_matrix(layer.homes, index), Out(layer.of_matrix(layer.table, index))
            arguments = (Out(layer.moves), *tables, Out(layer.slots), first, end, groups, int(completes))
            variant = kernel("copy_experts", THREADS=threads, QUADS=size // 16, DEPTH=_DEPTH, SHARES=_SHARES)
            dispatches.append(Dispatch(variant, (groups,), arguments))
        return Stage("copy experts", dispatches, bus_bytes=most * sum(sizes) * (end - first) // _SHARES)
