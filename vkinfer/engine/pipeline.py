"""Running a model whose layers are split over several devices, which is called pipeline parallelism.

A step goes through the devices in turn, and each works on another step meanwhile (https://arxiv.org/abs/1811.06965).
Vulkan has no portable way for two devices to share memory or to wait for each other. So the host waits for one, copies
the residual stream from its host memory to the next one's, and submits the commands that it has prepared there.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import count

from vkinfer.engine.page_memory import paged_cache
from vkinfer.engine.picture_rows import PictureRows
from vkinfer.engine.plan import Plan
from vkinfer.engine.runner import Queued, Recorded, Wait, Wish
from vkinfer.engine.scheduler import Batch
from vkinfer.engine.segment_runner import Leg, SegmentRunner
from vkinfer.engine.survey import Survey
from vkinfer.gpu.device import Device
from vkinfer.ops.batch import LAST_SAMPLED, StepShape
from vkinfer.progress import Progress


@dataclass(slots=True)
class _Flight:
    """A step on its way through the segments."""

    number: int
    legs: list[Leg]
    awaited: int
    """The number of the latest step that samples one of its tokens. It can't begin before that has finished."""
    begun: int = 0
    """How many of its legs have been submitted."""


class Pipeline(SegmentRunner):
    """The runner of the last segment, which has the logits. It also drives those before it, and so runs the model."""

    def __init__(
        self, survey: Survey, plan: Plan, devices: Sequence[Device], progress: Progress, pictures: PictureRows | None
    ) -> None:
        self._earlier: list[SegmentRunner] = []
        self._flights: deque[_Flight] = deque()
        self._numbers, self._samplers = count(1), dict[int, int]()  # for each slot, the latest step that samples there
        surveys = [survey.of_segment(each.segment) for each in plan.segments if each.segment]
        *earlier, last = placed = list(zip(surveys, plan.segments, devices, strict=True))
        with ExitStack() as resources:
            kv = resources.enter_context(paged_cache({device: part.layout for part, _, device in placed}, plan.pools))
            for number, place in enumerate(earlier):
                runner = SegmentRunner(*place, number, len(devices), kv, progress, pictures)
                self._earlier.append(resources.enter_context(closing(runner)))
            super().__init__(*last, len(earlier), len(devices), kv, progress, pictures)
            self.plan = plan
            self._first_tokens, self._last_tokens = (each.last_sampled.view().data for each in (self._earlier[0], self))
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
        late = (work.tokens[0] - LAST_SAMPLED for work in batch.decodes if work.tokens[0] >= LAST_SAMPLED)
        flight = _Flight(next(self._numbers), legs, max((self._samplers[slot] for slot in late), default=0))
        self._samplers |= {draw.slot: flight.number for draw in queued.draws}
        self._flights.append(flight)
        self._hand_over(self.runners)
        return queued

    def wait(self, queued: Queued, wait: Wait | None = None) -> None:
        """Steps must be waited for in the order in which they were queued."""
        if not self._flights:
            return super().wait(queued, wait)
        flight, runners = self._flights[0], self.runners
        assert flight.legs[-1].queued is queued
        while not self.has_run(queued):
            runners[flight.begun - 1].advance(wait)
            if not self.has_run(queued):
                self._hand_over(runners)
        self._check_counters()
        # A token that a later step is writing just now is copied again before any step reads it.
        self._first_tokens[:] = self._last_tokens
        self._flights.popleft()
        self._hand_over(runners)

    def abandon(self) -> None:
        self._flights.clear()
        for runner in self._earlier:
            runner.abandon()
        super().abandon()

    def _hand_over(self, runners: Sequence[SegmentRunner]) -> None:
        """Takes every step as far as it can go now. Each device gets them in the order in which they were queued."""
        for runner in runners:
            runner.poll()
        for flight in self._flights:
            if flight.awaited >= self._flights[0].number:
                return
            legs, at = flight.legs, flight.begun
            if at == 0:
                for queued, _ in legs:
                    if queued.complete:
                        queued.complete()
                        queued.complete = None
            elif at < len(legs) and runners[at - 1].has_run(legs[at - 1].queued):
                for source, target in zip(legs[at - 1].carried, legs[at].carried, strict=True):
                    target[:] = source
            else:
                continue
            runners[at].submit(legs[at].queued)
            flight.begun += 1
