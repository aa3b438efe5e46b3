"""Running one step of a model again and again, to profile it or to compare tiles."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from vkinfer.engine.model import Model
from vkinfer.engine.runner import Recorded, Wish
from vkinfer.engine.scheduler import Batch
from vkinfer.engine.sequence import Sequence
from vkinfer.engine.steps import shape_of
from vkinfer.errors import VkinferError
from vkinfer.gpu.commands import Clear, Copy, Stage
from vkinfer.gpu.memory import Arena
from vkinfer.gpu.program import Program, run_once
from vkinfer.gpu.transfer import download
from vkinfer.measure.bench import random_tokens, warm_up_seconds
from vkinfer.ops.sample import Sampling
from vkinfer.ops.step import Step


@dataclass(frozen=True)
class KernelTime:
    """All the calls of one kind of stage in a step. The time includes the barrier before each."""

    name: str
    calls: int
    seconds: float
    bytes: int
    flops: int


class Trial:
    """A step over `rows` random tokens, after `depth` that are really in the cache.

    The rows are a chunk of a prompt, or with `decodes` each the next token of a sequence.
    """

    def __init__(self, model: Model, rows: int, depth: int, decodes: bool) -> None:
        if len(model.devices) > 1:
            raise VkinferError("A model that is split over several devices can't be profiled. Name one with --device.")
        self._runner, self._warm_up = model.engine.runner, warm_up_seconds(model)
        self._scheduler, self._depth = model.engine.scheduler, depth
        self._settings = Sampling(seed=0).pack(model.vocabulary)
        most = self._scheduler.limits.rows
        count, each = (rows, 1) if decodes else (1, min(rows, most))
        sequences = model.engine.take_over(
            np.reshape(random_tokens(model, count * (depth + each)), (count, -1)).tolist()
        )
        for sequence in sequences:
            for start in range(0, depth, most):
                batch = self._advance({sequence: min(most, depth - start)})
                self._submit(batch, self._runner.recorded(shape_of(batch, self._scheduler.limits)))
            sequence.prefill_end = depth if decodes else depth + each
        self._batch = replace(self._advance(dict.fromkeys(sequences, each)), copies=[])
        self._shape = shape_of(self._batch, self._scheduler.limits)
        self._states = [sequence.state.memory[0] for sequence in sequences if sequence.state]
        self._saved = [download(self._runner.device, state) for state in self._states]

    def build(self) -> Step:
        step, self._logits = self._runner.build(self._shape, self._depth)
        return step

    @contextmanager
    def recorded(self, timed: bool = True) -> Iterator[Program]:
        """With the workspace's present tiles."""
        device, step = self._runner.device, self.build()
        program, host = Program(device, step.stages, self._runner.progress, timed), Arena(device, host=True)
        try:
            self._recorded = Recorded(program, step.layout, self._logits)
            # A run changes recurrent states for good. And a kernel that writes nothing must not pass on old logits.
            self._rewind: list[Copy | Clear] = [Clear(self._logits.buffer)]
            for state, saved in zip(self._states, self._saved, strict=True):
                (copy := host.allocate(saved.size)).view()[:] = saved
                self._rewind.append(Copy(copy, state))
            yield program
        finally:
            self._runner.abandon()
            program.close()
            host.close()

    def run(self, at_least: float = 0) -> float:
        """Run what is recorded for that many seconds, and once in any case. Returns the median time of a run."""
        times: list[float] = []
        end = time.perf_counter() + at_least
        while not times or time.perf_counter() < end:
            run_once(self._runner.device, [Stage("rewind", self._rewind)])
            start = time.perf_counter()
            self._submit(self._batch, self._recorded)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def warm_up(self) -> None:
        self.run(self._warm_up)

    def logits(self) -> NDArray[np.float32]:
        """Of the last run."""
        rows = download(self._runner.device, self._logits.buffer).view(np.float32).reshape(self._logits.count, -1)
        return rows[: len(self._batch.decodes) or 1, : self._logits.columns]

    def _advance(self, rows: dict[Sequence, int]) -> Batch:
        batch = self._scheduler.advance(rows)
        if batch is None or self._scheduler.waiting:
            raise VkinferError(f"The GPU's memory doesn't hold {len(rows)} such sequences at once.")
        return batch

    def _submit(self, batch: Batch, recorded: Recorded) -> None:
        works = enumerate((*batch.decodes, *batch.prompts))
        wishes = [Wish(index, len(work.tokens) - 1, self._settings) for index, work in works]
        self._runner.wait(self._runner.queue(batch, recorded, wishes))


def profile(trial: Trial, repeats: int = 5) -> list[KernelTime]:
    """Where a step's time goes, by GPU timestamps, slowest first."""
    with trial.recorded() as program:
        trial.warm_up()
        runs = []
        for _ in range(repeats):
            trial.run()
            runs.append(program.seconds())
    by_name = defaultdict(list)
    for stage, seconds in zip(program.stages, np.median(runs, axis=0).tolist(), strict=True):
        by_name[stage.name].append((1, seconds, stage.bytes, stage.flops))
    times = [KernelTime(name, *map(sum, zip(*calls, strict=True))) for name, calls in by_name.items()]
    return sorted(times, key=lambda kernel: -kernel.seconds)
