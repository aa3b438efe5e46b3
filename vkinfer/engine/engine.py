"""The engine's loop: the scheduler makes a batch, the runner queues it, and an earlier batch's tokens become text."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from vkinfer.engine.drafts import Drafter
from vkinfer.engine.generation import Generation, Piece
from vkinfer.engine.runner import Queued, Recorded, Runner, Wish
from vkinfer.engine.scheduler import Batch, NoMemory, Scheduler
from vkinfer.engine.sequence import Sequence
from vkinfer.engine.speculation import Speculation
from vkinfer.engine.steps import all_shapes, decode_shape, most_outputs, prefill_shape, scoring_shape, shape_of
from vkinfer.errors import VkinferError
from vkinfer.gpu.device import Device
from vkinfer.gpu.transfer import download
from vkinfer.ops.attention import SHALLOW
from vkinfer.ops.batch import StepShape
from vkinfer.ops.counters import WaitRanOut
from vkinfer.ops.sample import Sampled, Sampling
from vkinfer.pictures.views import Span

Event = tuple[Generation, Piece | VkinferError]

_MOST_LOGIT_ROWS = 512
_GREEDY = Sampling(temperature=0, seed=0)


@dataclass(eq=False)
class _Job:
    """A generation, with what the engine keeps beside it."""

    generation: Generation
    sequence: Sequence
    sampling: Sampling
    """The sampling settings, always with a seed, which a draft model must know."""
    settings: bytes

    def wish(self, work: int, row: int) -> Wish:
        return Wish(work, row, self.settings, self.generation.mask, self.generation.task.biases)


@dataclass
class _InFlight:
    queued: Queued
    draws: list[tuple[Sequence, int]]
    """For each token that the step samples, its sequence and how many log-probabilities it gives."""
    rows: int = 0
    patient: bool = False
    """Whether the step is short, and no sequence has to wait for its tokens."""
    scored: range = range(0)
    """The positions of the prompt's own tokens that its first draws give the log-probabilities of."""
    decodes_only: bool = False


class Engine:
    """Runs generations on one model, a step at a time, with continuous batching.

    It serves one thread at a time. With a drafter, steps of decoding alone verify its drafts where that pays.
    """

    def __init__(self, runner: Runner, drafter: Drafter | None = None) -> None:
        self.runner, most_rows = runner, most_outputs(runner.plan.limits.parallel)
        self.speculation = Speculation(drafter, most_rows, runner.device.capabilities.cpu) if drafter else None
        if drafter and not runner.device.capabilities.cpu:  # the GPU is idle while the host takes in a draft
            runner.device.polling = True
        self.scheduler = Scheduler(runner.plan.limits, runner.kv)
        self._jobs: dict[Generation, _Job] = {}
        self._owners: dict[Sequence, _Job] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._torn = False
        self._retired_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def stalled(self) -> bool:
        """Whether sequences wait for memory that those which run, having reached their limits, will never free."""
        running = self.scheduler.running
        at_limits = all(sequence.length == sequence.limit for sequence in running)
        return bool(running and self.scheduler.waiting) and at_limits and not self._in_flight

    def sequence(self, generation: Generation) -> Sequence:
        return self._jobs[generation].sequence

    def prefilled(self, generation: Generation) -> int:
        """How much of a lone generation's prompt the GPU has finished."""
        return max(self.sequence(generation).computed - sum(step.rows for step in self._in_flight), 0)

    def add(self, generation: Generation) -> None:
        assert generation.finish is None
        task = generation.task
        prompt, sampling = task.prompt, task.sampling
        sequence = Sequence(
            list(prompt),
            len(prompt) + max(task.limit, 1),
            None if task.scores_prompt else generation.cache_salt,  # what is cached has no logits
            set(task.checkpoints),
            reproducible=sampling.seed is not None,
            lockstep=task.guide is not None,
            scored_rows=scoring_shape(self.scheduler.limits).outputs if task.scores_prompt else 0,
            pictures=task.pictures,
        )
        biases = 0 if task.biases is None else len(task.biases)
        masked = generation.mask is not None
        sampling = replace(sampling, seed=secrets.randbits(64)) if sampling.seed is None else sampling
        settings = sampling.pack(self.runner.network.vocabulary, len(prompt), masked, generation.logprobs, biases)
        with self._bookkeeping():
            self._start(_Job(generation, sequence, sampling, settings))

    def cancel(self, generation: Generation) -> None:
        with self._bookkeeping():
            if job := self._jobs.get(generation):
                self._end(job)

    def cancel_all(self) -> None:
        with self._bookkeeping():
            for job in list(self._jobs.values()):
                self._end(job)
            for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
                self.scheduler.remove(sequence)

    def step(self) -> list[Event]:
        """Queue as many steps as is useful, wait for the oldest, and return what it gave."""
        with self._bookkeeping():
            try:
                if (speculation := self.speculation) and self._jobs:
                    room = self.scheduler.draft_room()
                    if lengths := speculation.lengths(room):  # a draft follows the last token, so that must be known
                        return self._retire() if self._in_flight else self._verify(speculation, list(room), lengths)
                while self._may_queue() and (batch := self.scheduler.schedule()) is not None:
                    self._queue(batch)
                return self._retire() if self._in_flight else []
            except NoMemory as error:
                self._end(job := self._owners[error.sequence])
                return [(job.generation, error)]
            except WaitRanOut:
                for job in self._begin_afresh():
                    job.sequence = job.sequence.afresh(job.sequence.salt)
                    self._start(job)
                return []

    def logits(self, tokens: list[int], chunk: int, pictures: tuple[Span, ...] = ()) -> Iterator[NDArray[np.float32]]:
        """From an empty context, the logits of each `chunk` tokens in turn. It cancels every request."""
        given = 0
        try:
            for logits in self._logits(tokens, chunk, pictures):
                given += 1
                yield logits
        except WaitRanOut:
            yield from islice(self._logits(tokens, chunk, pictures), given, None)

    def _logits(self, tokens: list[int], chunk: int, pictures: tuple[Span, ...]) -> Iterator[NDArray[np.float32]]:
        chunk = min(chunk, len(tokens), self.scheduler.limits.rows, _MOST_LOGIT_ROWS)
        (sequence,) = self.take_over([tokens])
        sequence.pictures = pictures
        if chunk == 1:
            sequence.prefill_end = pictures[-1].end if pictures else 0
        while (start := sequence.computed) < len(tokens):
            count = self.scheduler.uncut(sequence, min(chunk, len(tokens) - start))
            shape = prefill_shape(max(chunk, count)) if sequence.in_prefill else decode_shape(1, start >= SHALLOW)
            recorded = self.runner.recorded(replace(shape, sampled=False))
            with self._bookkeeping():
                batch = self.scheduler.advance({sequence: count})
                assert batch is not None
                self._in_flight.append(_InFlight(self.runner.queue(batch, recorded), []))
                self._retire()
            rows = recorded.logits
            logits = download(self.runner.device, rows.buffer.part(0, count * rows.stride * 4)).view(np.float32)
            logits = logits.reshape(count, rows.stride)[:, : rows.columns]
            if not np.isfinite(logits).all():
                raise _not_a_number()
            yield logits

    def take_over(self, prompts: list[list[int]]) -> list[Sequence]:
        """Cancel every request, and start these for a caller that makes the batches itself. They share nothing."""
        self.cancel_all()
        sequences = [Sequence(list(tokens), len(tokens) + 1, salt=None) for tokens in prompts]
        with self._bookkeeping():
            while self._in_flight:
                self._retire()
            for sequence in sequences:
                self.scheduler.add(sequence)
            self.scheduler.admit()
            if self.scheduler.waiting:
                raise VkinferError(f"The GPU's memory doesn't hold {len(prompts)} such sequences at once.")
        return sequences

    def shapes(self) -> list[StepShape]:
        """The shapes of all the steps that requests can take."""
        return list(dict.fromkeys(all_shapes(self.scheduler.limits, self.runner.plan.ctx, bool(self.speculation))))

    def warm_up(self) -> None:
        """Record every step, and run it once, since some drivers compile only then. No request will wait for that."""
        runner, settings = self.runner, Sampling().pack(self.runner.network.vocabulary)
        shapes = self.shapes()
        runner.record(shapes)
        for done, shape in enumerate(shapes):
            runner.progress("Warming up", done, len(shapes))
            (sequence,) = self.take_over([[0]])
            if not shape.prompts:
                sequence.prefill_end = 0
            batch = self.scheduler.advance({sequence: 1})
            assert batch is not None
            try:
                runner.wait(runner.queue(batch, runner.recorded(shape), [Wish(0, 0, settings)]))
            except WaitRanOut:
                return self.warm_up()
        runner.progress("Warming up", len(shapes), len(shapes))
        self.cancel_all()
        if runner.pictures:
            runner.pictures.encoder.warm_up()
        if self.speculation:
            self.speculation.drafter.warm_up()

    def _may_queue(self) -> bool:
        """A new request or a new mask waits for all that is queued, so only short steps are queued deeply."""
        most = self.runner.most_queued
        return len(self._in_flight) < (most if all(step.patient for step in self._in_flight) else most - 1)

    def _queue(self, batch: Batch) -> None:
        wishes, draws, rows, patient = [], [], 0, not batch.prompts
        shape, scored = shape_of(batch, self.scheduler.limits), range(0)
        if batch.prompts and (work := batch.prompts[0]).sequence.scored_rows:
            shape, generation = scoring_shape(self.scheduler.limits), self._owners[work.sequence].generation
            scored = range(work.start + 1, min(work.start + 1 + len(work.tokens), len(generation.prompt)))
            for row, position in enumerate(scored):
                settings = _GREEDY.pack(1, logprobs=generation.logprobs, given=generation.prompt[position])
                wishes.append(Wish(0, row, settings))
                draws.append((work.sequence, generation.logprobs))
        for index, (sequence, _, tokens, samples) in enumerate((*batch.decodes, *batch.prompts)):
            rows += len(tokens)
            if samples:
                job = self._owners[sequence]
                wishes.append(job.wish(index, len(tokens) - 1))
                draws.append((sequence, job.generation.logprobs))
                patient &= not sequence.lockstep
        queued = self.runner.queue(batch, self.runner.recorded(shape), wishes)
        self._in_flight.append(_InFlight(queued, draws, rows, patient, scored, decodes_only=not batch.prompts))

    def _retire(self) -> list[Event]:
        """Waits for the oldest queued step, and hands its tokens to their generations."""
        step = self._in_flight[0]
        self.runner.wait(step.queued, self._wait)
        self._in_flight.popleft()
        previous, self._retired_at = self._retired_at, time.perf_counter()
        if self.speculation and step.decodes_only:
            self.speculation.costs.record("decode", step.rows, self._retired_at - previous)
        results = step.queued.mailboxes.read([logprobs for _, logprobs in step.draws])
        drawn = zip(step.draws, results, strict=True)
        for position, ((sequence, _), result) in zip(step.scored, drawn, strict=False):
            if job := self._owners.get(sequence):
                if result.token is None:
                    self._end(job, keep=False)
                    return [(job.generation, _not_a_number())]
                job.generation.prompt_logprobs[position] = result.logprobs
        events = (self._deliver(sequence, result) for (sequence, _), result in drawn)
        return list(filter(None, events))

    def _verify(self, speculation: Speculation, sequences: list[Sequence], lengths: dict[Sequence, int]) -> list[Event]:
        """Process each sequence's last token and its draft in one step, and sample a token after each.

        The sampler's noise depends on the position alone. So while a draft is right, these are the very tokens that
        decoding one by one would give, and its first wrong token is replaced by the right one.
        """
        drafts, start = speculation.draft(lengths), time.perf_counter()
        if (batch := self.scheduler.propose({sequence: drafts.get(sequence, []) for sequence in sequences})) is None:
            return []
        recorded, works = self.runner.recorded(shape_of(batch, self.scheduler.limits)), batch.decodes
        rows = [(index, row) for index, work in enumerate(works) for row in range(len(work.tokens))]
        jobs = [self._owners[work.sequence] for work in works]
        accepted, events = [0] * len(works), []

        # A grammar's mask is known only once the token before it is, so those rows are drawn one after the other.
        due = {(index, row) for index, row in rows if row == 0 or not works[index].sequence.lockstep}
        queue: Callable[[Batch, Recorded, list[Wish]], Queued] = self.runner.queue
        while due:
            wishes = [jobs[at[0]].wish(*at) if at in due else Wish(*at, None) for at in rows]
            self._in_flight.append(_InFlight(queued := queue(batch, recorded, wishes), []))
            self._retire()
            results = queued.mailboxes.read([jobs[at[0]].generation.logprobs * (at in due) for at in rows])
            drawn, due, queue = due, set(), self.runner.draw_again
            for (index, row), result in zip(rows, results, strict=True):
                sequence, _, tokens, _ = works[index]
                if (index, row) in drawn and row == accepted[index]:
                    events.append(self._deliver(sequence, result))
                    if sequence in self._owners and tokens[row + 1 : row + 2] == [result.token]:
                        self.scheduler.accept(sequence)
                        accepted[index] += 1
                        due |= {(index, row + 1)} - drawn

        for (sequence, _, tokens, _), count in zip(works, accepted, strict=True):
            self.runner.kv.drop_draft(sequence)
            if sequence in lengths:
                speculation.judge(sequence, count, len(tokens) - 1)
        if len(rows) > len(works):
            speculation.costs.record("verify", len(rows), time.perf_counter() - start)
        return list(filter(None, events))

    def _deliver(self, sequence: Sequence, sampled: Sampled) -> Event | None:
        if (job := self._owners.get(sequence)) is None:  # it ended while the step was queued
            return None
        generation = job.generation
        if sampled.token is None:
            self._end(job, keep=False)
            if sequence.salt is not None:
                # The NaN may have come from another request, through a shared page. So it starts again, alone.
                job.sequence = sequence.afresh(None)
                self._start(job)
                return None
            return generation, _not_a_number()

        self.scheduler.receive(sequence, sampled.token)
        if not generation.count:
            generation.reused, sequence.scored_rows = sequence.reused or 0, 0
        try:
            piece = generation.push(sampled.token, sampled.logprobs)
        except VkinferError as error:
            self._end(job)
            return generation, error
        if generation.finish:
            self._end(job)
        return generation, piece

    def _start(self, job: _Job) -> None:
        self._jobs[job.generation] = self._owners[job.sequence] = job
        self.scheduler.add(job.sequence)
        if self.speculation:
            self.speculation.add(job.sequence, job.sampling)

    def _end(self, job: _Job, keep: bool = True) -> None:
        del self._jobs[job.generation], self._owners[job.sequence]
        self.scheduler.remove(job.sequence, keep)
        if self.speculation:
            self.speculation.remove(job.sequence)

    @contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        """Marks a change to the engine's state as under way.

        Ctrl-C may come between any two lines. If it left the books half written, they are begun afresh.
        """
        if self._torn:
            self._begin_afresh()
        self._torn = True
        yield
        self._torn = False

    def _begin_afresh(self) -> list[_Job]:
        """Drops the queued steps, all that is cached and the jobs, which it returns."""
        jobs = list(self._jobs.values())
        self.runner.abandon()
        self.runner.kv.reset()
        self.scheduler = Scheduler(self.scheduler.limits, self.runner.kv)
        self._jobs, self._owners, self._in_flight = {}, {}, deque()
        if self.speculation:
            self.speculation.reset()
        return jobs

    def _wait(self, device: Device, submission: int) -> None:
        """Waits for the GPU. This is where Ctrl-C nearly always comes, and here it costs nothing that is cached."""
        self._torn = False
        device.wait(submission)
        self._torn = True


def _not_a_number() -> VkinferError:
    return VkinferError(
        "The model computed NaN or infinity. Its file may be damaged; if it isn't, try --kv-type bf16, "
        "which holds larger values."
    )
