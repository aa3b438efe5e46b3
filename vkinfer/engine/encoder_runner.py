"""An encoder's memory on a device, and the steps that take a stream of texts through it."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkinfer.engine.encoder_plan import EncoderSurvey, texts_in
from vkinfer.engine.plan import Plan
from vkinfer.gpu.commands import Copy, Stage
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Arena, Buffer
from vkinfer.gpu.program import Program
from vkinfer.ops.arithmetic import round_up
from vkinfer.ops.formats import GROUP
from vkinfer.ops.step import Rows, Step, kernels_by_problem
from vkinfer.ops.weights import WeightLoader
from vkinfer.ops.whole_batch import WholeBatchLayout
from vkinfer.ops.workspace import Workspace
from vkinfer.progress import Progress, silent
from vkinfer.text.framing import Framed

MOST_QUEUED = 3
"""How many steps may be on their way. The GPU runs them while the host tokenizes the texts of the next."""
_MOST_SUBMITTED = 12  # command buffers, so that Ctrl-C leaves little to wait for
_STEP_ROWS = (32, 128, 512, 2048, 8192)


@dataclass(frozen=True)
class _Staging:
    """The host memory of one queued step."""

    description: Buffer
    results: Buffer


class _Recorded(NamedTuple):
    layout: WholeBatchLayout
    program: Program
    copies: dict[_Staging, tuple[Program, Program]]
    """What brings a staging's description to the device, and its results back."""


@dataclass(eq=False)
class Queued:
    """A step on its way."""

    texts: int
    staging: _Staging
    submission: int = 0
    results: NDArray[np.float32] | None = None


class EncoderRunner:
    """Holds an encoder's memory on a device, and runs its steps."""

    def __init__(self, survey: EncoderSurvey, plan: Plan, device: Device, progress: Progress = silent) -> None:
        self.device, self.plan, self.progress = device, plan, progress
        self.sizes = [*(rows for rows in _STEP_ROWS if rows < plan.limits.rows), plan.limits.rows]
        """The numbers of rows that steps are recorded for."""
        self._recorded: dict[int, _Recorded] = {}
        self._queued: deque[Queued] = deque()
        self._submitted: deque[int] = deque(maxlen=_MOST_SUBMITTED)
        with ExitStack() as resources:

            def arena(expected: int = 0, host: bool = False) -> Arena:
                return resources.enter_context(closing(Arena(device, host, expected)))

            lasting, host = arena(plan.weights + plan.context), arena(host=True)
            loader = WeightLoader(lambda size, _: lasting.allocate(size), survey.part_bytes)
            survey.file.require_unchanged()
            self.network = survey.build(loader)
            self.workspace = Workspace(device, lasting, arena(plan.scratch))
            pages = [lasting.allocate(self.network.page).address for _ in range(plan.pools.pages)]
            self._pages = np.array(pages, np.uint64)
            size, self._stride = self._layout(plan.limits.rows).size, round_up(self.network.width, GROUP)
            self._description, results = lasting.allocate(size), 4 * self._stride * plan.limits.prompts
            self._stagings = [_Staging(host.allocate(size), host.allocate(results)) for _ in range(MOST_QUEUED)]
            with survey.file.reader() as read:
                loader.upload(device, progress, read)
            resources.callback(self._forget_steps)
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def batches(self, texts: Iterable[Framed]) -> Iterator[list[Framed]]:
        """Divides texts among steps, in their order. It touches no device."""
        batch: list[Framed] = []
        limits, rows = self.plan.limits, 0
        for text in texts:
            rows += len(text.tokens)
            if rows > limits.rows or len(batch) == limits.prompts:
                yield batch
                batch, rows = [], len(text.tokens)
            batch.append(text)
        if batch:
            yield batch

    def build(self, rows: int) -> tuple[Step, Rows]:
        """A step's stages, and where they leave the results."""
        self.workspace.scratch.rewind()
        # Attention's work is estimated as `depth` plus half the rows, which this makes the longest text's length.
        depth = min(rows, self.plan.ctx) - rows // 2
        step = Step(self.workspace, self._layout(rows), self._description, self._description, depth)
        return step, self.network.forward(step)

    def record(self, sizes: Iterable[int]) -> None:
        """Gets steps of these sizes ready to run. Their kernels are compiled side by side."""
        built = {rows: self.build(rows) for rows in sizes if rows not in self._recorded}
        while self.workspace.avoid_spills(kernels_by_problem(step for step, _ in built.values()), self.progress):
            built = {rows: self.build(rows) for rows in built}
        kernels = (kernel for step, _ in built.values() for stage in step.stages for kernel in stage.kernels)
        self.device.pipelines.build(kernels, self.progress)
        for rows, (step, results) in built.items():
            layout = self._layout(rows)
            copies = {
                staging: (
                    self._copying(staging.description.part(0, layout.size), self._description),
                    self._copying(results.buffer, staging.results),
                )
                for staging in self._stagings
            }
            self._recorded[rows] = _Recorded(layout, Program(self.device, step.stages), copies)

    def queue(self, batch: list[Framed]) -> Queued:
        """Sends one of `batches` to the GPU. It waits only if `MOST_QUEUED` steps are on their way already."""
        count = sum(len(text.tokens) for text in batch)
        rows = next(rows for rows in self.sizes if count <= rows and len(batch) <= texts_in(rows))
        if rows not in self._recorded:
            self.record([rows])
        if len(self._queued) == MOST_QUEUED:
            self.results(self._queued[0])
        (layout, program, copies), busy = self._recorded[rows], [queued.staging for queued in self._queued]
        queued = Queued(len(batch), next(staging for staging in self._stagings if staging not in busy))
        sequences, seconds = zip(*batch, strict=True)
        layout.write_whole(queued.staging.description, sequences, seconds, self._pages)
        upload, download = copies[queued.staging]
        self._queued.append(queued)
        for commands in (*upload.command_buffers, *program.command_buffers, *download.command_buffers):
            if len(self._submitted) == _MOST_SUBMITTED:
                self.device.wait(self._submitted[0])
            queued.submission = self.device.submit([commands])
            self._submitted.append(queued.submission)
        return queued

    def results(self, queued: Queued) -> NDArray[np.float32]:
        """Waits for a step, and returns [texts, width]."""
        if queued.results is None:
            self.device.wait(queued.submission)
            rows = queued.staging.results.view(np.float32).reshape(-1, self._stride)
            queued.results = rows[: queued.texts, : self.network.width].copy()
        if queued in self._queued:
            self._queued.remove(queued)
        return queued.results

    def _layout(self, rows: int) -> WholeBatchLayout:
        return WholeBatchLayout(rows, texts_in(rows), self.plan.ctx)

    def _copying(self, source: Buffer, target: Buffer) -> Program:
        return Program(self.device, [Stage("copy", [Copy(source, target)])])

    def _forget_steps(self) -> None:
        self.device.finish()
        while self._recorded:
            _, (_, program, copies) = self._recorded.popitem()
            for each in (program, *(copy for pair in copies.values() for copy in pair)):
                each.close()
