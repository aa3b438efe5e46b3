"""An attention layer's keys and values."""

from dataclasses import dataclass

from vkinfer.gpu.memory import Buffer
from vkinfer.ops.formats import KvFormat
from vkinfer.ops.step import LARGEST_BATCH
from vkinfer.ops.weights import Allocate, Use


@dataclass(frozen=True)
class Heads:
    """The shape of an attention layer."""

    count: int
    kv_count: int
    size: int
    window: int = 0
    """How many positions a query sees, ending with its own; 0 for all."""

    @property
    def ring(self) -> int:
        """With a window, the cache holds no more than what one batch's queries see."""
        return self.window and self.window + LARGEST_BATCH

    def capacity(self, ctx: int) -> int:
        return min(ctx, self.ring or ctx)

    def bytes_per_position(self, format: KvFormat) -> int:
        return 2 * self.kv_count * format.row_bytes(self.size)


class KvCache:
    """A `LayerState`."""

    def __init__(self, allocate: Allocate, heads: Heads, format: KvFormat, ctx: int) -> None:
        self.heads, self.format = heads, format
        self.capacity, self.dims = heads.capacity(ctx), format.dims(heads.size)
        self.keys, self.values = (allocate(self.bytes(ctx) // 2, Use.STATE) for _ in range(2))
        self.overwritten: list[Buffer] = [self.keys, self.values] if self.capacity < ctx else []

    def bytes(self, ctx: int) -> int:
        return self.heads.bytes_per_position(self.format) * self.heads.capacity(ctx)

    def can_resume(self, position: int, end: int, reached: int) -> bool:
        return reached <= self.capacity + max(0, position + 1 - self.heads.window) or not self.overwritten
