"""Hands each request to the dialect that has its route."""

from collections import defaultdict
from contextlib import AsyncExitStack
from functools import cache
from re import Pattern
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from vkinfer.server.catalog import Catalog
from vkinfer.server.dialect import Dialect, Exchange, Route, json_response, server_sent
from vkinfer.server.dialects import anthropic, embeddings, llama_cpp, ollama, openai, responses
from vkinfer.server.errors import ApiError, as_api_error
from vkinfer.server.log import log
from vkinfer.server.response_store import ResponseStore

IGNORED_HEADER = "X-Ignored-Parameters"


async def _health(exchange: Exchange) -> Response:
    status = exchange.catalog.status
    body = {"status": status, "requests": exchange.http.scope["requests"]}
    return json_response(body, 200 if status == "ok" else 503)


async def _metrics(exchange: Exchange) -> Response:
    return Response(exchange.http.scope["metrics"].text(), media_type="text/plain; version=0.0.4")


async def _index(exchange: Exchange) -> Response:
    models = [f"  {card.name}" for card in exchange.catalog.cards()]
    routes = {f"  {route.method:4} {route.path}": 0 for each in DIALECTS for route in each.routes if route.listed}
    lines = ["vkinfer is running.", "", "Models:", *models, "", "Routes, with or without /v1:", *routes, ""]
    return Response("\n".join(lines).replace(":path}", "}").encode(errors="replace"), media_type="text/plain")


_OWN = [Route("GET", "/", _index), Route("GET", "/health", _health), Route("GET", "/metrics", _metrics)]

DIALECTS = [
    Dialect(_OWN, openai.error),
    *embeddings.DIALECTS,
    openai.DIALECT,
    ollama.DIALECT,
    llama_cpp.DIALECT,
    responses.DIALECT,
    anthropic.DIALECT,
]


class Router:
    """The scope's `exchange` tells the layers round this one what became of the request.

    Its `responses` are the stored ones that the request can reach. They are those of its key, unless it brings its own.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.responses: defaultdict[str, ResponseStore] = defaultdict(ResponseStore)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("responses", self.responses[scope["cache_salt"]])
        async with AsyncExitStack() as cleanup:
            exchange = scope["exchange"] = Exchange(HttpRequest(scope, receive), self._catalog, cleanup)
            try:
                response = await _choose(scope).answer(exchange)
            except Exception as error:
                exchange.error = as_api_error(error)
                if exchange.error is not error and exchange.error.status == 500:
                    log.exception("A request has met a bug.")
                response = refusal(scope, exchange.error)
            if exchange.ignored:
                names = ", ".join(
                    quote(name[:60], errors="replace") for name in [*dict.fromkeys(exchange.ignored)][:30]
                )
                response.headers[IGNORED_HEADER] = names
            await response(scope, receive, send)


def refusal(scope: Scope, error: ApiError) -> Response:
    """In the shape of the dialect that the request was meant for."""
    scope["refusal"] = error
    shape = next((dialect.error for dialect, _, _ in _matches(scope)), openai.error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return json_response(shape(error), error.status, headers)


def last_words(scope: Scope, error: ApiError, first: bytes, latest: bytes) -> str:
    """What ends a stream that has broken off after those chunks, in the request's dialect."""
    dialect, _, _ = _matches(scope)[0]
    return dialect.last_words(error, first, latest) if dialect.last_words else server_sent(dialect.error(error))


def needs_models(scope: Scope) -> bool:
    try:
        return _choose(scope).needs_models
    except ApiError:
        return False


def route_path(scope: Scope) -> str:
    """The request's path as its route spells it, which is empty if it has none."""
    return next((route.path for _, route, _ in _matches(scope)), "")


def _choose(scope: Scope) -> Route:
    for _, route, parameters in (matches := _matches(scope)):
        if route.method == scope["method"] or (route.method, scope["method"]) == ("GET", "HEAD"):
            scope["path_params"] = parameters
            return route
    status, reason = (405, "Method Not Allowed") if matches else (404, "Not Found")
    raise ApiError(status, f"{reason}: {scope['method']} {scope['path'][:200]}")


def _matches(scope: Scope) -> list[tuple[Dialect, Route, dict[str, str]]]:
    """The routes with the request's path, with their parameters. Those that ask for a header come first."""
    path = f"{scope['path'].rstrip('/')}/".removeprefix("/v1/").strip("/")
    matches = [
        (dialect, route, found.groupdict())
        for dialect in DIALECTS
        for route in dialect.routes
        if (found := _pattern(route.path).match(f"/{path}"))
        and (not route.header or route.header in Headers(scope=scope))
    ]
    return sorted(matches, key=lambda match: not match[1].header)


@cache
def _pattern(path: str) -> Pattern[str]:
    return compile_path(path)[0]
