"""Drops a client that has stopped reading, which would otherwise keep its place, and hold up the server's end."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

STALL_SECONDS = 20


class Connection(H11Protocol):
    """It costs nothing while the client keeps up, since writing is then never paused.

    uvicorn would prefer httptools, which comes with Ray, but that puts no limit on the size of headers.
    """

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that even the last bytes of a reply are watched

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        self._unwatch()
        super().resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._unwatch()
        super().connection_lost(error)

    def _watch(self, unsent_before: int | None = None) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == unsent_before:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(STALL_SECONDS, self._watch, unsent)

    def _unwatch(self) -> None:
        if self._timer:
            self._timer.cancel()
