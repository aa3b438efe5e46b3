"""Running a model whose layers are split over several devices, which is called pipeline parallelism.

A step goes through the devices in turn, and each works on another step meanwhile (https://arxiv.org/abs/1811.06965).
Vulkan has no portable way for two devices to share memory or to wait for each other. So the host waits for one, copies
the residual stream from its host memory to the next one's, and submits the commands that it has prepared there.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from vkinfer.engine.kv_manager import KvManager
from vkinfer.engine.page_memory import paged_cache
from vkinfer.engine.picture_rows import PictureRows
from vkinfer.engine.plan import Plan
from vkinfer.engine.runner import MOST_QUEUED, Queued, Recorded, Runner, Wait, Wish
from vkinfer.engine.scheduler import Batch
from vkinfer.engine.survey import Survey
from vkinfer.gpu.commands import Copy, Stage
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Arena, Buffer
from vkinfer.gpu.program import Program
from vkinfer.ops.arithmetic import round_up
from vkinfer.ops.batch import LAST_SAMPLED, StepShape
from vkinfer.ops.formats import GROUP
from vkinfer.ops.sample import sample
from vkinfer.ops.step import Rows, Step
from vkinfer.progress import Progress


class Leg(NamedTuple):
    """A step's way through one segment."""

    queued: Queued
    carried: list[Buffer]
    """The host memory from which it takes the rows that pass between segments, and in which it leaves them."""


class SegmentRunner(Runner):
    """Runs the segment of that `number` in a model that is split over so many `devices`. They share `kv`."""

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
        self._copies: dict[tuple[Copy, ...], Program] = {}
        super().__init__(survey, plan, device, progress, pictures=pictures, kv=kv)
        with self._resources as resources:
            network, limits = self.network, plan.limits
            if pictures and not self._segment.first:  # the first adds all their embeddings
                network.pictures = replace(pictures.mode, levels=1)
            host = resources.enter_context(closing(Arena(self.device, host=True)))
            widths = [round_up(width, GROUP) for width in (network.residual_width, *network.carried.values())]
            self._boxes = cycle([[host.allocate(4 * limits.rows * each) for each in widths] for _ in self._staging])
            if self._segment.first:
                self.last_sampled = host.allocate(4 * limits.parallel)
            resources.callback(self.forget_steps)
            self._resources = resources.pop_all()

    def prepare(self, batch: Batch, recorded: Recorded, wishes: Sequence[Wish]) -> Leg:
        """Describes a step, with the copies that bring its rows from the host and take them back."""
        queued, rows = self.describe(batch, recorded, wishes), self._carried[recorded.layout.shape]
        pairs = [
            (box.part(0, each.buffer.size), each.buffer) for box, each in zip(next(self._boxes), rows, strict=True)
        ]
        if not self._segment.first:
            queued.unsubmitted[0][:0] = self._copying(Copy(box, own) for box, own in pairs).command_buffers
        if not self._segment.last:
            queued.unsubmitted[-1] += self._copying(Copy(own, box) for box, own in pairs).command_buffers
        count = sum(len(work.tokens) for work in (*batch.decodes, *batch.prompts))
        return Leg(queued, [box.part(0, box.size // rows[0].count * count) for box, _ in pairs])

    def poll(self) -> None:
        """Takes note of the submissions that have finished, without waiting for any."""
        while self._submitted and self.device.has_finished(self._submitted[0]):
            self._submitted.popleft()
            self._feed()

    def forget_steps(self) -> None:
        super().forget_steps()
        while self._copies:
            self._copies.popitem()[1].close()

    def _forward(self, step: Step) -> Rows:
        self._carried[step.shape], result = self._segment.forward(self.network, step)
        if step.shape.sampled and self._segment.last:
            sample(step, result)
        return result

    def _copying(self, copies: Iterable[Copy]) -> Program:
        if (key := tuple(copies)) not in self._copies:
            self._copies[key] = Program(self.device, [Stage("hand over", key)])
        return self._copies[key]


@dataclass(eq=False)
class _Flight:
    """A step on its way through the segments."""

    legs: list[Leg]
    slots: dict[int, int]
    """For each slot that it samples a token for, the number of that draw."""
    awaited: "_Flight | None"
    """The latest step that samples one of its tokens, until that has finished."""
    begun: int = 0
    """How many of its legs have been submitted."""


class Pipeline(SegmentRunner):
    """The runner of the last segment, which has the logits. It also drives those before it, and so runs the model."""

    def __init__(
        self, survey: Survey, plan: Plan, devices: Sequence[Device], progress: Progress, pictures: PictureRows | None
    ) -> None:
        self._earlier: list[SegmentRunner] = []
        self._flights: deque[_Flight] = deque()
        surveys = [survey.of_segment(each.segment) for each in plan.segments if each.segment]
        *earlier, last = placed = list(zip(surveys, plan.segments, devices, strict=True))
        with ExitStack() as resources:
            kv = resources.enter_context(paged_cache({device: part.layout for part, _, device in placed}, plan.pools))
            for number, place in enumerate(earlier):
                runner = SegmentRunner(*place, number, len(devices), kv, progress, pictures)
                self._earlier.append(resources.enter_context(closing(runner)))
            super().__init__(*last, len(earlier), len(devices), kv, progress, pictures)
            self.plan = plan
            resources.push(self._resources)
            self._resources = resources.pop_all()

    @property
    def runners(self) -> Sequence[SegmentRunner]:
        return [*self._earlier, self]

    def record(self, shapes: Iterable[StepShape]) -> None:
        shapes = list(shapes)
        for runner in self._earlier:
            runner.record(shapes)
        super().record(shapes)

    def queue(self, batch: Batch, recorded: Recorded, wishes: Sequence[Wish] = ()) -> Queued:
        """Prepares the step on every device now, so that only a copy and a submission come between two of them."""
        legs = [runner.prepare(batch, runner.recorded(recorded.layout.shape), ()) for runner in self._earlier]
        legs.append(self.prepare(batch, recorded, wishes))
        queued = legs[-1].queued
        for runner in self.runners:
            if runner.lookups:
                runner.lookups.expect(queued.draws, queued.mailboxes)
        late = {work.sequence.slot for work in batch.decodes if work.tokens[0] >= LAST_SAMPLED}
        awaited = next((flight for flight in reversed(self._flights) if not late.isdisjoint(flight.slots)), None)
        slots = {draw.slot: index for index, draw in enumerate(queued.draws) if draw.settings}
        self._flights.append(_Flight(legs, slots, awaited))
        self._hand_over()
        return queued

    def draw_again(self, batch: Batch, recorded: Recorded, wishes: Sequence[Wish]) -> Queued:
        """The last device does this alone."""
        assert recorded.sampler is not None
        return super().queue(replace(batch, copies=[]), recorded._replace(program=recorded.sampler), wishes)

    def wait(self, queued: Queued, wait: Wait | None = None) -> None:
        """Steps must be waited for in the order in which they were queued."""
        if not self._flights:
            return super().wait(queued, wait)
        flight, runners = self._flights[0], self.runners
        assert flight.legs[-1].queued is queued
        while not self.has_run(queued):
            runners[flight.begun - 1].advance(wait)
            self._hand_over()
        self._finish(self._flights.popleft())
        self._hand_over()

    def abandon(self) -> None:
        self._flights.clear()
        for runner in self._earlier:
            runner.abandon()
        super().abandon()

    def _hand_over(self) -> None:
        """Takes every step as far as it can go now. Each device gets them in the order in which they were queued."""
        runners = self.runners
        for runner in runners:
            runner.poll()
        for flight in self._flights:
            if flight.awaited:
                return
            if not flight.begun:
                self._begin_flight(flight)
            elif flight.begun < len(runners):
                done, following = flight.legs[flight.begun - 1 : flight.begun + 1]
                if runners[flight.begun - 1].has_run(done.queued):
                    for source, target in zip(done.carried, following.carried, strict=True):
                        target.view()[:] = source.view()
                    runners[flight.begun].submit(following.queued)
                    flight.begun += 1

    def _begin_flight(self, flight: _Flight) -> None:
        for queued, _ in flight.legs:
            if queued.complete:
                queued.complete()
                queued.complete = None
        self._earlier[0].submit(flight.legs[0].queued)
        flight.begun = 1

    def _finish(self, flight: _Flight) -> None:
        """Gives a step's tokens to the first device, which embeds them."""
        drawn, tokens = flight.legs[-1].queued, self._earlier[0].last_sampled.view(np.uint32)
        results = drawn.mailboxes.read([0] * len(drawn.draws))
        for slot, index in flight.slots.items():
            tokens[slot] = results[index].token or 0
        for later in self._flights:
            if later.awaited is flight:
                later.awaited = None
