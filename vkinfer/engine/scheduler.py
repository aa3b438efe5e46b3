"""Continuous batching: generations join and leave between steps, and one step decodes them all."""

from collections import deque
from dataclasses import dataclass, field

from vkinfer.engine.generation import Generation, Piece
from vkinfer.engine.model import Model
from vkinfer.engine.runner import BATCH_SIZES, STEPS_AHEAD
from vkinfer.errors import VkinferError

Event = tuple[Generation, Piece | VkinferError]
POLITE_CHUNK = BATCH_SIZES[-2]  # of a prompt, while others are waiting for their next token


@dataclass(eq=False)
class _Seat:
    """The host's view of one of the runner's sequences."""

    slot: int
    cached: list[int] = field(default_factory=list)
    generation: Generation | None = None
    position: int = 0
    """Where the next step starts. It runs ahead of `cached` by the steps that are queued."""
    last_token: int = 0
    admitted: int = 0

    @property
    def reading(self) -> bool:
        return self.generation is not None and self.position < len(self.generation.prompt)

    @property
    def decoding(self) -> bool:
        wanted = len(self.generation.prompt) + self.generation.limit - 1 if self.generation else 0
        return not self.reading and self.position < wanted


class Scheduler:
    """For one thread. The model must not be used in any other way meanwhile."""

    def __init__(self, model: Model) -> None:
        model.take_context()
        self._runner = model.runner
        self._seats = [_Seat(slot) for slot in range(len(self._runner.slots))]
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

    def tick(self) -> list[Event]:
        """Reads at most one chunk of one prompt, and gives at most one token to each of the others."""
        while self._waiting and (free := [seat for seat in self._seats if seat.generation is None]):
            self._admit(self._waiting.popleft(), free)
        reader = min((seat for seat in self._seats if seat.reading), key=lambda seat: seat.admitted, default=None)
        return self._decode(0) + self._read(reader) if reader else self._decode(STEPS_AHEAD)

    def _decode(self, ahead: int) -> list[Event]:
        while len(self._queued) <= ahead and (seats := [seat for seat in self._seats if seat.decoding]):
            submission = self._runner.submit_decode({seat.slot: seat.position for seat in seats})
            for seat in seats:
                seat.position += 1
            self._queued.append((submission, [(seat, seat.generation, seat.position) for seat in seats]))
        if not self._queued:
            return []
        submission, members = self._queued.popleft()
        self._runner.device.wait(submission)
        events = []
        for seat, generation, position in members:
            if generation and seat.generation is generation:  # otherwise it ended while the step was queued
                seat.cached.append(seat.last_token)
                events.append(self._take(seat, generation, position))
        return events

    def _admit(self, generation: Generation, free: list[_Seat]) -> None:
        """A conversation returns to its seat. A new one takes the longest idle, rather than evict for a few tokens."""
        seat = max(free, key=lambda seat: generation.reusable(seat.cached))
        if 2 * generation.reusable(seat.cached) <= len(seat.cached):
            seat = min(free, key=lambda seat: seat.admitted)
        self._admissions += 1
        seat.generation, seat.admitted = generation, self._admissions
        history = self._runner.slots[seat.slot].history
        seat.position = generation.reused = history.resume(generation.reusable(seat.cached))
        del seat.cached[seat.position :]

    def _read(self, seat: _Seat) -> list[Event]:
        generation, history = seat.generation, self._runner.slots[seat.slot].history
        assert generation is not None
        size = POLITE_CHUNK if any(other.decoding for other in self._seats) else BATCH_SIZES[-1]
        end = min(seat.position + size, len(generation.prompt))
        if history.needs_checkpoints and seat.position < generation.checkpoint < end:
            end = generation.checkpoint
        self._runner.read(generation.prompt[:end], seat.position, generation.sampling, seat.slot)
        if end == generation.checkpoint:
            history.save()
        seat.cached += generation.prompt[seat.position : end]
        seat.position = end
        return [] if seat.reading else [self._take(seat, generation, end)]

    def _take(self, seat: _Seat, generation: Generation, position: int) -> Event:
        try:
            seat.last_token = self._runner.token(position, seat.slot)
        except VkinferError as error:
            seat.generation, seat.cached = None, []  # it may hold NaN
            return generation, error
        piece = generation.push(seat.last_token)
        if generation.finish:
            seat.generation = None
        return generation, piece
