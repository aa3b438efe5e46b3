"""The device memory behind the pools of pages, which is allocated as a pool grows."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from vkinfer.engine.kv_manager import KvManager
from vkinfer.engine.pages import PagePool
from vkinfer.engine.survey import Pools
from vkinfer.gpu.api import OutOfMemory
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Block, Buffer, padded_size
from vkinfer.ops.kv_cache import CacheLayout

_LEAST_BYTES, _MOST_BYTES = 16 << 20, 512 << 20


class PageMemory:
    """The allocations of one pool. Page tables hold addresses, so a pool may lie in any number of allocations.

    `sizes` has the bytes of a page on each device.
    """

    def __init__(self, sizes: dict[Device, int], capacity: int) -> None:
        self._sizes, self._capacity, self._made = sizes, capacity, 0
        self._blocks: list[tuple[Device, Block]] = []

    def grow(self) -> list[tuple[Buffer, ...]]:
        """Allocates about a quarter more pages, and returns them, or none if memory has run out.

        The steps are that large because drivers allow only a few thousand allocations.
        """
        stride, largest = padded_size(max(self._sizes.values())), (d.description.max_allocation for d in self._sizes)
        wanted = min(max(self._made * stride // 4, _LEAST_BYTES), _MOST_BYTES, *largest)
        count, parts = min(max(wanted // stride, 1), self._capacity - self._made), []
        try:
            for device, size in self._sizes.items():
                self._blocks.append((device, block := Block(device, count * padded_size(size), host=False)))
                parts.append([Buffer(block, index * padded_size(size), size) for index in range(count)])
        except OutOfMemory:  # another program has taken what the plan counted on
            for _ in parts:
                self._blocks.pop()[1].close()
            return []
        self._made += count
        return list(zip(*parts, strict=True))

    def close(self) -> None:
        for device in self._sizes:
            device.finish()
        while self._blocks:
            device, block = self._blocks.pop()
            if not device.abandoned:
                block.close()


@contextmanager
def paged_cache(layouts: dict[Device, CacheLayout], pools: Pools) -> Iterator[KvManager]:
    """A KV cache in which each device has its own layers' part of every page."""
    with ExitStack() as resources:

        def pool(sizes: Sequence[int], capacity: int) -> PagePool:
            memory = PageMemory(dict(zip(layouts, sizes, strict=True)), capacity)
            return PagePool(capacity, resources.enter_context(closing(memory)).grow)

        pages, window_pages, states = zip(*((e.page, e.window_page, e.state) for e in layouts.values()), strict=True)
        yield KvManager(
            pool(pages, pools.pages),
            pool(window_pages, pools.window_pages) if any(window_pages) else None,
            pool(states, pools.states) if any(states) else None,
            max(layout.window for layout in layouts.values()),
        )
