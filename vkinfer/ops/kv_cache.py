"""Where each layer keeps what it has read: its part of every page of the KV cache, or of a recurrent state."""

from collections.abc import Callable
from dataclasses import dataclass, field

from vkinfer.ops.batch import PAGE
from vkinfer.ops.formats import KvFormat


@dataclass(frozen=True)
class Heads:
    """The shape of an attention layer."""

    count: int
    kv_count: int
    size: int
    window: int = 0
    """How many positions a query sees, ending with its own; 0 for all."""

    @property
    def value_size(self) -> int:
        return self.size

    def bytes_per_position(self, format: KvFormat) -> int:
        return 2 * self.kv_count * format.row_bytes(self.size)


@dataclass(frozen=True, kw_only=True)
class LatentHeads(Heads):
    """The shape of latent attention, as its cache has it: one key for all heads, which begins with the value."""

    latent: int

    @property
    def value_size(self) -> int:
        return self.latent

    def bytes_per_position(self, format: KvFormat) -> int:
        return format.row_bytes(self.size)


@dataclass(frozen=True)
class KvCache:
    """An attention layer's keys and values, which begin `offset` bytes into each page."""

    heads: Heads
    format: KvFormat
    offset: int

    @property
    def dims(self) -> int:
        return self.format.dims(self.heads.size)


@dataclass
class CacheLayout:
    """The sizes, in bytes, of the three things that a sequence keeps. They grow as a model's layers claim their parts.

    A *page* has PAGE token ids, and their keys and values for all the layers that see every position. A *window page*
    has those of the sliding-window layers, so that it can be given back sooner. A *state* has all recurrent layers'.
    """

    format: KvFormat
    page: int = 4 * PAGE
    window_page: int = 0
    state: int = 0
    window: int = 0
    """The longest sliding window of any layer."""
    hidden_state: int = 0
    """If it isn't 0, each page ends in the last hidden states of its tokens, for a prediction head."""
    caches: list[KvCache] = field(default_factory=list)
    holds: Callable[[str], bool] | None = None
    """If the model is split, whether a block is on this device."""

    def of(self, block: str) -> "CacheLayout":
        """Where a block claims its parts. One that is on another device gets a layout that nothing uses."""
        return CacheLayout(self.format) if self.holds and not self.holds(block) else self

    def kv_cache(self, heads: Heads) -> KvCache:
        size = PAGE * heads.bytes_per_position(self.format)
        if heads.window:
            self.window_page, self.window = self.window_page + size, max(self.window, heads.window)
        else:
            self.page += size
        self.caches.append(KvCache(heads, self.format, (self.window_page if heads.window else self.page) - size))
        return self.caches[-1]

    def keep_hidden_states(self, width: int) -> None:
        """Makes room in each page for its tokens' hidden states. Call it after all layers have claimed their parts."""
        self.hidden_state = 2 * width
        self.page += PAGE * self.hidden_state

    def hidden_state_offset(self, place: int) -> int:
        return self.page - (PAGE - place % PAGE) * self.hidden_state

    def recurrent_state(self, size: int) -> int:
        """Claims a layer's part of the recurrent state, and returns its offset."""
        self.state += size
        return self.state - size
