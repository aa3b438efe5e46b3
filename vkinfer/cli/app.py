"""The table of commands, and how their errors and warnings reach the user."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from vkinfer.cli import (
    VERSION,
    bench,
    chat,
    check,
    convert,
    devices,
    embed,
    info,
    kernels,
    models,
    perplexity,
    run,
    serve,
    show,
    tokenize,
    tune,
)
from vkinfer.cli.habits import ModelCommand
from vkinfer.cli.progress import bars
from vkinfer.cli.terminal import complain, say, use_utf8, write
from vkinfer.errors import VkinferError, VkinferWarning

# Without rich's markup, help and usage errors are plain text, whatever brackets an argument has.
app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run,
    chat.chat,
    serve.serve,
    embed.embed,
    models.pull,
    models.rm,
    show.show,
    tokenize.tokenize,
    bench.bench,
    perplexity.perplexity,
    convert.convert,
    info.info,
    devices.devices,
    check.check,
    tune.tune,
    kernels.kernels,
):
    app.command(cls=ModelCommand)(command)
app.command("list")(models.list_models)


def _show_version(wanted: bool) -> None:
    if wanted:
        write(f"vkinfer {VERSION}\n")
        raise typer.Exit


@app.callback()
def _vkinfer(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run GGUF language models on any Vulkan GPU."""


def run_command(arguments: Sequence[str] | None) -> NoReturn:
    """Run the command that the arguments name, and exit with its status."""
    use_utf8()
    with warnings.catch_warnings():
        warnings.simplefilter("default", VkinferWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
        try:
            sys.exit(app(arguments, prog_name="vkinfer", windows_expand_args=False))
        except (VkinferError, OSError) as error:
            complain(error)
        finally:
            bars.close()
    sys.exit(1)
