"""Pools of equal pieces of device memory: the pages of the KV cache, window pages, and recurrent states."""

from collections.abc import Callable
from dataclasses import dataclass

from vkinfer.gpu.memory import Buffer


@dataclass(eq=False, slots=True)
class Page:
    """One piece of a pool's memory.

    It goes back to its pool when no sequence uses it and the prefix cache doesn't hold it.
    """

    pool: "PagePool"
    memory: tuple[Buffer, ...]
    """Its part on each of the model's devices."""
    users: int = 0
    holders: int = 0

    def use(self) -> "Page":
        self.pool.in_use += not self.users
        self.users += 1
        return self

    def hold(self) -> "Page":
        self.holders += 1
        return self

    def end_use(self) -> None:
        assert self.users > 0
        self.users -= 1
        self.pool.in_use -= not self.users
        self._free_if_idle()

    def end_hold(self) -> None:
        assert self.holders > 0
        self.holders -= 1
        self._free_if_idle()

    def _free_if_idle(self) -> None:
        # Steps that use it may still be queued. But the GPU runs them before any step of its next user.
        if not self.users and not self.holders:
            self.pool.free.append(self)


class PagePool:
    """A pool of equal pages, which takes memory as they are first needed.

    `grow` gives some more, and none at all once there is no more.
    """

    def __init__(self, capacity: int, grow: Callable[[], list[tuple[Buffer, ...]]]) -> None:
        self.capacity, self._grow = capacity, grow
        self.pages: list[Page] = []
        self.free: list[Page] = []
        self.exhausted = False
        """Whether the last try to grow failed."""
        self.in_use = 0
        """How many pages sequences use. The rest are free, not yet made, or can be evicted from the prefix cache."""

    @property
    def size(self) -> int:
        """How many pages can be counted on."""
        return len(self.pages) if self.exhausted else self.capacity

    def take(self) -> Page | None:
        if not self.free and len(self.pages) < self.capacity:
            made = [Page(self, memory) for memory in self._grow()]
            self.exhausted = not made
            self.pages += made
            self.free += reversed(made)
        return self.free.pop().use() if self.free else None

    def reset(self) -> None:
        """Free every page, whoever has it."""
        self.pages = [Page(self, page.memory) for page in self.pages]
        self.free, self.in_use = self.pages[::-1], 0
