"""The runner of one segment of a model that is split over several devices."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from vkinfer.engine.kv_manager import KvManager
from vkinfer.engine.picture_rows import PictureRows
from vkinfer.engine.plan import Plan
from vkinfer.engine.runner import MOST_QUEUED, Queued, Recorded, Runner, Staging, Wish
from vkinfer.engine.scheduler import Batch
from vkinfer.engine.survey import Survey
from vkinfer.gpu.api import Handle
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Arena
from vkinfer.gpu.program import Program
from vkinfer.ops.arithmetic import round_up
from vkinfer.ops.batch import BatchLayout, StepShape
from vkinfer.ops.copies import copy_stage
from vkinfer.ops.formats import GROUP
from vkinfer.ops.sample import Mailboxes, sample
from vkinfer.ops.step import Rows, Step
from vkinfer.progress import Progress


class Leg(NamedTuple):
    """A step's way through one segment."""

    queued: Queued
    carried: list[memoryview]
    """The host memory from which it takes the rows that pass between segments, and in which it leaves them."""


class SegmentRunner(Runner):
    """Runs the segment of that `number` in a model that is split over so many `devices`. They share `kv`.

    What passes between devices lies in host memory: the rows of each queued step, and `last_sampled`.
    """

    def __init__(
        self,
        survey: Survey,
        plan: Plan,
        device: Device,
        number: int,
        devices: int,
        kv: KvManager,
        progress: Progress,
        pictures: PictureRows | None,
    ) -> None:
        assert survey.segment is not None
        self._segment, self._part = survey.segment, number
        self.most_queued = MOST_QUEUED + devices - 1  # each further device needs a step more to be kept busy
        self._carried: dict[StepShape, list[Rows]] = {}
        self._legs: dict[tuple[Program, Mailboxes], Program] = {}
        super().__init__(survey, plan, device, progress, pictures=pictures, kv=kv)
        with self._resources as resources:
            network, limits = self.network, plan.limits
            if pictures and not self._segment.first:  # the first adds all their embeddings
                network.pictures = replace(pictures.mode, levels=1)
            host = resources.enter_context(closing(Arena(device, host=True)))
            self._row_bytes = [
                4 * round_up(each, GROUP) for each in (network.residual_width, *network.carried.values())
            ]
            self._boxes = {
                staging.mailboxes: [host.allocate(limits.rows * size) for size in self._row_bytes]
                for staging in self._staging
            }
            self.last_sampled = host.allocate(4 * limits.parallel)
            resources.callback(self.forget_steps)
            self._resources = resources.pop_all()
        device.polling = not device.capabilities.cpu  # the next device is idle until the host sees this one finish

    def prepare(self, batch: Batch, recorded: Recorded, wishes: Sequence[Wish]) -> Leg:
        queued = self.describe(batch, recorded, wishes)
        count = sum(len(work.tokens) for work in (*batch.decodes, *batch.prompts))
        boxes = zip(self._boxes[queued.mailboxes], self._row_bytes, strict=True)
        return Leg(queued, [box.view().data[: count * size] for box, size in boxes])

    def poll(self) -> None:
        """Takes note of the submissions that have finished, without waiting for any."""
        while self._submitted and self.device.has_finished(self._submitted[0]):
            self._submitted.popleft()
            self._feed()

    def forget_steps(self) -> None:
        super().forget_steps()
        while self._legs:
            self._legs.popitem()[1].close()

    def _forward(self, step: Step) -> Rows:
        self._carried[step.shape], result = self._segment.forward(self.network, step)
        if step.shape.sampled and self._segment.last:
            sample(step, result)
        return result

    def _submissions(self, program: Program, layout: BatchLayout, staging: Staging) -> list[list[Handle]]:
        """Records the step again for each staging, between the copies from the host and those back to it.

        A decode step is then one command buffer of kernels alone, since no other work hides its start and its end.
        """
        if (key := (program, staging.mailboxes)) not in self._legs:
            boxes = zip(self._boxes[staging.mailboxes], self._carried[layout.shape], strict=True)
            taken = [(box.part(0, rows.buffer.size), rows.buffer) for box, rows in boxes]
            description = staging.description, self._description.part(0, layout.size)
            before = copy_stage("take over", [description, *([] if self._segment.first else taken)])
            after = [] if self._segment.last else [copy_stage("hand over", [(own, box) for box, own in taken])]
            self._legs[key] = Program(self.device, [before, *program.stages, *after])
        return [[commands] for commands in self._legs[key].command_buffers]
