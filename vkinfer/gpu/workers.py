"""Threads for work that uses a device or its memory."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
_MOST_THREADS = 8


class Workers:
    """A thread pool in which no job runs once `close` has returned, so that what the jobs use can be destroyed.

    An executor's `shutdown` doesn't promise that: it overlooks a thread whose start was interrupted by Ctrl-C.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        self._change = threading.Condition()
        self._running, self._closed = 0, False

    def each(self, job: Callable[[Item], None], items: Iterable[Item]) -> Iterator[None]:
        """Yields as each item is done, in order."""
        return self._pool.map(lambda item: self._run(job, item), items)

    def close(self) -> None:
        """Drops the jobs that have not begun. If it is interrupted, it can be called again."""
        with self._change:
            self._closed = True
            self._change.wait_for(lambda: not self._running)
        self._pool.shutdown()

    def _run(self, job: Callable[[Item], None], item: Item) -> None:
        with self._change:
            if self._closed:
                return
            self._running += 1
        try:
            job(item)
        finally:
            with self._change:
                self._running -= 1
                self._change.notify_all()
