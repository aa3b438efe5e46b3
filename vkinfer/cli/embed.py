"""`vkinfer embed`: a vector for each of many texts."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vkinfer.atomic import atomic_write
from vkinfer.cli.inputs import argument, separate_lines
from vkinfer.cli.loading import CtxOption, DeviceOption, MaxMemoryOption, ModelArgument, open_file
from vkinfer.cli.progress import bars
from vkinfer.cli.terminal import write
from vkinfer.engine.settings import LoadSettings
from vkinfer.errors import PromptTooLong, VkinferError

if TYPE_CHECKING:
    from vkinfer.engine.embedder import Floats


def embed(
    model: ModelArgument,
    texts: Annotated[
        list[str] | None, typer.Argument(metavar="[TEXT]...", help="Left out, they are the lines of standard input.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", metavar="PATH", help="A file with a text on each line.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PATH", help="A .npy or .json file to write.  [default: print JSON]"),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")] = False,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut a text that is too long.")] = False,
    dimensions: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep only the first N dimensions.")
    ] = None,
    normalize: Annotated[bool, typer.Option(help="Scale each vector to a length of 1.")] = True,
    ctx: CtxOption = None,
    device: DeviceOption = None,
    max_memory: MaxMemoryOption = None,
) -> None:
    """Turn texts into vectors with an embedding model."""
    from vkinfer.loading import load_embedder

    if (texts and file) or not (texts or file or not sys.stdin.isatty()):
        raise VkinferError("Give the texts in one way: after the model, in a file with -f, or on standard input.")
    if output:
        _check_output(output, file, force)
    with ExitStack() as stack:
        if texts:
            source: Iterable[str] = [argument(text, "TEXT") for text in texts]
            total: int | None = len(texts)
        else:
            stream = sys.stdin.buffer if file in (None, Path("-")) else stack.enter_context(Path(file or "").open("rb"))
            assert isinstance(stream, io.BufferedIOBase)
            total, source = _count_lines(stream), _lines(stream)
        partial = stack.enter_context(atomic_write(output)) if output else None
        loaded = load_embedder(open_file(model), LoadSettings(ctx, max_memory=max_memory), device, bars)
        blocks = _counted(stack.enter_context(loaded).embeddings(source, truncate, dimensions, normalize), total)
        if partial is None:
            _write_json(blocks, write)
        elif output and output.suffix.lower() == ".npy":
            _write_npy(blocks, dimensions or loaded.dimensions, partial)
        else:
            with partial.open("w") as written:
                _write_json(blocks, written.write)


def _check_output(output: Path, input: Path | None, force: bool) -> None:
    if output.suffix.lower() not in (".npy", ".json"):
        raise VkinferError(f"{output} must end in .npy or .json, which says what to write.")
    if not output.parent.is_dir():
        raise VkinferError(f"{output.parent}: no such folder. Make it, or write the file elsewhere.")
    if output.exists() and (not output.is_file() or (input and input.exists() and output.samefile(input))):
        raise VkinferError(f"{output} is the input, or no regular file. Give the name of a new file.")
    if output.exists() and not force:
        raise VkinferError(f"{output} exists. Choose another name, or add --force to replace it.")


def _lines(stream: io.BufferedIOBase) -> Iterator[str]:
    """Each line, even an empty one, so that row n belongs to line n."""
    for number, line in enumerate(separate_lines(stream), 1):
        if isinstance(line, VkinferError):
            raise VkinferError(f"Line {number}: {line}")
        yield line


def _count_lines(stream: io.BufferedIOBase) -> int | None:
    """How many lines a file has. It is read twice, so that a bad line is refused before any work. A pipe can't be."""
    if not stream.seekable():
        return None
    start, count = stream.tell(), sum(1 for _ in _lines(stream))
    stream.seek(start)
    return count


def _counted(blocks: Iterable["Floats"], total: int | None) -> Iterator["Floats"]:
    bars("Embedding", done := 0, total)
    try:
        for block in blocks:
            bars("Embedding", done := done + len(block), total)
            yield block
    except PromptTooLong as error:
        raise PromptTooLong(f"{str(error).removesuffix('.')} with --truncate.") from None


def _write_json(blocks: Iterable["Floats"], put: Callable[[str], object]) -> None:
    """One list, with a line for each vector."""
    from vkinfer.engine.embedder import json_rows

    before = "[\n"
    for block in blocks:
        put(before + ",\n".join(json_rows(block)))
        before = ",\n"
    put("\n]\n" if before == ",\n" else "[]\n")


def _write_npy(blocks: Iterable["Floats"], width: int, path: Path) -> None:
    """The header is written again at the end. NumPy pads it, so that the number of rows can grow in place."""
    from numpy.lib.format import write_array_header_1_0

    with path.open("wb") as file:
        header, count = {"descr": "<f4", "fortran_order": False}, 0
        write_array_header_1_0(file, header | {"shape": (count, width)})
        for block in blocks:
            file.write(block.astype("<f4").tobytes())
            count += len(block)
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (count, width)})
