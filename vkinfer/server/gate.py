"""What stands between the network and the routes: who may ask, how much, and how many at once."""

import asyncio
import ipaddress
import re
import secrets
import shlex
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vkinfer.server.errors import ApiError
from vkinfer.server.routes import refusal

MOST_BODY_BYTES = 8 << 20  # a million tokens of English, with room to spare
MOST_BODY_BYTES_WITH_PICTURES = 32 << 20  # a few photos, since a chat sends its earlier ones again
BODY_SECONDS = 30

# No public DNS server answers for these. The last two are how Docker's and Podman's containers reach their host.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


@dataclass(frozen=True)
class Policy:
    """Who may use the server, and how many at once."""

    most_requests: int
    """Those that run and those that wait, together."""
    api_keys: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    host: str | None = "localhost"
    """The name that a loopback server was started with. It is None beyond loopback, where any `Host` will do."""


class HostCheck:
    """Keeps out a web page whose own domain has been pointed at this machine (DNS rebinding).

    The browser takes the server for the page's own site, so only the `Host` header gives the page away.
    """

    def __init__(self, app: ASGIApp, host: str) -> None:
        self._app, self._names = app, {host.lower(), *_LOCAL_NAMES}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if all(map(self._is_local, Headers(scope=scope).getlist("host"))):
            return await self._app(scope, receive, send)
        message = "This server listens on loopback, so the 'Host' header must be localhost or a loopback address."
        await refusal(scope, ApiError(403, message))(scope, receive, send)

    def _is_local(self, header: str) -> bool:
        name = re.sub(r"\.?(:[0-9]*)?$", "", header.lower())
        try:
            return ipaddress.ip_address(name.removeprefix("[").removesuffix("]")).is_loopback
        except ValueError:
            return name in self._names or name.endswith(".localhost")


class Gate:
    """A POST reaches its route with the whole body read, and the route is cancelled if the client leaves.

    The scope's `cache_salt` tells the route whose key came with the request, without showing the key. Its
    `requests` counts those that have a place, whether they upload, wait, run or are being read.
    """

    def __init__(self, app: ASGIApp, policy: Policy, pictures: bool = False) -> None:
        self._app, self._policy, self._requests = app, policy, 0
        self._most_bytes = MOST_BODY_BYTES_WITH_PICTURES if pictures else MOST_BODY_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check_origin(Headers(scope=scope))
            scope["cache_salt"] = (
                "" if scope["path"] in ("/health", "/v1/health") else self._identify(Headers(scope=scope))
            )
            scope["requests"] = self._requests
            if scope["method"] != "POST":
                return await self._app(scope, receive, send)
            _check_size(int(Headers(scope=scope).get("content-length", 0)), self._most_bytes)
            if self._requests >= self._policy.most_requests:
                raise ApiError(429, f"The server has {self._requests} requests already. Try again soon.")
            self._requests += 1
            try:
                await self._serve(scope, receive, send)
            finally:
                self._requests -= 1
        except ApiError as error:
            await refusal(scope, error)(scope, receive, send)

    def _check_origin(self, headers: Headers) -> None:
        # Leaving out the CORS headers would hide the reply from a web page, but not stop it from using the GPU.
        if "origin" in headers and not {headers["origin"], "*"} & set(self._policy.origins):
            origin = headers["origin"][:200]
            flag = f"--allow-origin {shlex.quote(origin)}"
            raise ApiError(403, f"Web pages from {origin} may not use this server. To let them, start it with {flag}")

    def _identify(self, headers: Headers) -> str:
        if not self._policy.api_keys:
            return ""
        # Anthropic's SDK sends both headers if the environment has a value for each, and one may be another service's.
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for given in headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else "":
            matches = [secrets.compare_digest(given.encode("latin-1"), key.encode()) for key in self._policy.api_keys]
            if any(matches):
                return f"key {matches.index(True)}"
        raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (body := await _read_body(receive, self._most_bytes)) is None:
            return
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, messages.get, send))
        departure = asyncio.ensure_future(receive())  # after the body, the only message is that the client has gone
        try:
            await asyncio.wait([route, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            route.cancel()
        await asyncio.wait([route])
        if not route.cancelled():
            route.result()


async def _read_body(receive: Receive, most: int) -> bytes | None:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                _check_size(len(body), most)
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise ApiError(408, f"The request's body didn't arrive within {BODY_SECONDS} seconds.") from None
    return None


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise ApiError(413, f"The request is larger than the limit of {most >> 20} MiB.")
