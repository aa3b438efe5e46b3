"""`vkinfer perplexity`: how well a model predicts a text, and how far it strays from another quantization."""

import json
import math
from contextlib import ExitStack
from dataclasses import asdict
from enum import StrEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vkinfer.cli.completion import model_names
from vkinfer.cli.inputs import read_text
from vkinfer.cli.loading import (
    DevicesOption,
    KvType,
    KvTypeOption,
    MaxMemoryOption,
    ModelArgument,
    TensorSplitOption,
    open_file,
    shares_of,
)
from vkinfer.cli.progress import bars
from vkinfer.cli.terminal import write
from vkinfer.engine.settings import LoadSettings
from vkinfer.errors import VkinferError

if TYPE_CHECKING:
    from vkinfer.measure.perplexity import Perplexity


class Output(StrEnum):
    TEXT = auto()
    JSON = auto()


def perplexity(
    model: ModelArgument,
    file: Annotated[Path, typer.Option("--file", "-f", metavar="PATH", help="The text to score.")],
    against: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="A more exact file of the model, to compare with.", autocompletion=model_names
        ),
    ] = None,
    ctx: Annotated[int, typer.Option("--ctx", "-c", metavar="N", help="Tokens in a chunk, and in the context.")] = 512,
    chunks: Annotated[int | None, typer.Option(metavar="N", min=1, help="Score only the first N chunks.")] = None,
    output: Annotated[Output, typer.Option("--output", "-o", help="How to print the results.")] = Output.TEXT,
    kv_type: KvTypeOption = KvType.F16,
    device: DevicesOption = None,
    max_memory: MaxMemoryOption = None,
    tensor_split: TensorSplitOption = None,
) -> None:
    """Measure how well a model predicts a text."""
    from vkinfer.loading import load_model
    from vkinfer.measure.perplexity import LEAST_CONTEXT, measure_perplexity, require_comparable

    if ctx < LEAST_CONTEXT:
        raise VkinferError(f"A chunk needs at least {LEAST_CONTEXT} tokens, not {ctx}. Raise -c.")
    shares, text = shares_of(tensor_split), read_text(file)
    files = [open_file(name) for name in (model, against) if name is not None]
    if against is not None:
        require_comparable(*files)
    with ExitStack() as stack:
        loaded = []
        for each in files:
            share = max_memory and max_memory * each.size // sum(other.size for other in files)
            settings = LoadSettings(ctx, kv_type.value, share, tensor_split=shares)
            loaded.append(stack.enter_context(load_model(each, settings, device, bars)))
        result = measure_perplexity(loaded[0], text, chunks, bars, *loaded[1:])
    write(_as_json(result) if output == Output.JSON else _as_text(result))


def _as_text(result: "Perplexity") -> str:
    lines = [f"chunks: {result.chunks}", f"scored tokens: {result.scored_tokens}"]
    if compared := result.comparison:
        lines += [
            f"KL divergence: {compared.kl_divergence:.6f}",
            f"KL divergence, standard error: {compared.kl_divergence_standard_error:.6f}",
            f"KL divergence, 99th percentile: {compared.kl_divergence_p99:.6f}",
            f"same top token: {compared.same_top_token:.2%}",
            f"reference perplexity: {compared.reference_perplexity:.4f}",
        ]
    lines += [f"standard error: {result.standard_error:.4f}", f"perplexity: {result.value:.4f}"]
    return "".join(f"{line}\n" for line in lines)


def _as_json(result: "Perplexity") -> str:
    """JSON has no infinity, so a figure that overflowed is null."""
    figures = asdict(result)
    figures = {"perplexity": figures.pop("value"), **figures, **(figures["comparison"] or {})}
    del figures["comparison"]
    return (
        json.dumps({name: value if math.isfinite(value) else None for name, value in figures.items()}, indent=2) + "\n"
    )
