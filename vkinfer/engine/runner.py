"""The model runner: a model's memory on a device, and recording, queueing and waiting for its steps."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkinfer.arch.decoder import Decoder
from vkinfer.engine.kv_manager import KvManager
from vkinfer.engine.ngram_lookups import NgramLookups
from vkinfer.engine.page_memory import paged_cache
from vkinfer.engine.pages import Page
from vkinfer.engine.picture_rows import PictureRows
from vkinfer.engine.plan import Plan
from vkinfer.engine.scheduler import Batch, Work
from vkinfer.engine.steps import all_shapes, most_outputs
from vkinfer.engine.survey import Survey
from vkinfer.gpu.api import Handle
from vkinfer.gpu.commands import Copy, Stage
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Arena, Buffer, padded_size
from vkinfer.gpu.program import Program
from vkinfer.ops.arithmetic import divide_up, power_of_two_from
from vkinfer.ops.attention import spare_splits
from vkinfer.ops.batch import PAGE, BatchLayout, Chunk, Draw, StepShape
from vkinfer.ops.counters import CounterChoice, Counters, WaitRanOut
from vkinfer.ops.expert_cache import ExpertCache
from vkinfer.ops.expert_slots import borrow
from vkinfer.ops.heads import LONG_ROPE
from vkinfer.ops.sample import SAMPLING_STAGES, Mailboxes, Sampling, sample
from vkinfer.ops.step import Rows, Step, kernels_by_problem
from vkinfer.ops.weights import Use
from vkinfer.ops.workspace import Workspace
from vkinfer.progress import Progress, silent

MOST_QUEUED = 3
"""How many steps may be queued, with the one that the host waits for. The others keep the GPU busy meanwhile."""
_LEAST_DEPTH = 2048  # up to here, attention is a small part of a step
_ANY_TOKEN = Sampling(temperature=0, seed=0).pack(1)

Wait = Callable[[Device, int], None]
"""Stands in for `Device.wait`."""


class Wish(NamedTuple):
    """A token to sample after one row of a batch. `work` counts the decodes first, and then the prompts."""

    work: int
    offset: int
    settings: bytes | None
    """The packed sampling settings. With None, the row's logits are left for `draw_again`."""
    mask: NDArray[np.uint32] | None = None
    biases: NDArray[np.uint32] | None = None


class Recorded(NamedTuple):
    program: Program
    layout: BatchLayout
    logits: Rows
    sampler: Program | None = None
    """The sampler's stages alone, in a step that verifies drafts."""


@dataclass
class Staging:
    """The host memory of one queued step, and for each size of description the program that copies it over."""

    description: Buffer
    mailboxes: Mailboxes
    uploads: dict[int, Program]
    copies: Program | None = None


@dataclass
class Queued:
    """A step on its way. A long one is several submissions, which are made as the earlier ones finish."""

    mailboxes: Mailboxes
    draws: Sequence[Draw]
    unsubmitted: deque[list[Handle]]
    complete: Callable[[], None] | None = None
    """Writes the part of its description that needs the tokens of earlier steps. It waits on the host until then."""
    submission: int = 0


class Runner:
    """Holds a model's memory on a device, and runs its steps.

    A prediction head's runner is given that of its `model`. It closes the `pictures` that it is given. It makes its
    own KV cache, unless it shares `kv` with the runners of other devices.
    """

    most_queued = MOST_QUEUED
    _part = -1  # which part of a page is on its device

    def __init__(
        self,
        survey: Survey,
        plan: Plan,
        device: Device,
        progress: Progress = silent,
        model: "Runner | None" = None,
        pictures: PictureRows | None = None,
        kv: KvManager | None = None,
    ) -> None:
        self.device, self.plan, self.progress, self._model, self.pictures = device, plan, progress, model, pictures
        self._recorded: dict[StepShape, Recorded] = {}
        self._shallower: dict[tuple[StepShape, int], Program] = {}
        self._backlog: deque[Queued] = deque()
        self._submitted: deque[int] = deque(maxlen=MOST_QUEUED if device.capabilities.cpu else 8)
        with ExitStack() as resources:

            def arena(expected: int = 0, host: bool = False) -> Arena:
                return resources.enter_context(closing(Arena(device, host, expected)))

            lasting, host, hosted = arena(plan.weights), arena(plan.hosted.total(), host=True), plan.hosted.copy()

            def allocate(size: int, use: Use) -> Buffer:
                if hosted[use] > 0:
                    hosted[use] -= padded_size(size)
                    return host.allocate(size)
                return lasting.allocate(size)

            loader = survey.loader(allocate)
            survey.file.require_unchanged()
            self.network: Decoder = survey.build(loader, model.network if model else None)
            if pictures:
                self.network.pictures = resources.enter_context(closing(pictures)).mode
            self.lookups = NgramLookups(self.network.ngrams, survey.file) if self.network.ngrams else None
            self.workspace = Workspace(device, lasting, arena(plan.scratch))
            self.counters, self._is_mixture = None, bool(loader.mixtures)
            if device.capabilities.counters and not (plan.hosted[Use.MATRIX] or plan.hosted[Use.EXPERTS]):
                self.counters = Counters(device, lasting, host)  # a stage that crosses the bus would outlast a wait
            self.expert_cache = None
            if cached := plan.expert_cache:
                memory = borrow(self.workspace.scratch, cached.bytes, survey.part_bytes)
                self.expert_cache = ExpertCache(loader.mixtures[: cached.layers], memory, loader, host)
                resources.callback(self.expert_cache.close)
            self.kv = kv or resources.enter_context(paged_cache({device: survey.layout}, plan.pools))

            limits = plan.limits
            draws = most_outputs(limits.parallel)
            size = max(self._layout(shape).size for shape in all_shapes(limits, plan.ctx, speculate=True))
            self._description, self.last_sampled = lasting.allocate(size), lasting.allocate(4 * limits.parallel)
            if model:
                self._drafted_states = lasting.allocate(model.network.layout.hidden_state * limits.parallel)
            self._staging = [
                Staging(host.allocate(size), Mailboxes(host, draws, self.network.vocabulary), {})
                for _ in range(self.most_queued)
            ]
            self._turns = cycle(self._staging)

            with survey.file.reader() as read:
                loader.upload(device, progress, read)
            resources.callback(self.forget_steps)
            self._resources = resources.pop_all()

    @property
    def runners(self) -> Sequence["Runner"]:
        """The runner on each of the model's devices."""
        return [self]

    @property
    def expert_caches(self) -> list[ExpertCache]:
        return [each.expert_cache for each in self.runners if each.expert_cache]

    def close(self) -> None:
        self._resources.close()

    def build(self, shape: StepShape, depth: int | None = None) -> tuple[Step, Rows]:
        """A step's stages, and where they leave the logits. Its work is estimated for `depth`, or else the worst."""
        depth = self.plan.ctx if depth is None else depth
        self.workspace.scratch.rewind()  # steps run one after the other, so they all use the same memory
        step = Step(self.workspace, self._layout(shape), self._description, self.last_sampled, depth, self.expert_cache)
        logits = self._forward(step)
        if self.expert_cache:
            self.expert_cache.complete(step)
        choice = CounterChoice.of(shape, self.plan.weights, self._is_mixture)
        if self.counters and choice and step.choose("counters", choice):
            step.stages = self.counters.counted(step.stages)
        return step, logits

    def record(self, shapes: Iterable[StepShape]) -> None:
        """Gets steps of these shapes ready to run. Their kernels are compiled side by side."""
        built = {shape: self.build(shape) for shape in dict.fromkeys(shapes) if shape not in self._recorded}
        while self.workspace.avoid_spills(kernels_by_problem(step for step, _ in built.values()), self.progress):
            built = {shape: self.build(shape) for shape in built}
        kernels = (kernel for step, _ in built.values() for stage in step.stages for kernel in stage.kernels)
        self.device.pipelines.build(kernels, self.progress)
        for shape, (step, logits) in built.items():
            sampler = Program(self.device, step.stages[-SAMPLING_STAGES:]) if shape.verifies else None
            self._recorded[shape] = Recorded(Program(self.device, step.stages), step.layout, logits, sampler)

    def recorded(self, shape: StepShape) -> Recorded:
        if shape not in self._recorded:
            self.record([shape])
        return self._recorded[shape]

    def queue(self, batch: Batch, recorded: Recorded, wishes: Sequence[Wish] = ()) -> Queued:
        """Sends a batch to the GPU, without waiting. Fewer than `most_queued` steps may be on their way already."""
        queued = self.describe(batch, recorded, wishes)
        if self.lookups:
            self.lookups.expect(queued.draws, queued.mailboxes)
        self.submit(queued)
        return queued

    def describe(self, batch: Batch, recorded: Recorded, wishes: Sequence[Wish]) -> Queued:
        """Writes a batch's description, and lists the command buffers that run it."""
        staging, works = next(self._turns), [*batch.decodes, *batch.prompts]
        if not wishes and recorded.layout.shape.sampled:  # the kernels for a lone row of logits count on having one
            wishes = [Wish(0, 0, _ANY_TOKEN)]
        chunks, draws = list(map(self._chunk, works)), []
        for index, (work, offset, settings, mask, biases) in enumerate(wishes):
            slot, ahead = works[work].sequence.slot, works[work].start - chunks[work].start
            draws.append(Draw(work, offset, settings, slot, staging.mailboxes.address(index), ahead))
            if mask is not None:
                staging.mailboxes.set_mask(index, mask)
            if biases is not None:
                staging.mailboxes.set_biases(index, biases)
        decodes = len(batch.decodes) if recorded.layout.shape.decodes else 0
        recorded.layout.write(staging.description, chunks, decodes, draws)
        if self.pictures:
            self.pictures.write(works, recorded.layout, staging.description)
        complete = None
        if self.lookups:
            complete = self.lookups.write(works, recorded.layout.part(staging.description, "n-grams").view())

        submissions = self._submissions(self._program(recorded, works), recorded.layout, staging)
        if batch.copies:
            self._close_copies(staging)
            parts = ((source.memory[self._part], target.memory[self._part]) for source, target in batch.copies)
            copies = [Stage("copy page", [Copy(source, target)]) for source, target in parts if source.size]
            staging.copies = Program(self.device, copies)
            submissions[0][:0] = staging.copies.command_buffers
        return Queued(staging.mailboxes, draws, deque(submissions), complete)

    def submit(self, queued: Queued) -> None:
        self._backlog.append(queued)
        self._feed()

    def draw_again(self, batch: Batch, recorded: Recorded, wishes: Sequence[Wish]) -> Queued:
        """Sample from rows that the last step, which verified this batch, left alone. No other device takes part."""
        assert recorded.sampler is not None
        return Runner.queue(self, replace(batch, copies=[]), recorded._replace(program=recorded.sampler), wishes)

    def wait(self, queued: Queued, wait: Wait | None = None) -> None:
        """Return once the step has run."""
        while not self.has_run(queued):
            self.advance(wait)
        self._check_counters()

    def has_run(self, queued: Queued) -> bool:
        """Whether the step has been seen to finish."""
        return not queued.unsubmitted and not (self._submitted and self._submitted[0] <= queued.submission)

    def advance(self, wait: Wait | None = None) -> None:
        """Waits for the oldest submission, and makes the next."""
        (wait or Device.wait)(self.device, self._submitted[0])
        self._submitted.popleft()
        self._feed()

    def abandon(self) -> None:
        """Drop the work that the GPU hasn't been given yet, and wait for the rest."""
        self._backlog.clear()
        self._submitted.clear()
        self.device.finish()

    def forget_steps(self) -> None:
        """Record every step anew when it is next needed. None may be on its way."""
        self.abandon()
        for staging in self._staging:
            self._close_copies(staging)
            while staging.uploads:
                staging.uploads.popitem()[1].close()
        while self._recorded:
            _, recorded = self._recorded.popitem()
            for program in filter(None, (recorded.program, recorded.sampler)):
                program.close()
        while self._shallower:
            self._shallower.popitem()[1].close()

    def _check_counters(self) -> None:
        """If a wait has run out, drops all queued steps, goes over to barriers for good, and raises `WaitRanOut`."""
        if any(each.counters and each.counters.ran_out for each in self.runners):
            for runner in reversed(self.runners):
                runner.forget_steps()
                runner.counters = None
            raise WaitRanOut

    def _forward(self, step: Step) -> Rows:
        logits = self.network.forward(step)
        if step.shape.sampled:
            sample(step, logits)
        return logits

    def _program(self, recorded: Recorded, works: list[Work]) -> Program:
        """Chooses the recording of a step that suits the batch's depth.

        A step is recorded for the end of the context. If that cuts its stages, earlier depths get fewer cuts.
        """
        shape = recorded.layout.shape
        if not recorded.program.cuts_stages or self._recorded.get(shape) is not recorded:
            return recorded.program
        depth = power_of_two_from(max(_LEAST_DEPTH, *(work.start for work in works)))
        if depth >= self.plan.ctx:
            return recorded.program
        if (shape, depth) not in self._shallower:
            self._shallower[shape, depth] = Program(self.device, self.build(shape, depth)[0].stages)
        return self._shallower[shape, depth]

    def _submissions(self, program: Program, layout: BatchLayout, staging: Staging) -> list[list[Handle]]:
        """The command buffers of each of a step's submissions. The first begins by uploading the description."""
        if (size := layout.size) not in staging.uploads:
            upload = Copy(staging.description.part(0, size), self._description)
            staging.uploads[size] = Program(self.device, [Stage("describe batch", [upload])])
        first, *rest = program.command_buffers
        return [[*staging.uploads[size].command_buffers, first], *([commands] for commands in rest)]

    def _feed(self) -> None:
        """Submits queued work.

        The GPU is given only a few submissions at a time, so that Ctrl-C leaves little to wait for.
        """
        while self._backlog and len(self._submitted) != self._submitted.maxlen:
            queued = self._backlog[0]
            if queued.complete:
                if self._submitted:
                    return
                queued.complete()
                queued.complete = None
            queued.submission = self.device.submit_together(queued.unsubmitted.popleft())
            self._submitted.append(queued.submission)
            if not queued.unsubmitted:
                self._backlog.popleft()

    def _layout(self, shape: StepShape) -> BatchLayout:
        owner = self._model if self._model and self.network.reads_model_cache else self
        windows, splits = owner.kv.window_pages is not None, spare_splits(self.device.capabilities)
        return self.network.batch_layout(shape, divide_up(self.plan.ctx, PAGE), windows, splits)

    def _chunk(self, work: Work) -> Chunk:
        sequence, windowed, part = work.sequence, work.sequence.window_pages, self._part
        place = position = work.start
        if self.network.reads_model_cache:  # all along a draft, it sees the same keys from just after them
            place, position = sequence.computed - 1, sequence.computed
        return Chunk(
            work.tokens,
            place,
            position + LONG_ROPE * sequence.long_rope,
            [page.memory[part].address for page in sequence.pages],
            [0] * next(iter(windowed), 0) + [page.memory[part].address for page in windowed.values()],
            [each.memory[part].address for each in (sequence.state, *sequence.draft_states)] if sequence.state else [],
            self._hidden_states(work) if self.network.keeps_hidden_states and sequence.pages else (),
        )

    def _hidden_states(self, work: Work) -> list[tuple[int, int]]:
        """For each token, the addresses at which to recall a hidden state and to keep one.

        A model keeps them in its pages. A head recalls those, and beyond them the one that it last made itself.
        """
        layout, sequence = (self._model or self).network.layout, work.sequence
        places = range(work.start, work.start + len(work.tokens))

        def kept(pages: list[Page], place: int) -> int:
            return pages[place // PAGE].memory[self._part].address + layout.hidden_state_offset(place)

        if not self._model:
            return [(0, kept(sequence.pages, place)) for place in places]
        own = self._drafted_states.address + sequence.slot * layout.hidden_state
        target = sequence if self.network.reads_model_cache else sequence.target
        pages, known = (target.pages, target.computed) if target else ([], 0)
        return [(kept(pages, at - 1) if 0 < at <= known else own, own * (at == places[-1])) for at in places]

    @staticmethod
    def _close_copies(staging: Staging) -> None:
        if copies := staging.copies:
            staging.copies = None
            copies.close()
