"""`vkinfer serve`: a model behind OpenAI's HTTP API."""

import ipaddress
import signal
from pathlib import Path
from typing import Annotated

import typer

from vkinfer.cli.inputs import argument
from vkinfer.cli.loading import (
    CtxOption,
    DeviceOption,
    KvType,
    KvTypeOption,
    MaxMemoryOption,
    OptionalModel,
    SpeculateOption,
    TemplateOption,
    load_model,
)
from vkinfer.cli.terminal import say
from vkinfer.errors import VkinferError


def serve(
    model: OptionalModel = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="The port; 0 takes a free one.")] = 8080,
    parallel: Annotated[int, typer.Option(metavar="N", min=1, help="Requests that generate at once, up to 32.")] = 4,
    queue: Annotated[int, typer.Option(metavar="N", min=0, help="Requests that may wait beyond those.")] = 64,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="VKINFER_API_KEY", help="Require this bearer token.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Let web pages from here call it. May be repeated.")
    ] = None,
    speculate: SpeculateOption = False,
    chat_template: TemplateOption = None,
    ctx: CtxOption = None,
    kv_type: KvTypeOption = KvType.F16,
    device: DeviceOption = None,
    max_memory: MaxMemoryOption = None,
) -> None:
    """Serve a model through OpenAI's HTTP API."""
    try:
        from vkinfer.server.gate import Policy
        from vkinfer.server.listen import Server, bind
    except ModuleNotFoundError as error:
        raise VkinferError(f"The server needs {error.name}. Install it with: pip install 'vkinfer[serve]'") from None

    if api_key is not None and not (api_key := argument(api_key, "--api-key").strip()):
        raise VkinferError("--api-key is empty, which would guard nothing. Give a key, or leave the flag out.")
    origins = tuple(origin.rstrip("/").lower() for origin in allow_origin or [])  # as a browser sends them
    name = Path(model).name.removesuffix(".gguf") if model and Path(model).is_file() else model or "default"
    with (
        bind(host, port) as listener,  # first, so that a port in use doesn't cost a model's loading
        load_model(model, ctx, device, kv_type, max_memory, chat_template, parallel, speculate) as loaded,
    ):
        loaded.template  # noqa: B018 (a bad vocabulary is refused now, not at each request)
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            say("Warning: Anyone who can reach this machine can use the model. Set --api-key.")
        server = Server(loaded, name, Policy(parallel + queue, api_key, origins))
        signal.signal(signal.SIGTERM, lambda *_: server.stop())  # uvicorn passes it on after draining
        url = f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"
        say(f"Serving {name} at {url}, {parallel} at a time, with {loaded.ctx} tokens of context each.")
        server.run(listener)
