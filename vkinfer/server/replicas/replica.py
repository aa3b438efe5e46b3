"""The process that Ray Serve starts for each replica."""

import asyncio
import os
import warnings
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import serve
from ray.serve._private import replica as ray_replica

from vkinfer.engine.settings import LoadSettings
from vkinfer.files.gguf import GgufFile, read_gguf
from vkinfer.files.hub import resolve
from vkinfer.gpu.description import Kind
from vkinfer.gpu.physical import physical_devices
from vkinfer.loading import plan_for
from vkinfer.progress import silent
from vkinfer.server.cards import Card, Defaults
from vkinfer.server.log import escaped, log
from vkinfer.server.models import Models
from vkinfer.server.replicas.job import Answerer, Job, Part
from vkinfer.server.replicas.placement import place


@dataclass(frozen=True)
class Recipe:
    """What a replica loads. Models go by the names that the user gave, since each machine needs its own copy."""

    models: Mapping[str, str | None]
    draft: str | None
    settings: LoadSettings
    device: str | None
    defaults: Defaults
    folder: str
    """Where relative paths start, on the machines that have it."""

    def open(self, neighbours: int) -> tuple[dict[str, GgufFile], LoadSettings, int | str | None]:
        """The files, the settings and the device for a process of Ray's, with so many before it on its machine."""
        with suppress(OSError):
            os.chdir(self.folder)
        files = {name: read_gguf(resolve(given, silent)) for name, given in self.models.items()}
        settings = replace(self.settings, draft=None if self.draft is None else read_gguf(resolve(self.draft, silent)))
        if self.device is not None:
            return files, settings, self.device
        assigned = next(map(str, ray.get_gpu_ids()), None)
        device = place([each.description for each in physical_devices()], assigned, neighbours)
        return files, settings, None if device.kind == Kind.CPU else device.index  # unless chosen, a CPU gets a warning


def planned_parallel(recipe: Recipe) -> int:
    """How many requests a replica would run at once. Serve has to be told that before it starts any."""
    files, settings, device = recipe.open(0)
    with warnings.catch_warnings(action="ignore"):  # the replicas give the same ones
        return sum(plan_for(file, settings, device)[2].limits.parallel for file in files.values())


class Replica:
    async def __init__(self, recipe: Recipe) -> None:  # type: ignore[misc]  # Serve awaits it
        _bind_only_own_address()
        warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", escaped(str(message)))
        context = serve.get_replica_context()
        files, settings, device = await asyncio.to_thread(recipe.open, context.rank.local_rank)
        self._models = await asyncio.to_thread(Models, files, settings, device, recipe.defaults)
        await self._models.start(on_failure=self._exit)
        self._answerer = Answerer(self._models, context.rank.rank, context.world_size)

    async def cards(self) -> list[Card]:
        return self._models.cards()

    async def metrics(self) -> tuple[int, str]:
        return self._answerer.metrics()

    async def answer(self, job: Job) -> AsyncGenerator[Part]:
        async with aclosing(self._answerer.answer(job)) as parts:
            async for part in parts:
                yield part

    async def check_health(self) -> None:
        """Serve calls it on the routes' event loop, and replaces a replica where that is stuck."""

    def _exit(self) -> None:
        """Ray sees this at once, and sends requests elsewhere. Health checks would take three rounds."""
        log.error("Error: %s", escaped(str(self._models.failure)))
        os._exit(1)


def _bind_only_own_address() -> None:
    """Once a replica has started, Serve opens a gRPC port for it on every interface, even in a Ray on loopback."""
    add_port = ray_replica.add_port_to_grpc_server
    host = ray.util.get_node_ip_address()

    def add_own_port(server: Any, _: str) -> Any:
        return add_port(server, f"[{host}]:0" if ":" in host else f"{host}:0")

    ray_replica.add_port_to_grpc_server = add_own_port
