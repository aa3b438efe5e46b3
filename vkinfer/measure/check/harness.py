"""What a case is, and the test harness on which it sets up its kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vkinfer.gpu.commands import Stage
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Arena, Buffer
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.attention import SHALLOW, spare_splits
from vkinfer.ops.batch import PAGE, BatchLayout, Chunk, Draw, StepShape
from vkinfer.ops.formats import GROUP, KV_FORMATS
from vkinfer.ops.kv_cache import CacheLayout
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Use, WeightLoader
from vkinfer.ops.workspace import Workspace

Array = NDArray[Any]


@dataclass(frozen=True)
class Expectation:
    """Once the stages have run, each row of `read()` should be near that of `expected`."""

    stages: Sequence[Stage]
    read: Callable[[], Array]
    expected: Array
    rounding: float = 0
    """The relative error that is due to the case itself, where that is more than its kernels' arithmetic loses."""
    multiplications: int = 1
    """How many follow each other, each with its own loss."""
    earlier: Sequence[Stage] = ()
    """Steps that fill the KV cache or a state first. They run apart, since no barrier follows from a page table."""


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    prepare: Callable[["Harness"], Expectation | None]
    """Gives None if the device wouldn't use what the case is about."""


class NanArena(Arena):
    """Host memory whose buffers start as NaN, so that a result which was never written can't pass."""

    def __init__(self, device: Device) -> None:
        super().__init__(device, host=True)

    def allocate(self, size: int) -> Buffer:
        buffer = super().allocate(size)
        buffer.view()[:] = 0xFF
        return buffer


class Kept:
    """What one sequence keeps, with room for the positions from `first` to `end`. Other pages have no address."""

    def __init__(self, arena: Arena, layout: CacheLayout, end: int, first: int = 0) -> None:
        self._count, numbers = divide_up(end, PAGE), range(first // PAGE, divide_up(end, PAGE))[::-1]
        self.pages = {number: arena.allocate(layout.page) for number in numbers}
        self.window_pages = {number: arena.allocate(layout.window_page) for number in numbers}
        self.state = arena.allocate(layout.state)

    def chunk(self, start: int, tokens: Sequence[int] | int) -> Chunk:
        """`tokens` may be just their number."""
        pages, window_pages = (
            [table[number].address if number in table else 0 for number in range(self._count)]
            for table in (self.pages, self.window_pages)
        )
        ids = [0] * tokens if isinstance(tokens, int) else tokens
        return Chunk(ids, start, start, pages, window_pages, [self.state.address])


class Harness:
    """Stands in for a model. Its buffers are in host memory, so they are NumPy arrays too."""

    def __init__(self, device: Device, arena: NanArena | None = None) -> None:
        self.capabilities = device.capabilities
        self.arena = arena or NanArena(device)
        self.local = Arena(device)
        """For what must be in the device's own memory."""
        self.workspace = Workspace(device, self.arena, self.arena)
        self.loader = WeightLoader(self._allocate_weights)
        self.has_weights = False

    def close(self) -> None:
        self.arena.close()
        self.local.close()

    def put(self, values: Array, dtype: DTypeLike = np.float32) -> Buffer:
        buffer = self.arena.allocate(values.size * np.dtype(dtype).itemsize)
        buffer.view(dtype)[:] = values.ravel()
        return buffer

    def blank(self, count: int, columns: int) -> Rows:
        return self.rows(np.zeros((0, columns)), count)

    def rows(self, values: Array, count: int | None = None) -> Rows:
        """Activations with room for `count` rows. What `values` doesn't fill is NaN."""
        count, columns = count or len(values), values.shape[1]
        rows = Rows(self.arena.allocate(4 * count * round_up(columns, GROUP)), count, columns)
        view(rows)[: len(values)] = values
        return rows

    def kept(self, end: int, layout: CacheLayout | None = None, first: int = 0) -> Kept:
        return Kept(self.arena, layout or CacheLayout(KV_FORMATS["f16"]), end, first)

    def step(self, count: int, tokens: Sequence[int] | int | None = None, decodes: bool = False) -> Step:
        """A step that is recorded for `count` rows, and given these tokens, or that many. One row is a decode."""
        whole = self.kept(count).chunk(0, count if tokens is None else tokens)
        if decodes or count == 1:
            chunks = [whole._replace(tokens=[token], start=row) for row, token in enumerate(whole.tokens)]
            return self.batch(StepShape(count, decodes=count, outputs=count), chunks, len(chunks))
        return self.batch(StepShape(count, prompts=1), [whole])

    def alone(self, count: int, chunk: Chunk) -> Step:
        """The same for one sequence's chunk."""
        if count == 1:
            return self.batch(StepShape(1, decodes=1, deep=chunk.start >= SHALLOW), [chunk], 1)
        return self.batch(StepShape(count, prompts=1), [chunk])

    def batch(
        self,
        shape: StepShape,
        chunks: Sequence[Chunk],
        decodes: int = 0,
        draws: Sequence[Draw] = (),
        ngram_bytes: int = 0,
    ) -> Step:
        length = max(len(chunk.pages) for chunk in chunks)
        layout = BatchLayout(shape, length, True, spare_splits(self.capabilities), ngram_bytes=ngram_bytes)
        description = self.arena.allocate(layout.size)
        layout.write(description, chunks, decodes, draws)
        last_sampled = self.arena.allocate(4 * (1 + max((draw.slot for draw in draws), default=0)))
        return Step(self.workspace, layout, description, last_sampled)

    def _allocate_weights(self, size: int, use: Use) -> Buffer:
        self.has_weights = True
        return self.arena.allocate(size)


def reader(rows: Rows, used: int) -> Callable[[], Array]:
    return lambda: view(rows)[:used]


def tokens_for(count: int) -> int:
    """A batch for a step of `count` tokens that ends inside a tile."""
    return count - count // 3


def view(rows: Rows) -> Array:
    return rows.buffer.view(np.float32).reshape(rows.count, rows.stride)[:, : rows.columns]
