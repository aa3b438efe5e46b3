"""The command line: a file for each command, which imports the engine only when it runs, so `--help` is instant."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from vkinfer.cli import bench, chat, check, convert, devices, info, models, perplexity, run, serve, tune
from vkinfer.cli.interrupts import interrupts_kept
from vkinfer.cli.progress import bars
from vkinfer.cli.terminal import complain, say, use_utf8, write
from vkinfer.errors import VkinferError, VkinferWarning

VERSION = "0.1.0"  # pyproject.toml reads it from here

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
    models.pull,
    bench.bench,
    perplexity.perplexity,
    convert.convert,
    info.info,
    devices.devices,
    check.check,
    tune.tune,
):
    app.command()(command)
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


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exits with 0, or 1 for an error that the user can mend, 2 for bad usage and 130 for Ctrl-C."""
    use_utf8()
    with warnings.catch_warnings(), interrupts_kept():
        warnings.simplefilter("default", VkinferWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
        try:
            sys.exit(app(arguments, prog_name="vkinfer", windows_expand_args=False))
        except (VkinferError, OSError) as error:
            complain(error)
        finally:
            bars.close()
    sys.exit(1)
