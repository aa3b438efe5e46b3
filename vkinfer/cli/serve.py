"""`vkinfer serve`: models behind the HTTP APIs that clients know."""

import os
import signal
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from socket import gethostname, socket
from typing import TYPE_CHECKING, Annotated

import typer

from vkinfer.cli.flag_groups import with_flag_groups
from vkinfer.cli.inputs import argument
from vkinfer.cli.loading import LoadFlags, ModelArguments, open_file
from vkinfer.cli.progress import bars
from vkinfer.cli.reply_flags import SamplingFlags
from vkinfer.cli.terminal import say
from vkinfer.engine.settings import LoadSettings
from vkinfer.errors import VkinferError

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from vkinfer.server.cards import Defaults
    from vkinfer.server.catalog import Catalog
    from vkinfer.server.listen import Server
    from vkinfer.server.record import Tally

_STANDARD_ERROR = 2


@with_flag_groups
def serve(
    model: ModelArguments = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="The port; 0 takes a free one.")] = 8080,
    parallel: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Requests that generate at once, up to 256.  [default: by the device]"),
    ] = None,
    queue: Annotated[int, typer.Option(metavar="N", min=0, help="Requests that may wait beyond those.")] = 64,
    api_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Require this bearer token; also VKINFER_API_KEY. May be repeated."),
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Listen beyond loopback with no key, so that anyone may use it.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Let web pages from here call it. May be repeated.")
    ] = None,
    alias: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="What clients call the model. Repeat it for each model.")
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Run so many copies on Ray Serve, each on a GPU of its own.")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The Ray cluster for the replicas.  [default: a local Ray]")
    ] = None,
    *,
    sampling: SamplingFlags,
    loading: LoadFlags,
) -> None:
    """Serve models through the HTTP APIs of OpenAI, Anthropic, Ollama and llama.cpp."""
    from vkinfer.server.replicas.cluster import require_ray

    if replicas:
        require_ray()
    elif ray_address is not None:
        raise VkinferError("--ray-address is for a server with replicas. Add --replicas N.")
    try:
        from vkinfer.server.cards import Defaults, Task
        from vkinfer.server.gate import Policy
        from vkinfer.server.listen import Server, bind, is_loopback, resolve
    except ModuleNotFoundError as error:
        raise VkinferError(f"The server needs {error.name}. Install it with: pip install 'vkinfer[serve]'") from None

    keys, address = _keys(api_key, no_api_key), resolve(host)
    if not (keys or no_api_key or is_loopback(address)):
        raise VkinferError(
            f"On {address}, anyone who can reach this machine could use the model. "
            "Set --api-key, or allow that with --no-api-key."
        )
    origins = tuple(origin.rstrip("/").lower() for origin in allow_origin or [])  # as a browser sends them
    defaults = Defaults(sampling.options(), sampling.think, sampling.biases())
    named = _named(model if model else [None], alias or [])
    if loading.draft is not None and len(named) > 1:
        raise VkinferError("--draft is for a server with one model. With several, use --speculate.")
    if loading.lora and len(named) > 1:
        raise VkinferError("--lora is for a server with one model, the one that the adapter was trained on.")
    settings = loading.settings(parallel)
    with bind(address, port) as listener, ExitStack() as stack:  # first, so that a port in use costs no loading
        if replicas:
            name = f"vkinfer-{gethostname()}-{listener.getsockname()[1]}"
            backend = _on_ray(stack, name, replicas, ray_address, named, loading, settings, defaults)
        else:
            backend = _in_process(stack, named, loading, settings, defaults)
        models, routes, metrics = backend
        running = sum(parallel or card.parallel for card in models.cards()) * (replicas or 1)
        policy = Policy(running + queue, keys, origins, host if is_loopback(address) else None)
        server = Server(models, policy, routes, metrics)
        signal.signal(signal.SIGTERM, lambda *_: server.stop())  # uvicorn passes it on after draining
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"
        for card in models.cards():
            limits = f"{card.parallel * (replicas or 1)} at a time, with up to {card.ctx} tokens of context each"
            if card.task != Task.GENERATE:
                limits = f"{card.task}, for texts of up to {card.ctx} tokens"
            say(f"Serving {card.name} at {url}, {limits}.")
        _run(server, listener)


def _in_process(
    stack: ExitStack, named: dict[str, str | None], loading: LoadFlags, settings: LoadSettings, defaults: "Defaults"
) -> "tuple[Catalog, ASGIApp, Tally]":
    """The models, with their routes and metrics."""
    from vkinfer.server.metrics import Metrics
    from vkinfer.server.models import Models
    from vkinfer.server.routes import Router

    files = {name: open_file(given) for name, given in named.items()}
    models = stack.enter_context(Models(files, loading.with_draft(settings), loading.device, defaults, bars))
    return models, Router(models), Metrics(models)


def _on_ray(
    stack: ExitStack,
    name: str,
    replicas: int,
    address: str | None,
    named: dict[str, str | None],
    loading: LoadFlags,
    settings: LoadSettings,
    defaults: "Defaults",
) -> "tuple[Catalog, ASGIApp, Tally]":
    """The same, in replicas."""
    from vkinfer.server.replicas.cluster import connected

    if address is None:  # so that downloads show their progress, and a bad name doesn't cost Ray's start
        for given in [*named.values(), *([] if loading.draft is None else [loading.draft])]:
            open_file(given)
    stack.enter_context(connected(address))

    from vkinfer.server.replicas.deployment import deployed
    from vkinfer.server.replicas.metrics import FleetMetrics
    from vkinfer.server.replicas.relay import Relay
    from vkinfer.server.replicas.replica import Recipe

    say(f"Starting {replicas} {'replica' if replicas == 1 else 'replicas'} on Ray.")
    recipe = Recipe(named, loading.draft, settings, loading.device, defaults, str(Path.cwd()))
    fleet = stack.enter_context(deployed(name, recipe, replicas, is_shared=address is not None))
    metrics = FleetMetrics(fleet)
    return fleet, Relay(fleet, metrics), metrics


def _run(server: "Server", listener: socket) -> None:
    """From here on, all goes through the log, which doesn't wait for standard error to be read."""
    from vkinfer.server.log import escaped, log, logging_to

    with logging_to(_STANDARD_ERROR), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", escaped(str(message)))
        try:
            server.run(listener)
        except VkinferError as error:
            log.error("Error: %s", escaped(str(error)))
            raise typer.Exit(1) from None


def _named(models: Sequence[str | None], aliases: list[str]) -> dict[str, str | None]:
    """The models, by what clients call them."""
    from vkinfer.server.catalog import plain_name

    if aliases and len(aliases) != len(models):
        raise VkinferError(
            f"Give --alias once for each model, in their order: {len(models)} in all, not {len(aliases)}."
        )
    names = [argument(alias, "--alias").strip() for alias in aliases] or [
        Path(model).name.removesuffix(".gguf") if model and Path(model).is_file() else model or "default"
        for model in models
    ]
    if aliases and "" in names:
        raise VkinferError("--alias is empty. Give it a name, or remove it.")
    names = [name.encode(errors="replace").decode() for name in names]  # a file's name need not be UTF-8
    plain = [plain_name(name) for name in names]
    if twice := next((name for name in names if plain.count(plain_name(name)) > 1), None):
        raise VkinferError(f"Two models would be called {twice!r}. Give each a name of its own with --alias.")
    return dict(zip(names, models, strict=True))


def _keys(flags: list[str] | None, none_wanted: bool) -> tuple[str, ...]:
    """The variable is read here because the option's parser would take an empty one for an absent one."""
    origin = "--api-key" if flags else "VKINFER_API_KEY"
    given = flags or ([os.environ[origin]] if origin in os.environ else [])
    keys = tuple(argument(key, origin).strip() for key in given)
    if "" in keys:
        raise VkinferError(f"{origin} is empty, which would guard nothing. Give it a key, or remove it.")
    if keys and none_wanted:
        raise VkinferError(f"--no-api-key contradicts {origin}. Remove one.")
    return keys
