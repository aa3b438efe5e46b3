"""What is kept of each request: a line in the log, and its part in the metrics."""

import re
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Protocol

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vkinfer.engine.generation import Generation
from vkinfer.server.dialect import Exchange
from vkinfer.server.errors import ApiError
from vkinfer.server.log import escaped, log
from vkinfer.server.routes import route_path

CLIENT_LEFT = 499  # nginx's status for it

_TEMPLATE_WORDS = re.compile(r"(?<=chat template failed):.*", re.DOTALL)  # a template's complaint may quote a message


class Tally(Protocol):
    """What keeps the metrics."""

    def count(self, model: str, route: str, status: int, began: float, generations: Sequence[Generation]) -> None: ...

    def text(self) -> bytes: ...


@dataclass(frozen=True)
class Outcome:
    """What became of a request."""

    status: int
    model: str = ""
    notes: tuple[str, ...] = ()
    """The end of its line in the log."""


class Recorder:
    """The outermost layer, so that it sees every refusal. It logs no body, header or query, which may hold secrets.

    It leaves the `outcome` in the scope, unless a layer within has put one there.
    """

    def __init__(self, app: ASGIApp, metrics: Tally) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status, scope["metrics"] = time.perf_counter(), CLIENT_LEFT, self._metrics

        def watch(message: Message) -> Awaitable[None]:
            nonlocal status
            if "status" in message:
                status = message["status"]
            return send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            status = 500
            raise
        finally:
            self._record(scope, status, began)

    def _record(self, scope: Scope, status: int, began: float) -> None:
        outcome = scope["outcome"] = scope.get("outcome") or _outcome(scope, status, began)
        self._metrics.count(outcome.model, route_path(scope), outcome.status, began, _started(scope))

        client = scope["client"][0] if scope.get("client") else "-"
        words = [escaped(f"{client} {scope['method']} {scope['path']}", 200), f"{outcome.status}"]
        words += [f"{time.perf_counter() - began:.3f}s", *([f"model={escaped(outcome.model)}"] * bool(outcome.model))]
        log.info("%s", " ".join([*words, *outcome.notes]))


def model_of(scope: Scope) -> str:
    """The name of the model that a request has used so far, if any."""
    exchange: Exchange | None = scope.get("exchange")
    return exchange.served.name if exchange and exchange.served else ""


def error_note(error: ApiError) -> str:
    return f"error={_quoted(_TEMPLATE_WORDS.sub('.', str(error)))}"


def _outcome(scope: Scope, status: int, began: float) -> Outcome:
    exchange: Exchange | None = scope.get("exchange")
    notes = _figures(started, began) if (started := _started(scope)) else []
    if exchange and exchange.ignored:
        notes.append(f"ignored={_quoted(', '.join(dict.fromkeys(exchange.ignored[:100])))}")
    if error := scope.get("refusal") or (exchange and exchange.error):
        status = error.status  # a stream that fails has begun with 200
        notes.append(error_note(error))
    elif status == 200 and exchange and not all(generation.finish for generation in exchange.generations):
        status = CLIENT_LEFT
    return Outcome(status, model_of(scope), tuple(notes))


def _started(scope: Scope) -> list[Generation]:
    exchange: Exchange | None = scope.get("exchange")
    return [generation for generation in exchange.generations if generation.count] if exchange else []


def _figures(generations: Sequence[Generation], began: float) -> list[str]:
    return [
        f"prompt={sum(len(generation.prompt) for generation in generations)}",
        f"cached={sum(generation.reused for generation in generations)}",
        f"generated={sum(generation.count for generation in generations)}",
        f"first_token={min(generation.first_at for generation in generations) - began:.3f}s",
    ]


def _quoted(text: str) -> str:
    return '"' + escaped(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'
