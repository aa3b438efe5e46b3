"""A model on a device, driven by token ids: its memory, its recorded steps, and the prefill and decode loops."""

import struct
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from vkinfer.arch import architecture_of
from vkinfer.arch.source import Source
from vkinfer.engine.check.first_use import probed_capabilities
from vkinfer.engine.history import History
from vkinfer.engine.plan import Budget, Survey, plan
from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.files.gguf import GgufFile
from vkinfer.gpu.commands import Stage, Write
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Arena, Buffer, padded_size
from vkinfer.gpu.program import Program, run_once
from vkinfer.gpu.transfer import download
from vkinfer.ops.arithmetic import power_of_two_from
from vkinfer.ops.attention import SHALLOW
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.sample import NOT_A_NUMBER, RESULT_SLOTS, SETTINGS_BYTES, Sampling, sample
from vkinfer.ops.step import LARGEST_BATCH, Rows, Step
from vkinfer.ops.weights import PART_BYTES, Use, WeightLoader
from vkinfer.ops.workspace import Workspace
from vkinfer.progress import Progress, silent

BATCH_SIZES = (1, 32, 128, LARGEST_BATCH)
"""Steps are recorded for these numbers of tokens. Each has its own tiles, and more would mean more to compile."""

MOST_PARALLEL = BATCH_SIZES[1]
STEPS_AHEAD = 2  # queued beyond the token that the host waits for, so that the GPU never waits for the host


@dataclass(frozen=True)
class StepKind:
    """What a step is recorded for."""

    count: int
    depth: int
    every_row: bool = False
    slot: int = 0
    joined: int = 0
    """In a joint step, how many sequences it has a row for."""

    @staticmethod
    def of(count: int, position: int, every_row: bool = False) -> "StepKind":
        depth = SHALLOW // 2
        while 2 * depth <= position:
            depth *= 4
        return StepKind(next(size for size in BATCH_SIZES if size >= count), depth, every_row)


@dataclass(frozen=True)
class Slot:
    """A sequence's own buffers, beside its layers' states."""

    batch: Buffer
    tokens: Buffer
    settings: Buffer
    results: Buffer
    history: History


class Runner:
    def __init__(
        self,
        file: GgufFile,
        ctx: int | None = None,
        device: int | str | None = None,
        kv_type: str = "f16",
        progress: Progress = silent,
        max_memory: int | None = None,
        parallel: int = 1,
    ) -> None:
        if not 1 <= parallel <= MOST_PARALLEL:
            raise VkinferError(f"The number of sequences must be from 1 to {MOST_PARALLEL}, not {parallel}.")
        survey = Survey(file, kv_type, slots=parallel)  # a bad file is refused before Vulkan is even started
        self.progress = progress
        self._programs: dict[StepKind, tuple[Program, Rows]] = {}
        self._spent: deque[tuple[int, Program]] = deque()
        with ExitStack() as resources:
            self.device = resources.enter_context(closing(Device(device, probed_capabilities(device, progress))))
            if (part_bytes := self.device.description.max_allocation) < PART_BYTES:
                survey = Survey(file, kv_type, part_bytes, parallel)
            self.plan = plan(survey, Budget.of(self.device.physical, max_memory), ctx)
            self.ctx, notes = self.plan.ctx, self.plan.notes
            if self.device.capabilities.cpu and device is None:
                name = self.device.description.name
                notes = [f"No GPU was found, so the model runs on the CPU, slowly ({name}).", *notes]
            for note in notes:
                warnings.warn(note, VkinferWarning, stacklevel=2)

            def arena(expected: int, host: bool = False) -> Arena:
                return resources.enter_context(closing(Arena(self.device, host, expected)))

            weights, working = arena(self.plan.weights), arena(self.plan.state)
            host, hosted = arena(self.plan.hosted.total(), host=True), self.plan.hosted.copy()

            def allocate(size: int, use: Use) -> Buffer:
                if hosted[use] > 0:
                    hosted[use] -= padded_size(size)
                    return host.allocate(size)
                return (working if use == Use.STATE else weights).allocate(size)

            loader = WeightLoader(allocate, part_bytes)
            self.network = architecture_of(file)(Source(file, loader, KV_FORMATS[kv_type], self.ctx, parallel))
            self.workspace = Workspace(self.device, working)
            self._batches = working.allocate(8 * (parallel + 1))  # each slot's, then a joint step's
            self.slots = [
                Slot(
                    self._batches.part(8 * index, 8),
                    self.workspace.allocate(4 * (self.ctx + 1), zeroed=parallel > 1),  # the last position samples too
                    self.workspace.allocate(SETTINGS_BYTES, zeroed=parallel > 1),
                    host.allocate(4 * RESULT_SLOTS),
                    History(self.device, host, states),
                )
                for index, states in enumerate(self.network.states)
            ]
            self.history = self.slots[0].history
            self._arenas = weights, working

            loader.upload(self.device, progress)
            file.release()
            resources.callback(self.forget_steps)
            self._resources = resources.pop_all()

    @property
    def device_bytes(self) -> int:
        return sum(arena.size for arena in self._arenas)

    def close(self) -> None:
        self._resources.close()

    def generate(
        self, tokens: Sequence[int], start: int, sampling: Sampling, limit: int, checkpoint: int = 0
    ) -> Iterator[int]:
        """Process `tokens[start:]`, from where `history.resume` left off, then yield `limit` tokens, one or more.

        The loop stays on the GPU: each step samples a token and sets up the next, which is already queued.
        When a token is yielded, the cache holds everything before it. `checkpoint` is a position in `tokens` that a
        later call may want to start from.
        """
        assert start < len(tokens) <= len(tokens) + limit - 1 <= self.ctx
        if start < checkpoint < len(tokens) and self.history.needs_checkpoints:
            self._prefill(tokens[:checkpoint], start, sampling)
            self.history.save()
            start = checkpoint
        self._prefill(tokens, start, sampling)
        if checkpoint == len(tokens):
            self.history.save()
        queued = deque([0])  # the submissions that give the next tokens; the first token is there already
        end = len(tokens) + limit
        for position in range(len(tokens), end):
            while len(queued) <= STEPS_AHEAD and position + len(queued) < end:
                program, _ = self._program(StepKind.of(1, position + len(queued) - 1))
                self.history.advance(position + len(queued))
                queued.append(program.submit())
            self.device.wait(queued.popleft())
            yield self.token(position)

    def token(self, position: int, slot: int = 0) -> int:
        """What a step that has finished sampled for this position."""
        token = int(self.slots[slot].results.view(np.uint32)[position % RESULT_SLOTS])
        if token == NOT_A_NUMBER:
            raise _not_a_number()
        return token

    def read(self, tokens: Sequence[int], start: int, sampling: Sampling, slot: int = 0) -> None:
        """Process `tokens[start:]`, at most a batch, and sample the next token."""
        # A prompt's last token gets the same arithmetic whether or not the rest was cached, so seeds reproduce.
        kind = StepKind.of(max(len(tokens) - start, min(len(tokens), 2)), start)
        program, _ = self._program(replace(kind, slot=slot))
        self.set_batch(tokens[start:], start, sampling, slot)
        program.run()

    def submit_decode(self, positions: dict[int, int]) -> int:
        """Queue one step for these slots, each of which has its last sampled token at that position."""
        kind = replace(StepKind.of(1, max(positions.values())), slot=max(positions))
        if len(positions) > 1:
            joined = min(power_of_two_from(kind.slot + 1), len(self.slots))
            kind = StepKind(MOST_PARALLEL, kind.depth, every_row=True, joined=joined)
        program, _ = self._program(kind)
        # A sequence that sits out has no token, and what is sampled for it lands where nothing is kept.
        batches = [(min(slot.history.end + 1, self.ctx), 0) for slot in self.slots] + [(0, kind.joined)]
        for slot, position in positions.items():
            batches[slot] = position, 1
            self.slots[slot].history.advance(position + 1)
        while len(self._spent) > STEPS_AHEAD + 1:
            self.device.wait(self._spent[0][0])
            self._spent.popleft()[1].close()
        setter = Program(
            self.device, [Stage("set batches", [Write(np.array(batches, np.uint32).tobytes(), self._batches)])]
        )
        self._spent.append((setter.submit(), setter))
        return program.submit()

    def logits(self, tokens: Sequence[int], chunk: int) -> Iterator[NDArray[np.float32]]:
        """From an empty context, the logits of each `chunk` tokens in turn."""
        assert len(tokens) <= self.ctx
        chunk = min(chunk, BATCH_SIZES[-1])
        self.history.resume(0)
        for start in range(0, len(tokens), chunk):
            batch = tokens[start : start + chunk]
            program, rows = self._program(StepKind.of(min(chunk, len(tokens)), start, every_row=True))
            self.set_batch(batch, start)
            program.run()
            logits = download(self.device, rows.buffer.part(0, len(batch) * rows.stride * 4)).view(np.float32)
            logits = logits.reshape(len(batch), rows.stride)[:, : rows.columns]
            if not np.isfinite(logits).all():
                raise _not_a_number()
            yield logits

    def build(self, kind: StepKind) -> tuple[Step, Rows]:
        """A step, and where it leaves the logits."""
        own = self.slots[kind.slot]
        step = Step(self.workspace, own.batch, own.tokens, kind.count, kind.depth, kind.every_row, kind.slot)
        if kind.joined:
            step.batch = self._batches.part(8 * len(self.slots))
            step.sequences = [(slot.batch, slot.tokens) for slot in self.slots[: kind.joined]]
        logits = self.network.forward(step)

        def choose(one: Step) -> Rows:
            sample(one, one.own(logits), self.slots[one.slot].settings, self.slots[one.slot].results)
            return one.own(logits)

        if kind.joined or not kind.every_row:
            step.each_sequence(choose)
        return step, logits

    def set_batch(self, batch: Sequence[int], start: int, sampling: Sampling | None = None, slot: int = 0) -> None:
        own = self.slots[slot]
        writes = [
            Write(struct.pack("II", start, len(batch)), own.batch),
            Write(np.array(batch, np.uint32).tobytes(), own.tokens.part(4 * start)),
        ]
        own.history.advance(start + len(batch))
        if sampling:
            writes.append(Write(sampling.pack(self.network.vocabulary), own.settings))
        run_once(self.device, [Stage("set batch", writes)])

    def forget_steps(self) -> None:
        """Record every step anew when it is next needed."""
        self.device.finish()
        while self._spent:
            self._spent.pop()[1].close()
        while self._programs:
            self._programs.popitem()[1][0].close()

    def _prefill(self, tokens: Sequence[int], start: int, sampling: Sampling) -> None:
        size, total = BATCH_SIZES[-1], len(tokens) - start
        progress = self.progress if total > size or self.device.capabilities.cpu else silent
        for first in range(start, len(tokens), size):
            progress("Reading the prompt", first - start, total)
            self.read(tokens[: first + size], first, sampling)
        progress("Reading the prompt", total, total)

    def _program(self, kind: StepKind) -> tuple[Program, Rows]:
        if kind not in self._programs:
            step, logits = self.build(kind)
            self._programs[kind] = Program(self.device, step.stages, self.progress), logits
        return self._programs[kind]


def _not_a_number() -> VkinferError:
    return VkinferError(
        "The model computed NaN or infinity. Its file may be damaged; if it isn't, try --kv-type bf16, "
        "which holds larger values."
    )
