"""The routes of a server whose models are in replicas."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

from starlette.requests import Request as HttpRequest
from starlette.types import Message, Receive, Scope, Send

from vkinfer.server.errors import ApiError
from vkinfer.server.record import CLIENT_LEFT, Outcome, error_note
from vkinfer.server.replicas.affinity import Clues
from vkinfer.server.replicas.fleet import Fleet, ReplicaLost
from vkinfer.server.replicas.job import Job
from vkinfer.server.replicas.metrics import FleetMetrics
from vkinfer.server.routes import Router, last_words, needs_models, refusal, route_path

ATTEMPTS = 2  # no more, in case it is the request that kills them
_GET_SECONDS = 30  # the gate neither counts nor cancels a GET
_SMALL_BODY = 1 << 16  # bytes that take less time to parse than to hand over
_KEY_HEADERS = (b"authorization", b"x-api-key")


class Relay:
    """Sends a request to a replica if it needs a model, and answers any other itself."""

    def __init__(self, fleet: Fleet, metrics: FleetMetrics) -> None:
        self._fleet, self._metrics, self._router = fleet, metrics, Router(fleet)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not needs_models(scope):
            if route_path(scope) == "/metrics":
                await self._metrics.refresh()
            return await self._router(scope, receive, send)
        scope["outcome"], client = Outcome(CLIENT_LEFT), _Client(scope, send)
        body = await HttpRequest(scope, receive).body() if scope["method"] == "POST" else b""
        try:
            async with asyncio.timeout(None if scope["method"] == "POST" else _GET_SECONDS):
                await self._relay(scope, body, client)
        except TimeoutError:
            await client.fail(ApiError(503, "No replica is free. Try again soon."), receive)
        except ApiError as error:
            await client.fail(error, receive)

    async def _relay(self, scope: Scope, body: bytes, client: "_Client") -> None:
        clues = Clues.of(body) if len(body) < _SMALL_BODY else await asyncio.to_thread(Clues.of, body)
        store = self._router.responses[scope["cache_salt"]]
        job = Job(_plain(scope), body, store.excerpt(clues.previous, clues.references()))
        if previous := job.responses.get(clues.previous):
            conversation = previous.conversation
        else:
            conversation = clues.conversation(scope["cache_salt"], is_chat=route_path(scope) == "/api/generate")

        for attempt in range(1, ATTEMPTS + 1):
            try:
                async with aclosing(self._fleet.answer(job, conversation)) as parts:
                    async for part in parts:
                        for id, stored in part.responses.items():
                            store.add(id, replace(stored, conversation=conversation))
                        notes = f"replica={part.replica}", *part.outcome.notes
                        scope["outcome"] = replace(part.outcome, notes=notes)
                        for message in part.messages:
                            await client.send(message)
                return
            except ReplicaLost:
                if client.has_begun or attempt == ATTEMPTS:
                    raise


class _Client:
    """Passes a reply on, and remembers enough to end it with an error at any point."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._scope, self._send = scope, send
        self.has_begun = False
        self._first = self._latest = b""

    async def send(self, message: Message) -> None:
        self.has_begun, self._latest = True, message.get("body", b"")
        self._first = self._first or self._latest
        await self._send(message)

    async def fail(self, error: ApiError, receive: Receive) -> None:
        outcome = self._scope["outcome"]
        self._scope["outcome"] = replace(outcome, status=error.status, notes=(*outcome.notes, error_note(error)))
        if self.has_begun:
            words = last_words(self._scope, error, self._first, self._latest)
            await self._send({"type": "http.response.body", "body": words.encode()})
        else:
            await refusal(self._scope, error)(self._scope, receive, self._send)


def _plain(scope: Scope) -> Scope:
    headers = [(name, value) for name, value in scope["headers"] if name not in _KEY_HEADERS]
    return {key: scope[key] for key in ("type", "method", "path", "query_string", "cache_salt")} | {"headers": headers}
