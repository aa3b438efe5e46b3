"""The replicas as an application of Ray Serve, which places them, routes to them, checks them and restarts them."""

import asyncio
import logging
import re
import time
import warnings
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException

from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.server.cards import Card
from vkinfer.server.errors import as_api_error
from vkinfer.server.log import escaped, log
from vkinfer.server.replicas.fleet import Fleet, ReplicaLost
from vkinfer.server.replicas.job import Job, Part
from vkinfer.server.replicas.placement import SHARING
from vkinfer.server.replicas.replica import Recipe, Replica, planned_parallel

# It hashes a conversation to a replica, and tries the next ones on its ring while that has `max_ongoing_requests`.
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_RETRY_SECONDS = 0.05  # at most, between the router's rounds when all are full; a free place stays empty meanwhile
_HEALTH_CHECK_SECONDS = 2
_STATUS_SECONDS = 1
_SILENCE_SECONDS = 10  # of the cluster's head, after which /health fails
_QUIET = {"log_level": "CRITICAL", "enable_access_log": False}  # its errors are tracebacks of what the log says anyway
# Serve's controller calls a deprecated function there.
_QUIET_CONTROLLER = {"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore:::ray.runtime_context"}}}
_USUAL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}  # at Ray's 15, the GPU would wait for any busy process
_OUR_ERROR = re.compile(r"^vkinfer\.[\w.]+: (.+)", re.MULTILINE)  # the last line of a traceback


class Deployment(Fleet):
    """Replicas that run under an application's name."""

    def __init__(self, name: str, handle: Any, count: int) -> None:
        self._name, self._handle, self._count, self.running = name, handle, count, count
        self._cards: list[Card] = handle.cards.remote().result()
        self._watching: asyncio.Task[None] | None = None

    def cards(self) -> list[Card]:
        return self._cards

    async def start(self, on_failure: Callable[[], None]) -> None:
        self._watching = asyncio.create_task(self._watch(on_failure))

    async def stop(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def answer(self, job: Job, conversation: str) -> AsyncGenerator[Part]:
        parts = self._handle.options(method_name="answer", stream=True, session_id=conversation).remote(job)
        try:
            while not (part := await anext(parts)).is_last:
                yield part
        except (asyncio.CancelledError, GeneratorExit):
            parts.cancel()
            raise
        except RayTaskError as error:
            log.exception("A request has met a bug.")
            raise as_api_error(error) from None
        except (RayError, RayServeException):
            raise ReplicaLost from None
        yield part

    async def metrics(self) -> dict[int, str]:
        try:
            pages = await self._handle.broadcast("metrics").results_async(return_exceptions=True)
        except (RayError, RayServeException):  # none runs
            return {}
        return dict(page for page in pages if isinstance(page, tuple))

    async def _watch(self, on_failure: Callable[[], None]) -> None:
        """Follows Serve's count of the replicas, for the log and `/health`."""
        told = ""
        while True:
            await asyncio.sleep(_STATUS_SECONDS)
            asking = asyncio.ensure_future(asyncio.to_thread(serve.status))
            if not (await asyncio.wait([asking], timeout=_SILENCE_SECONDS))[0]:
                self.running = 0
                log.warning("The head of the Ray cluster doesn't answer.")
            try:
                state = (await asking).applications[self._name].deployments["Replica"]
            except (KeyError, RayError, RayServeException):
                self.failure = VkinferError(f"Ray no longer runs the application {self._name}. Start the server again.")
                return on_failure()
            if (running := state.replica_states.get("RUNNING", 0)) != self.running:
                self.running = running
                log.warning("Replicas that run: %d of %d.", running, self._count)
            if _OUR_ERROR.search(state.message) and (cause := str(_explained(state.message))) != told:
                log.warning("%s", escaped(told := cause))


@contextmanager
def deployed(name: str, recipe: Recipe, count: int, is_shared: bool) -> Iterator[Deployment]:
    """It begins once all replicas have loaded their models. It replaces what a killed server left under that name.

    A cluster that `is_shared` outlives the server, so the replicas are removed from it at the end.
    """
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    resources = {"num_cpus": 0, "num_gpus": _gpus_each(recipe, count)}
    # Serve's own HTTP proxies would open a port on every node, and go round the keys.
    serve.start(proxy_location="Disabled", logging_config=_QUIET, controller_options=_QUIET_CONTROLLER)
    try:
        if name in serve.status().applications:
            serve.delete(name)
        if (free := ray.available_resources().get("GPU", 0)) < resources["num_gpus"] * count:
            warnings.warn(f"Waiting for {count} GPUs, since Ray has only {free:g} free.", VkinferWarning, stacklevel=1)
        application = serve.deployment(
            Replica,
            num_replicas=count,
            ray_actor_options={**resources, "runtime_env": _USUAL_PRIORITY},
            max_ongoing_requests=_parallel(recipe, resources),
            request_router_config=RequestRouterConfig(
                request_router_class=_ROUTER,
                request_router_kwargs={"num_fallback_replicas": count - 1},
                max_backoff_s=_RETRY_SECONDS,
            ),
            health_check_period_s=_HEALTH_CHECK_SECONDS,
            graceful_shutdown_wait_loop_s=0.1,  # the server has drained by then
            logging_config=_QUIET,
        ).bind(recipe)
        target = serve.RunTarget(application, name, route_prefix=None)
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        _await_start(name)
        yield Deployment(name, handle, count)
    finally:
        if is_shared:
            _remove(name)


def _gpus_each(recipe: Recipe, count: int) -> int:
    """None are reserved if Ray sees none, or if the user has chosen the device."""
    gpus = int(ray.cluster_resources().get("GPU", 0)) if recipe.device is None else 0
    if 0 < gpus < count:
        raise VkinferError(f"--replicas {count} needs as many GPUs, but Ray has {gpus}. {SHARING}")
    return min(gpus, 1)


def _parallel(recipe: Recipe, resources: dict[str, int]) -> int:
    """Planning also refuses a bad file or flag before any replica starts."""
    try:
        return int(ray.get(ray.remote(max_calls=1, **resources)(planned_parallel).remote(recipe)))
    except RayError as error:
        raise _explained(str(error)) from None


def _await_start(name: str) -> None:
    """Serve would try a replica again and again, which doesn't help with a bad file or flag."""
    while (application := serve.status().applications[name]).status != "RUNNING":
        message = "\n".join(each.message for each in application.deployments.values()) or application.message
        if application.status == "DEPLOY_FAILED" or _OUR_ERROR.search(message):
            raise _explained(message)
        time.sleep(_STATUS_SECONDS)


def _explained(message: str) -> VkinferError:
    causes = _OUR_ERROR.findall(message)
    return VkinferError(f"A replica can't start. {causes[-1] if causes else message}")


def _remove(name: str) -> None:
    """Serve itself ends too, unless it has something else to do."""
    if name in serve.status().applications:
        serve.delete(name)
    if not ((status := serve.status()).applications or status.proxies):
        serve.shutdown()
