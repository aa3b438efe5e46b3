"""The generation loop, for one sequence or many. They join and leave between steps, and one step decodes them all."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from vkinfer.engine.generation import Generation, Piece
from vkinfer.engine.guesses import Guesser
from vkinfer.engine.runner import STEPS_AHEAD, Runner
from vkinfer.engine.steps import BATCH_SIZES, CHECKED_ROWS, joint_size
from vkinfer.errors import VkinferError

Event = tuple[Generation, Piece | VkinferError]
POLITE_CHUNK = BATCH_SIZES[-2]  # of a prompt, while others are waiting for their next token


@dataclass(eq=False)
class _Seat:
    """The host's view of one of the runner's sequences."""

    slot: int
    cached: list[int] = field(default_factory=list)
    """The tokens whose keys and values are known to be in the cache."""
    generation: Generation | None = None
    guesser: Guesser | None = None
    position: int = 0
    """Where the next step starts. It runs ahead of `cached` by the steps that are queued."""
    last_token: int = 0
    admitted: int = 0

    @property
    def reading(self) -> bool:
        return self.generation is not None and self.position < len(self.generation.prompt)

    @property
    def steps_left(self) -> int:
        """Of decoding: none until the prompt has been read."""
        if self.generation is None or self.reading:
            return 0
        return len(self.generation.prompt) + self.generation.limit - 1 - self.position


class Scheduler:
    """For one thread. With `speculate`, a sequence that has the GPU to itself fills the spare rows with guesses."""

    def __init__(self, runner: Runner, speculate: bool = False) -> None:
        self._runner, self._speculate = runner, speculate
        self._seats = [_Seat(slot) for slot in range(len(runner.slots))]
        self._waiting: deque[Generation] = deque()
        self._queued: deque[tuple[int, list[tuple[_Seat, Generation | None, int]]]] = deque()
        self._admissions = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or any(seat.generation for seat in self._seats)

    def add(self, generation: Generation) -> None:
        assert generation.finish is None
        self._waiting.append(generation)

    def cancel(self, generation: Generation) -> None:
        if generation in self._waiting:
            self._waiting.remove(generation)
        for seat in self._seats:
            if seat.generation is generation:
                seat.generation = None

    def clear(self, keep: int) -> None:
        """Cancel everything, and forget all but the first `keep` tokens of each sequence."""
        self._waiting.clear()
        for seat in self._seats:
            seat.generation = None
            del seat.cached[keep:]

    def tick(self) -> list[Event]:
        """Reads at most one chunk of one prompt, and takes at most one step for the other sequences."""
        while self._waiting and (free := [seat for seat in self._seats if seat.generation is None]):
            self._admit(self._waiting.popleft(), free)
        active = [seat for seat in self._seats if seat.generation]
        if reader := min((seat for seat in active if seat.reading), key=lambda seat: seat.admitted, default=None):
            return self._decode(0) + self._read(reader)
        if any(seat.generation and seat.generation.in_lockstep for seat in active):
            return self._decode(0)
        if len(active) == 1 and (guesses := self._guess(active[0])):
            return self._collect() if self._queued else self._check(active[0], guesses)
        return self._decode(STEPS_AHEAD)

    def _admit(self, generation: Generation, free: list[_Seat]) -> None:
        """A conversation returns to its seat. A new one takes the longest idle, rather than evict for a few tokens.

        A joint step has a row for every slot up to the last in use, so it looks no further than the load requires.
        """
        seat = max(free, key=lambda seat: generation.reusable(seat.cached))
        if 2 * generation.reusable(seat.cached) <= len(seat.cached):
            rows = joint_size(len(self._seats) - len(free) + 1)
            seat = min((seat for seat in free if seat.slot < rows), key=lambda seat: seat.admitted)
        self._admissions += 1
        wanted, seat.cached = generation.reusable(seat.cached), []  # in case Ctrl-C cuts the going back short
        seat.position = generation.reused = self._runner.slots[seat.slot].history.resume(wanted)
        seat.cached = generation.prompt[: seat.position]
        seat.generation, seat.admitted, seat.guesser = generation, self._admissions, None
        if self._speculate:
            seat.guesser = Guesser(generation.prompt, price=5 if self._runner.device.capabilities.cpu else 2)

    def _read(self, seat: _Seat) -> list[Event]:
        runner, generation, history = self._runner, seat.generation, self._runner.slots[seat.slot].history
        assert generation is not None
        prompt, first = generation.prompt, generation.reused
        size = POLITE_CHUNK if any(other.steps_left for other in self._seats) else BATCH_SIZES[-1]
        end = min(seat.position + size, len(prompt))
        if history.needs_checkpoints and seat.position < generation.checkpoint < end:
            end = generation.checkpoint
        slow = len(self._seats) == 1 and (len(prompt) - first > size or runner.device.capabilities.cpu)
        if slow:
            runner.progress("Reading the prompt", seat.position - first, len(prompt) - first)
        self._set_mask(seat)
        settings = generation.sampling.pack(runner.network.vocabulary, len(prompt), generation.mask is not None)
        runner.read(prompt[:end], seat.position, settings, seat.slot)
        if end == generation.checkpoint:
            history.save()
        seat.cached += prompt[seat.position : end]
        seat.position = end
        if slow:
            runner.progress("Reading the prompt", end - first, len(prompt) - first)
        return [] if seat.reading else [self._take(seat, generation, end)]

    def _decode(self, ahead: int) -> list[Event]:
        while len(self._queued) <= ahead and (seats := [seat for seat in self._seats if seat.steps_left]):
            submission = self._runner.submit_decode({seat.slot: seat.position for seat in seats})
            for seat in seats:
                seat.position += 1
            self._queued.append((submission, [(seat, seat.generation, seat.position) for seat in seats]))
        return self._collect() if self._queued else []

    def _collect(self) -> list[Event]:
        """The tokens of the oldest step in the queue."""
        submission, members = self._queued.popleft()
        self._runner.device.wait(submission)
        events = []
        for seat, generation, position in members:
            if generation and seat.generation is generation:  # otherwise it ended while the step was queued
                seat.cached.append(seat.last_token)
                events.append(self._take(seat, generation, position))
        return events

    def _guess(self, seat: _Seat) -> list[int]:
        return seat.guesser.guess(min(CHECKED_ROWS, seat.steps_left) - 1) if seat.guesser else []

    def _check(self, seat: _Seat, guesses: list[int]) -> list[Event]:
        generation, tokens, events = seat.generation, [seat.last_token, *guesses], []
        assert generation and seat.guesser
        self._runner.check(tokens, seat.position, seat.slot)
        for token in tokens:
            if seat.generation is None or token != seat.last_token:
                break
            seat.cached.append(token)
            seat.position += 1
            events.append(self._take(seat, generation, seat.position))
        seat.guesser.judge(len(events))
        return events

    def _take(self, seat: _Seat, generation: Generation, position: int) -> Event:
        try:
            seat.last_token = self._runner.token(position, seat.slot)
            logits = None if generation.alternatives is None else self._runner.last_logits(seat.slot)
            piece = generation.push(seat.last_token, logits)
        except VkinferError as error:
            seat.generation, seat.cached = None, []  # it may hold NaN
            return generation, error
        self._set_mask(seat)
        if seat.guesser:
            seat.guesser.push(piece.token)
        if generation.finish:
            seat.generation = None
        return generation, piece

    def _set_mask(self, seat: _Seat) -> None:
        if seat.generation and seat.generation.mask is not None:
            self._runner.slots[seat.slot].mask.view(np.uint32)[:] = seat.generation.mask
