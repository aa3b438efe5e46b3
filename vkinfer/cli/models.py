"""`vkinfer pull`, `list` and `rm`: getting a model, seeing which are here, and deleting one."""

from typing import Annotated

import typer

from vkinfer.cli.loading import OptionalModel
from vkinfer.cli.progress import bars
from vkinfer.cli.tables import byte_size, plain_table
from vkinfer.cli.terminal import say, visible, write


def pull(model: OptionalModel = None) -> None:
    """Download a model, or its newer upload, and print its path."""
    from vkinfer.files.gguf import read_gguf, require_language_model
    from vkinfer.files.hub import resolve
    from vkinfer.files.projectors import download_projector

    file = read_gguf(resolve(model, bars, update=True))
    require_language_model(file)
    download_projector(file.path, file.metadata.string("general.architecture", ""), bars)
    write(f"{file.path}\n")


def rm(models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Names from `vkinfer list`.")]) -> None:
    """Delete models that were downloaded or converted."""
    from vkinfer.files.removal import plan_removal

    removals = {removal.name.lower(): removal for removal in map(plan_removal, models)}  # a bad name stops them all
    for removal in removals.values():
        say(f"Deleted {removal.name} ({byte_size(removal.execute())}). {removal.note}".rstrip())


def list_models(
    catalog: Annotated[bool, typer.Option("--catalog", help="Show the short names that can be pulled.")] = False,
    paths: Annotated[bool, typer.Option("--paths", help="Show each model's file too.")] = False,
) -> None:
    """Show the models that are on disk."""
    from vkinfer.files.catalog import catalog_entries

    entries = catalog_entries()
    if catalog:
        known = [
            (name, e.repository, f"{e.billions:g}B", f"~{e.size / (1 << 30):.1f} GiB") for name, e in entries.items()
        ]
        write(plain_table([("NAME", "REPOSITORY", "PARAMETERS", "AT 4 BITS"), *known], "<<>>"))
        return

    from vkinfer.files.stock import models_on_disk

    short_names = {entry.repository: name for name, entry in entries.items()}
    rows = [("MODEL", "SIZE", "SHORT NAME", "PATH" * paths)]
    for model in models_on_disk():
        repository, _, quantization = model.name.partition(":")
        short = f"{short_names[repository]}:{quantization}" if repository in short_names else ""
        rows.append(
            (model.name, byte_size(model.size), "(in Ollama)" if model.in_ollama else short, str(model.path) * paths)
        )
    if len(rows) == 1:
        say("There are no models on disk. `vkinfer pull NAME` gets one, and `vkinfer list --catalog` has names.")
    else:
        write(plain_table([[visible(cell).replace("\n", " ") for cell in row] for row in rows], "<><<"))
