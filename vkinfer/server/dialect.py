"""What a dialect is, and what it has to work with.

A dialect is one HTTP API, such as OpenAI's. Its file translates bodies into `Request`s and events into replies:

    async def complete(exchange: Exchange) -> Response:
        body = await exchange.body(MyBody)
        model = await exchange.model(body.model)
        events = await exchange.generate(model, Request(body.prompt))
        return json_response({"text": (await whole(events)).text})
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from vkinfer.engine.events import Event, Reply, without_broken_calls
from vkinfer.engine.generation import Generation
from vkinfer.engine.request import Request
from vkinfer.server.bodies import B, parse
from vkinfer.server.catalog import Catalog
from vkinfer.server.errors import ApiError
from vkinfer.server.models import Models
from vkinfer.server.served import ServedModel

Json = dict[str, Any]
Events = AsyncIterator[list[Event]]
"""Each list has all that came since the last, so a loop that has fallen behind catches up with one write.

If the engine fails, the iteration raises `ApiError`. A stream has sent its status by then, and must say so itself.
"""

MOST_CHOICES = 128
_SMALL_BODY = 1 << 16  # bytes that take less time to parse than to hand over


class Exchange:
    """One HTTP request, from its body to the end of its reply. All that it has started ends with it."""

    def __init__(self, http: HttpRequest, catalog: Catalog, cleanup: AsyncExitStack) -> None:
        self.http, self.catalog, self._cleanup = http, catalog, cleanup
        self.ignored: list[str] = []
        """What the request has asked for in vain. It is logged and named in a header, and a dialect may add to it."""
        self.served: ServedModel | None = None
        self.generations: list[Generation] = []
        self.error: ApiError | None = None

    @property
    def models(self) -> Models:
        """Only for a route that `needs_models`."""
        assert isinstance(self.catalog, Models)
        return self.catalog

    async def body(self, kind: type[B]) -> B:
        data = await self.http.body()
        body, ignored = parse(kind, data) if len(data) < _SMALL_BODY else await asyncio.to_thread(parse, kind, data)
        self.ignored += ignored
        return body

    async def model(self, name: str) -> ServedModel:
        self.served = await self._cleanup.enter_async_context(self.models.use(name))
        return self.served

    async def generate(self, model: ServedModel, request: Request) -> Events:
        """A request that can't be honoured is refused here, before the first event."""
        batches = await self.generate_all(model, [request])
        return ([event for _, event in batch] async for batch in batches)

    async def generate_all(
        self, model: ServedModel, requests: Sequence[Request], copies: int = 1
    ) -> AsyncIterator[list[tuple[int, Event]]]:
        """Several replies to each request, all at once. An event comes with the index of its reply."""
        limit_choices(len(requests) * copies)
        salt = self.http.scope["cache_salt"]
        generations = [each for request in requests for each in await model.prepare(request, copies, salt)]
        self.generations += generations
        return self._noting(await self._cleanup.enter_async_context(aclosing(model.run(generations))))

    async def _noting(self, batches: AsyncIterator[list[tuple[int, Event]]]) -> AsyncIterator[list[tuple[int, Event]]]:
        try:
            async for batch in batches:
                yield batch
        except ApiError as error:
            self.error = error
            raise


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    """Without `/v1`, since every route answers both with and without it. `{name}` and `{name:path}` are parameters."""
    answer: Callable[[Exchange], Awaitable[Response]]
    header: str = ""
    """With this, it takes only the requests that have that header, so that two dialects can share a path."""
    listed: bool = True
    """Whether `GET /` names it. One that only refuses is left out."""
    shows_loaded: bool = False
    """Whether it tells which models are loaded."""

    @property
    def needs_models(self) -> bool:
        """With replicas, only one of those can answer it."""
        return self.method == "POST" or self.shows_loaded


@dataclass(frozen=True)
class Dialect:
    routes: Sequence[Route]
    error: Callable[[ApiError], Json]
    """The body of any refusal on these routes."""
    last_words: Callable[[ApiError, bytes, bytes], str] | None = None
    """What ends a stream whose replica has died, given the stream's first and latest chunks.

    Left out, it is the error as a server-sent event.
    """


async def gathered(events: Events) -> list[Event]:
    """For a reply that isn't streamed."""
    return without_broken_calls([event async for batch in events for event in batch])


async def whole(events: Events) -> Reply:
    return Reply.of(await gathered(events))


def limit_choices(count: int) -> None:
    if count > MOST_CHOICES:
        raise ApiError(400, f"One request may ask for {MOST_CHOICES} replies at most. Divide it.")


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, because a lone surrogate that a request or a model wrote has no UTF-8."""
    return Response(json.dumps(body), status, headers, "application/json")


def server_sent(data: Any, name: str = "") -> str:
    """One server-sent event."""
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


class Stream(StreamingResponse):
    """A reply that is written as it comes. The gate cancels it if the client leaves."""

    def __init__(self, chunks: AsyncGenerator[str], media_type: str = "text/event-stream") -> None:
        super().__init__(chunks, media_type=media_type, headers={"Cache-Control": "no-cache"})
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks):
            await self.stream_response(send)
