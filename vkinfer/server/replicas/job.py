"""A request on its way to a replica, and how the replica's answer comes back in parts."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field

from starlette.types import Message, Scope

from vkinfer.server.metrics import Metrics
from vkinfer.server.models import Models
from vkinfer.server.record import CLIENT_LEFT, Outcome, Recorder, model_of
from vkinfer.server.response_store import ResponseStore, Stored
from vkinfer.server.routes import Router

PARTS_A_SECOND = 250
"""For all the streams of a server together. One process takes them in, and Ray costs it about 2 ms for each."""
_LEAST_PAUSE = 0.02  # seconds; nobody sees that, and sending a part holds the interpreter's lock against the engine


@dataclass(frozen=True)
class Job:
    scope: Scope
    """The plain data of the request's ASGI scope, without its API key."""
    body: bytes
    responses: Mapping[str, Stored]
    """The stored responses that it refers to."""


@dataclass
class Part:
    """All that a route has done since the last part. A reply that isn't streamed is one part."""

    messages: list[Message] = field(default_factory=list)
    responses: dict[str, Stored] = field(default_factory=dict)
    """Those that the route has stored."""
    outcome: Outcome = Outcome(CLIENT_LEFT)  # noqa: RUF009 (it is frozen)
    """What to record if this part is the last that the client gets."""
    replica: int = 0
    is_last: bool = False


class _LentStore(ResponseStore):
    """It notes what is added, since the server's own store has to keep that."""

    def __init__(self, responses: Mapping[str, Stored]) -> None:
        super().__init__()
        self.added: dict[str, Stored] = {}
        for id, stored in responses.items():
            super().add(id, stored)

    def add(self, id: str, stored: Stored) -> None:
        self.added[id] = stored


class Answerer:
    """Answers jobs with the routes of an ordinary server. It is number `rank` of so many `replicas`."""

    def __init__(self, models: Models, rank: int, replicas: int) -> None:
        self._rank, self._replicas, self._jobs = rank, replicas, 0
        self._metrics = Metrics(models)
        self._app = Recorder(Router(models), self._metrics)

    def metrics(self) -> tuple[int, str]:
        return self._rank, self._metrics.text().decode()

    async def answer(self, job: Job) -> AsyncGenerator[Part]:
        """Closing it early cancels the route. The more streams there are, the more tokens each part holds."""
        store, written, ready = _LentStore(job.responses), list[Message](), asyncio.Event()
        scope = {**job.scope, "responses": store}

        async def receive() -> Message:
            return {"type": "http.request", "body": job.body}

        async def send(message: Message) -> None:
            written.append(message)
            ready.set()

        route = asyncio.ensure_future(self._app(scope, receive, send))
        route.add_done_callback(lambda _: ready.set())
        self._jobs += 1
        try:
            for number in itertools.count():
                await ready.wait()
                ready.clear()
                if is_last := route.done():
                    route.result()
                outcome = scope.get("outcome") or Outcome(CLIENT_LEFT, model_of(scope))
                part = Part(written[:], store.added, outcome, self._rank, is_last)
                written[:], store.added = [], {}
                yield part
                if is_last:
                    return
                if number:  # the first part may have only the headers, and the first token must not wait
                    pause = max(self._jobs * self._replicas / PARTS_A_SECOND, _LEAST_PAUSE)
                    await asyncio.wait([route], timeout=pause)
        finally:
            self._jobs -= 1
            route.cancel()
