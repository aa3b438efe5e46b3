"""Threads for work that uses a device or its memory."""

import _thread
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")
_Outcomes = SimpleQueue[BaseException | None]
_MOST_THREADS = 8


class Workers:
    """A thread pool in which no job runs once `close` has returned, so that what the jobs use can be destroyed.

    Its locks and queues are those written in C, which Ctrl-C can't interrupt halfway. An interrupted executor can be
    left with a lock that is held for ever, or with a thread that `shutdown` overlooks.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], None], _Outcomes] | None] = SimpleQueue()
        self._alive: list[_thread.LockType] = []  # each thread holds one until it ends
        self._closed = False

    def each(self, job: Callable[[Item], None], items: Sequence[Item]) -> Iterator[None]:
        """Starts the jobs at once. The iterator yields whenever an item is done, and raises what a job raised."""
        outcomes: _Outcomes = SimpleQueue()
        for item in items:
            self._jobs.put((partial(job, item), outcomes))
        while len(self._alive) < min(len(items), os.cpu_count() or 1, _MOST_THREADS):
            self._alive.append(_thread.allocate_lock())
            _thread.start_new_thread(self._work, (self._alive[-1],))
        return self._as_done(outcomes, len(items))

    def close(self) -> None:
        """Drops the jobs that have not begun. If it is interrupted, it can be called again."""
        self._closed = True
        for _ in self._alive:
            self._jobs.put(None)
        for alive in self._alive:
            with alive:
                pass

    @staticmethod
    def _as_done(outcomes: _Outcomes, count: int) -> Iterator[None]:
        for _ in range(count):
            if failure := outcomes.get():
                raise failure
            yield

    def _work(self, alive: _thread.LockType) -> None:
        with alive:
            while (queued := self._jobs.get()) and not self._closed:
                job, outcomes = queued
                try:
                    job()
                    outcomes.put(None)
                except BaseException as failure:
                    outcomes.put(failure)
