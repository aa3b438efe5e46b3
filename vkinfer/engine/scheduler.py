"""The scheduler: from the sequences that wait and the pages that are free, to the next batch. It is policy alone.

Sequences join and leave between any two steps, which is continuous batching. Decoding rows come first, and chunks of
prompts fill the rest of a step, as in Sarathi-Serve (https://arxiv.org/abs/2403.02310).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vkinfer.engine.kv_manager import KvManager, Prefix
from vkinfer.engine.pages import Page
from vkinfer.engine.sequence import Sequence, common_prefix
from vkinfer.errors import VkinferError
from vkinfer.ops.batch import LAST_SAMPLED

_DOUBLING_DEPTH = 24_576  # where a token's attention costs as much as its weights, as measured on an 8B model
_LEAST_SHARED = 32  # tokens that are worth waiting for, rather than computing them again


@dataclass(frozen=True)
class Limits:
    parallel: int
    """Sequences that run at once."""
    rows: int
    """The most rows of a step. There is room for `parallel` twice over."""
    busy_rows: int
    """The most rows of a step while sequences are decoding, since each of them waits for the step."""
    prompts: int
    """The most prompts in a step."""
    long_rope_after: int | None = None
    """The length beyond which LongRoPE has other factors, for all of a sequence's positions."""
    whole_pictures: bool = False
    """Whether a picture's tokens see each other, so that one step must have all of them. No picture exceeds `rows`."""
    micro_batches: int = 1
    """How many groups of decoding sequences take turns, so that each of several devices has one to work on."""


class Work(NamedTuple):
    """A sequence's rows in a step."""

    sequence: Sequence
    start: int
    tokens: list[int]
    samples: bool
    """Whether the rows reach the sequence's end, so that the step samples its next token."""


@dataclass(frozen=True)
class Batch:
    copies: list[tuple[Page, Page]]
    """The pages to copy before the step."""
    decodes: list[Work]
    prompts: list[Work]


class NoMemory(VkinferError):
    """Even alone, a sequence gets no pages: another program has taken memory that the plan counted on."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__("The GPU is out of memory for the KV cache. Close other programs that use it, or lower --ctx.")
        self.sequence = sequence


class Scheduler:
    """Decides which sequences get rows in each step.

    It runs ahead of the GPU: what it has scheduled counts as done, and `receive` fills in the tokens later.
    """

    def __init__(self, limits: Limits, kv: KvManager) -> None:
        self.limits, self.kv = limits, kv
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        """The sequences that have a slot and pages, the oldest first."""
        self.preemptions = 0
        self._free_slots = list(range(limits.parallel))[::-1]
        self._scored_last = False
        self._turn = 0
        self._followers: dict[Sequence, tuple[Sequence, int]] = {}  # who waits for whom to compute how many tokens

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def receive(self, sequence: Sequence, token: int) -> None:
        """Gives a sequence the oldest of its pending tokens, which has now been sampled."""
        sequence.tokens.append(token)
        sequence.pending -= 1

    def remove(self, sequence: Sequence, keep: bool = True) -> None:
        """Ends a sequence. What it has computed stays in the prefix cache, unless that isn't to be trusted."""
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            self._followers.pop(sequence, None)
        else:
            self._stop(sequence)
        if not keep:
            self.kv.forget(sequence)

    def schedule(self) -> Batch | None:
        """The next step, or None if there is nothing to do until a queued one has finished."""
        while True:
            for sequence in [each for each in self.running if self._needs_long_rope(each) and not each.long_rope]:
                self._preempt(sequence)
            self.admit()
            rows = dict.fromkeys(self._micro_batch(), 1)
            rows |= self._share_among_prompts(len(rows))
            rows = self._keep_pictures_whole(rows) if self.limits.whole_pictures else rows
            rows = self._scoring_turn(bool(rows)) or rows
            if not rows:
                return None
            if batch := self.advance(rows):
                return batch

    def admit(self) -> None:
        """Starts waiting sequences while there is room.

        First come, first served, except that one which waits for a shared prefix lets others by.
        """
        for sequence in self.waiting[:] if self._free_slots else ():
            if sequence.pending or not self._free_slots:
                return
            if self._awaited(sequence):
                continue
            sequence.long_rope = self._needs_long_rope(sequence)
            prefix = self.kv.find_prefix(sequence)
            if self._follows_a_leader(sequence, prefix):
                continue
            if self.running and not self.kv.has_room(sequence, prefix, self.running):
                return
            if not self.kv.admit(sequence, prefix):
                if self.running:
                    return
                raise NoMemory(sequence)
            sequence.slot = self._free_slots.pop()
            sequence.reused = prefix.length if sequence.reused is None else sequence.reused
            self.waiting.remove(sequence)
            self.running.append(sequence)

    def advance(self, rows: dict[Sequence, int]) -> Batch | None:
        """The batch that gives each of these running sequences that many rows.

        When pages run out, the youngest sequence is preempted, so the oldest always gets on. None if that was all.
        """
        running = set(self.running)
        for sequence, count in rows.items():
            while sequence in running and not self.kv.reserve(sequence, sequence.computed + count):
                if len(running) == 1:
                    raise NoMemory(sequence)
                running.remove(youngest := self.running[-1])
                self._preempt(youngest)
        if not running & rows.keys():
            return None

        batch = Batch(self.kv.copies, [], [])
        self.kv.copies = []
        for sequence, count in rows.items():
            if sequence not in running:
                continue
            start, in_prefill = sequence.computed, sequence.in_prefill
            tokens = sequence.tokens[start : start + count] or [LAST_SAMPLED + sequence.slot]
            sequence.computed += count
            samples = sequence.computed == sequence.length
            sequence.pending += samples
            (batch.prompts if in_prefill else batch.decodes).append(Work(sequence, start, tokens, samples))
            if in_prefill:
                self.kv.publish(sequence)
        return batch

    def draft_room(self) -> dict[Sequence, int]:
        """If the next step is one of decoding alone: its sequences, and how many draft tokens each could take."""
        self.admit()
        room, crossing = {}, self.limits.long_rope_after
        for sequence in self.running:
            end = sequence.limit if sequence.long_rope or crossing is None else min(crossing + 1, sequence.limit)
            room[sequence] = end - len(sequence.tokens) - 1
            if sequence.in_prefill or room[sequence] < 0:
                return {}
        return room

    def propose(self, drafts: dict[Sequence, list[int]]) -> Batch | None:
        """A step that decodes these sequences, each followed by as much of its draft as there is memory for.

        No step may be queued. A draft token counts as computed only once it has been accepted.
        """
        if batch := self.advance(dict.fromkeys(drafts, 1)):
            for sequence, _, tokens, _ in batch.decodes:
                tokens += drafts[sequence][: self.kv.reserve_draft(sequence, len(drafts[sequence]), len(drafts))]
        return batch

    def accept(self, sequence: Sequence) -> None:
        """Accepts a sequence's last token as its draft's, so the step has computed that token and sampled the next."""
        sequence.computed += 1
        sequence.pending += 1
        self.kv.accept_draft_token(sequence)

    def rewind(self, sequence: Sequence, length: int) -> bool:
        """Forget what was computed after that many tokens, if that is possible.

        It isn't for a recurrent state, or for what has been given to the prefix cache.
        """
        if sequence not in self.running or sequence.state or length < sequence.prefill_end:
            return False
        sequence.computed = min(sequence.computed, length)
        return True

    def uncut(self, sequence: Sequence, count: int) -> int:
        """The rows of a chunk that was to have that many, if pictures must stay whole.

        A chunk then has at most one picture, with which it ends. It grows only if it begins with that picture.
        """
        start, spans = sequence.computed, sequence.pictures if self.limits.whole_pictures else ()
        if (span := next((span for span in spans if span.end > start), None)) is None:
            return count
        if span.start <= start or span.end <= start + count:
            return span.end - start
        return min(count, span.start - start)

    def _micro_batch(self) -> list[Sequence]:
        """The sequences that decode in the next step. A group with none yields its turn, unless a prompt can use it."""
        decoding = [each for each in self.running if not each.in_prefill]
        groups = 1 if self._scored_last else self.limits.micro_batches  # scoring would take one group's every turn
        for _ in range(groups):
            self._turn = (self._turn + 1) % groups
            if (group := list(filter(_can_decode, decoding[self._turn :: groups]))) or decoding != self.running:
                break
        return group

    def _keep_pictures_whole(self, rows: dict[Sequence, int]) -> dict[Sequence, int]:
        """The oldest prompt gets what it needs, and the others sit out where that leaves them too little room."""
        if not (prompts := [sequence for sequence in rows if sequence.in_prefill]):
            return rows
        kept, room = {}, self.limits.rows
        for sequence in dict.fromkeys([prompts[0], *rows]):
            if (count := self.uncut(sequence, rows[sequence])) <= room:
                kept[sequence], room = count, room - count
        return kept

    def _scoring_turn(self, others_wait: bool) -> dict[Sequence, int]:
        """The rows of a step for a prompt that is being scored, if it is the turn of one.

        Prompts that need logits for every token take every second step, the oldest first.
        """
        scored = [sequence for sequence in self.running if sequence.scored_rows and sequence.in_prefill]
        self._scored_last = bool(scored) and not (others_wait and self._scored_last)
        if not self._scored_last:
            return {}
        return {scored[0]: min(scored[0].scored_rows, self._chunk_limit(scored[0]))}

    def _share_among_prompts(self, decodes: int) -> dict[Sequence, int]:
        """Divides a step's budget of rows among the prompts.

        Half of the budget goes to the prompts that are nearest their ends, and the rest to the oldest.

        So a short prompt doesn't wait behind a long one, and a long one isn't starved by many short ones.
        """
        if not (prompts := [each for each in self.running if each.in_prefill and not each.scored_rows]):
            return {}
        limits, ends = self.limits, {sequence: sequence.prefill_end for sequence in prompts}
        for leader, shared in filter(None, map(self._awaited, list(self._followers))):
            ends[leader] = min(ends[leader], shared)
        nearest = sorted(prompts, key=lambda sequence: ends[sequence] - sequence.computed)

        budget = float(max(limits.busy_rows - decodes, limits.busy_rows // 2) if decodes else limits.rows)
        dearest = math.inf if decodes else 4  # with nobody waiting, smaller steps would only leave the GPU part idle
        rows, budget = {prompts[0]: 1}, budget - 1
        for order, spared in ((nearest, budget // 2), (prompts, 0)):
            for sequence in order:
                if sequence in rows or len(rows) < limits.prompts:
                    cost = min(1 + sequence.computed // 1024 * 1024 / _DOUBLING_DEPTH, dearest)
                    more = min(self._chunk_limit(sequence) - rows.get(sequence, 0), int((budget - spared) / cost))
                    if more > 0:
                        rows[sequence], budget = rows.get(sequence, 0) + more, budget - more * cost
        return rows

    def _chunk_limit(self, sequence: Sequence) -> int:
        """The most rows that a prompt's next chunk may have.

        A recurrent state can be saved only between steps, so a chunk ends at the next checkpoint.
        """
        ahead = [at for at in sequence.checkpoints if at > sequence.computed] if sequence.state else []
        return min([sequence.prefill_end, *ahead]) - sequence.computed

    def _follows_a_leader(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether a running prompt is about to compute more of this one, which then waits for that."""
        least = prefix.length + _LEAST_SHARED
        if sequence.salt is None or least >= len(sequence.tokens):
            return False
        keys = sequence.keys
        probe, best = keys[prefix.length : least], None
        for leader in self.running:
            alike = (leader.salt, leader.long_rope) == (sequence.salt, sequence.long_rope)
            if alike and leader.in_prefill and leader.keys[prefix.length : least] == probe:
                shared = min(common_prefix(leader.keys, keys), len(keys) - 1)
                if shared >= least and shared > leader.computed:
                    best, least = (leader, shared), shared
                    probe = keys[prefix.length : least]
        if best:
            self._followers[sequence] = best
            best[0].checkpoints.add(best[1])
        return best is not None

    def _awaited(self, sequence: Sequence) -> tuple[Sequence, int] | None:
        """The leader that a sequence still waits for, and the length of what they share."""
        if awaited := self._followers.get(sequence):
            leader, shared = awaited
            if leader.computed < shared and leader.in_prefill:
                return awaited
            del self._followers[sequence]
        return None

    def _needs_long_rope(self, sequence: Sequence) -> bool:
        after = self.limits.long_rope_after
        return after is not None and after < sequence.length < sequence.limit

    def _preempt(self, sequence: Sequence) -> None:
        """Takes a running sequence's pages away, and makes it wait.

        It will be admitted again before any other, and compute what the prefix cache has lost by then.
        """
        self._stop(sequence)
        self.waiting.insert(0, sequence)
        self.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self.kv.publish(sequence)
        self.kv.release(sequence)
        sequence.prefill_end = 0
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)


def _can_decode(sequence: Sequence) -> bool:
    """Whether a sequence can take a decode row. One whose mask isn't ready sits out, rather than stall the others."""
    return sequence.length < sequence.limit and not (sequence.lockstep and sequence.pending)
