"""The socket, and the server's life from its start to the end of its last reply."""

import asyncio
import ipaddress
import socket

import uvicorn
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from vkinfer.errors import VkinferError
from vkinfer.server.catalog import Catalog
from vkinfer.server.connections import Connection
from vkinfer.server.gate import Gate, HostCheck, Policy
from vkinfer.server.record import Recorder, Tally
from vkinfer.server.routes import IGNORED_HEADER

DRAIN_SECONDS = 120


def resolve(host: str) -> str:
    """The address that a name stands for. It is looked up once, so that the one that is judged is the one bound."""
    try:
        return host if ":" in host else socket.gethostbyname(host)
    except (OSError, TypeError, UnicodeError):
        raise VkinferError(
            f"Can't listen on {host}, which is no known name or address. Choose another --host."
        ) from None


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        raise VkinferError(
            f"{address} is not an address. Give --host without a port or brackets, and --port."
        ) from None


def bind(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).split(" (")[0]
        raise VkinferError(f"Can't listen on {host}, port {port}: {reason}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; a token must not wait
    return listener


class Server:
    """`routes` answers the requests that the policy lets through."""

    def __init__(self, models: Catalog, policy: Policy, routes: ASGIApp, metrics: Tally) -> None:
        self._models, self._policy = models, policy
        config = uvicorn.Config(
            Recorder(self._guarded(routes), metrics),
            interface="asgi3",
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        """Until `stop`, SIGTERM or Ctrl-C. Requests that were accepted by then are answered first."""
        with asyncio.Runner() as runner:
            try:
                runner.run(self._serve(listener))
            finally:
                runner.run(self._models.stop())  # in a task of its own, since Ctrl-C cancels the other
        if self._models.failure:
            raise self._models.failure

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    async def _serve(self, listener: socket.socket) -> None:
        await self._models.start(on_failure=self.stop)
        await self._uvicorn.serve([listener])

    def _guarded(self, routes: ASGIApp) -> ASGIApp:
        pictures = any(card.reads_pictures for card in self._models.cards())
        app: ASGIApp = Gate(routes, self._policy, pictures)
        if origins := self._policy.origins:
            app = _Cors(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=[IGNORED_HEADER])
        return app if self._policy.host is None else HostCheck(app, self._policy.host)


class _Cors(CORSMiddleware):
    """It leaves a page from another origin to the gate, whose refusal says how to allow it."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        allowed = self.is_allowed_origin(Headers(scope=scope).get("origin", ""))
        await (super().__call__ if allowed else self.app)(scope, receive, send)
