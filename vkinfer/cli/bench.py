"""`vkinfer bench`: llama-bench's tests, with its flags."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from vkinfer.cli.bench_report import Output, Result, label, report
from vkinfer.cli.loading import (
    CtxOption,
    DevicesOption,
    DraftOption,
    KvType,
    KvTypeOption,
    LoadFlags,
    LoraOption,
    MaxMemoryOption,
    OptionalModel,
    SpeculateOption,
    TensorSplitOption,
)
from vkinfer.cli.progress import bars
from vkinfer.cli.terminal import write
from vkinfer.errors import VkinferError

if TYPE_CHECKING:
    from vkinfer.engine.model import Model
    from vkinfer.measure.bench import Test


def bench(
    model: OptionalModel = None,
    n_prompt: Annotated[str, typer.Option("--n-prompt", "-p", metavar="N,...", help="Prompt tokens; 0 skips.")] = "512",
    n_gen: Annotated[str, typer.Option("--n-gen", "-n", metavar="N,...", help="Generated tokens; 0 skips.")] = "128",
    n_depth: Annotated[
        str, typer.Option("--n-depth", "-d", metavar="N,...", help="Tokens already in the context.")
    ] = "0",
    parallel: Annotated[str, typer.Option(metavar="N,...", help="Sequences that generate at once.")] = "1",
    repetitions: Annotated[int, typer.Option("--repetitions", "-r", metavar="N", min=1, help="Timed runs a test.")] = 5,
    output: Annotated[Output, typer.Option("--output", "-o", help="How to print the results.")] = Output.TABLE,
    profile: Annotated[bool, typer.Option("--profile", help="Also show where a step's time goes.")] = False,
    speculate: SpeculateOption = False,
    draft: DraftOption = None,
    lora: LoraOption = None,
    ctx: CtxOption = None,
    kv_type: KvTypeOption = KvType.F16,
    device: DevicesOption = None,
    max_memory: MaxMemoryOption = None,
    tensor_split: TensorSplitOption = None,
) -> None:
    """Measure how fast a model reads a prompt and generates."""
    from vkinfer.measure.bench import Test

    sizes = [(n, 0) for n in counts_of(n_prompt, "-p") if n] + [(0, n) for n in counts_of(n_gen, "-n") if n]
    tests = [Test(prompt, generated, depth) for depth in counts_of(n_depth, "-d") for prompt, generated in sizes]
    counts = counts_of(parallel, "--parallel")
    if min(counts) < 1:
        raise VkinferError("--parallel takes numbers of sequences from 1.")
    tests = [replace(test, parallel=count) for test in tests for count in (counts if test.generated else [1])]
    if not tests:
        raise VkinferError("There is nothing to measure. Give -p or -n a number above 0.")
    needed = max(test.context for test in tests)
    if ctx and ctx < needed:
        raise VkinferError(f"These tests need a context of {needed} tokens, not {ctx}. Raise --ctx, or leave it out.")

    loading = LoadFlags(ctx or needed, kv_type, device, max_memory, tensor_split)
    loading = replace(loading, speculate=speculate, draft=draft, lora=lora)
    with loading.load(model, max(counts)) as loaded:
        results = [_measure(loaded, test, repetitions, profile) for test in tests]
        setting = {
            "model": model or "default",
            "device": loaded.device_name,
            "kv_type": kv_type.value,
        }
    write(report(results, setting, output))


def counts_of(text: str, flag: str) -> list[int]:
    if not re.fullmatch(r" *\d{1,9} *(, *\d{1,9} *)*", text):
        raise VkinferError(f"{flag} takes numbers with commas between them, such as 0,512, not {text!r}.")
    return [int(count) for count in text.split(",")]


def _measure(model: "Model", test: "Test", repetitions: int, profiled: bool) -> Result:
    from vkinfer.measure.bench import tokens_per_second, warm_up
    from vkinfer.measure.trial import Trial, profile
    from vkinfer.ops.expert_cache import Traffic

    task, runs, speeds = f"Timing {label(test)}", 1 + repetitions, []
    bars(task, 0, runs)
    warm_up(model, test)
    before = Traffic.of(caches := model.engine.runner.expert_caches)
    for run in range(1, runs):
        bars(task, run, runs)
        speeds.append(tokens_per_second(model, test))
    bars(task, runs, runs)
    traffic = Traffic.of(caches).since(before) if caches else None
    if not profiled:
        return Result(test, speeds, [], traffic)
    depth = test.depth + test.generated // 2
    trial = Trial(model, test.prompt or test.parallel, depth, decodes=not test.prompt)
    return Result(test, speeds, profile(trial), traffic)
