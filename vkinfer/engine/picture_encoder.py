"""Runs a vision tower on the device: from a view's pixels to its tokens' embeddings."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vkinfer.engine.projector import Projector
from vkinfer.gpu.commands import Copy, Stage
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Arena, Buffer
from vkinfer.gpu.program import Program, run_once
from vkinfer.ops import epilogues
from vkinfer.ops.arithmetic import divide_up, power_of_two_from, round_up
from vkinfer.ops.batch import PAGE, BatchLayout, Chunk, StepShape
from vkinfer.ops.formats import GROUP
from vkinfer.ops.picture_mode import PictureMode
from vkinfer.ops.pictures import PATCH, PICTURE_ROW, Pixels
from vkinfer.ops.step import Step, kernels_by_problem
from vkinfer.ops.weights import WeightLoader
from vkinfer.ops.workspace import Workspace
from vkinfer.pictures.views import View
from vkinfer.progress import Progress, silent

_LEAST_TOKENS = 64  # that a step is recorded for


class _Recorded(NamedTuple):
    program: Program
    layout: BatchLayout
    pages: list[int]
    embeddings: Buffer


class PictureEncoder:
    """Holds a tower's memory. A view takes one step, which is recorded for the next power of two of its tokens.

    It shares no memory with the language model's steps, so it can run between any two of their submissions.
    """

    def __init__(self, projector: Projector, ctx: int, device: Device, progress: Progress = silent) -> None:
        self.device, self._progress = device, progress
        self._recorded: dict[int, _Recorded] = {}
        with ExitStack() as resources:
            lasting, scratch, host = (
                resources.enter_context(closing(Arena(device, expected == 0, expected)))
                for expected in (projector.weights, projector.scratch, 0)
            )
            loader = WeightLoader(lambda size, use: lasting.allocate(size), device.description.max_allocation)
            projector.file.require_unchanged()
            self.tower = tower = projector.build(loader, ctx)
            with projector.file.reader() as read:
                loader.upload(device, progress, read)

            self.workspace = Workspace(device, lasting, scratch)
            self.token_bytes = 4 * tower.mode.levels * round_up(tower.source.model_width, GROUP)
            """The size of one token's embeddings."""
            self._description = host.allocate(self._layout(tower.most_tokens).size)
            self._pixels = Pixels(*map(host.allocate, self._pixel_sizes(tower.most_patches)))
            resources.callback(self._forget_steps)
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def encode(self, view: View, into: Sequence[Buffer]) -> None:
        """Fills the buffers in turn with the embeddings of the view's tokens, and waits for that."""
        size = self._size(view.tokens)
        self._record([size])
        program, layout, pages, embeddings = self._recorded[size]
        self._describe(view, layout, pages)
        program.run()
        copies, done, total = [], 0, view.tokens * self.token_bytes
        for buffer in into:
            copies.append(Copy(embeddings.part(done, min(buffer.size, total - done)), buffer))
            done += buffer.size
        run_once(self.device, [Stage("keep embeddings", copies)])

    def warm_up(self) -> None:
        """Records every step that a view can take."""
        self._record(self.sizes)

    @property
    def sizes(self) -> list[int]:
        """The numbers of tokens that steps are recorded for."""
        most = self.tower.most_tokens
        return sorted(
            {self._size(tokens) for tokens in range(1 if self.tower.cutter.scaling.varies else most, most + 1)}
        )

    def build(self, tokens: int) -> tuple[Step, list[int], Buffer]:
        """The stages for a view of up to that many tokens, the addresses of their pages, and where results are left."""
        tower, layout, scratch = self.tower, self._layout(tokens), self.workspace.scratch
        scratch.rewind()
        rows, description = layout.shape.rows, scratch.allocate(layout.size)
        pixels = Pixels(*map(scratch.allocate, self._pixel_sizes(rows)))
        pages = [scratch.allocate(tower.source.layout.page).address for _ in range(layout.table_length)]
        step = Step(self.workspace, layout, description, description, depth=rows // 2)
        sent = zip((self._description, *self._pixels), (description, *pixels), strict=True)
        step.stages.append(Stage("upload", [Copy(source.part(0, target.size), target) for source, target in sent]))

        results = step.rows("embeddings", tokens, self.token_bytes // 4)
        starts = range(0, self.token_bytes, self.token_bytes // tower.mode.levels)
        tower.forward(
            step, pixels, [epilogues.store(replace(results, buffer=results.buffer.part(at))) for at in starts]
        )
        return step, pages, results.buffer

    def _size(self, tokens: int) -> int:
        return min(power_of_two_from(max(tokens, _LEAST_TOKENS)), self.tower.most_tokens)

    def _layout(self, tokens: int) -> BatchLayout:
        rows = tokens * self.tower.merge**2
        shape = StepShape(rows, prompts=1, outputs=tokens, sampled=False)
        return BatchLayout(shape, divide_up(rows, PAGE), False, 0, pictures=PictureMode(axes=self.tower.axes))

    def _pixel_sizes(self, patches: int) -> tuple[int, int]:
        return round_up(3 * patches * self.tower.patches.side**2, 4), patches * PATCH.itemsize

    def _record(self, sizes: Iterable[int]) -> None:
        if not (built := {size: self.build(size) for size in sizes if size not in self._recorded}):
            return
        while self.workspace.avoid_spills(kernels_by_problem(step for step, *_ in built.values()), self._progress):
            built = {size: self.build(size) for size in built}
        kernels = (kernel for step, *_ in built.values() for stage in step.stages for kernel in stage.kernels)
        self.device.pipelines.build(kernels, self._progress)
        for size, (step, pages, embeddings) in built.items():
            self._recorded[size] = _Recorded(Program(self.device, step.stages), step.layout, pages, embeddings)

    def _describe(self, view: View, layout: BatchLayout, pages: list[int]) -> None:
        """Writes the view's pixels, and where each patch lies. The patches of one token follow each other."""
        merge, side, pitch = self.tower.merge, self.tower.patches.side, view.pixels.shape[1]
        down, across, below, beside = np.indices((view.rows, view.columns, merge, merge)).reshape(4, -1)
        row, column, count = down * merge + below, across * merge + beside, len(down)

        layout.write(self._description, [Chunk([0] * count, 0, 0, pages)], 0, [])
        layout.part(self._description, "rows").view(np.uint32)[3 : 4 * count : 4] = 0  # only rows and columns turn
        layout.part(self._description, "output batch").view(np.uint32)[0] = view.tokens
        layout.part(self._description, "pictures").view(PICTURE_ROW)["cell"][:count] = np.stack([row, column], axis=1)

        patches = np.zeros(count, PATCH)
        patches["first"], patches["pitch"] = (row * pitch + column) * side, pitch
        for index, tap in enumerate(self.tower.patches.taps(row, column, view.rows * merge, view.columns * merge)):
            patches["taps"][:, index], patches["weights"][:, index] = tap
        self._pixels.patches.view()[: patches.nbytes] = patches.view(np.uint8)
        self._pixels.colours.view()[: view.pixels.size] = view.pixels.ravel()

    def _forget_steps(self) -> None:
        self.device.finish()
        while self._recorded:
            self._recorded.popitem()[1].program.close()
