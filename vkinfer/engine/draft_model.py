"""A small model or a prediction head that drafts for a large model, with a scheduler and a KV cache of its own."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from vkinfer.engine.engine import Engine
from vkinfer.engine.runner import MOST_QUEUED, Queued, Runner, Wish
from vkinfer.engine.scheduler import Batch, NoMemory, Scheduler
from vkinfer.engine.sequence import Sequence, common_prefix
from vkinfer.engine.steps import MOST_DRAFTS, shape_of
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile
from vkinfer.ops.sample import Sampling
from vkinfer.text.vocabulary import Vocabulary

_OVERHEAD = 0.1  # of a decode step: a small model's time goes on dispatches more than on weights


@dataclass
class _Twin:
    """The draft model's side of a sequence."""

    settings: bytes
    sequence: Sequence | None = None
    known: int = 0
    """How many of its tokens were the target's when it last drafted. The rest are that draft."""


class DraftModel:
    """A drafter that runs a second model.

    It samples with the target's settings and seed. Both then get the same noise, and so agree far more often.
    """

    def __init__(self, runner: Runner, target: Runner) -> None:
        self.runner, self._target_vocabulary = runner, target.network.vocabulary
        self.price = draft_price(runner, target)
        self.scheduler = Scheduler(runner.plan.limits, runner.kv)
        self._twins: dict[Sequence, _Twin] = {}

    def add(self, sequence: Sequence, sampling: Sampling) -> None:
        self._twins[sequence] = _Twin(sampling.pack(self.runner.network.vocabulary, len(sequence.tokens)))

    def remove(self, sequence: Sequence) -> None:
        if twin := self._twins.pop(sequence).sequence:
            self.scheduler.remove(twin)

    def offers(self, sequence: Sequence) -> bool:
        return sequence.salt is not None and len(sequence.tokens) < self.runner.plan.ctx

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        twins = {sequence: self._catch_up(sequence, length) for sequence, length in lengths.items()}
        settings = {twin.sequence: twin.settings for twin in self._twins.values() if twin.sequence}
        in_flight: deque[tuple[Queued, list[Sequence]]] = deque()
        while True:
            with suppress(NoMemory):  # then there is no draft
                while len(in_flight) < MOST_QUEUED and (batch := self.scheduler.schedule()):
                    in_flight.append(self._queue(batch, settings))
            if not in_flight:
                break
            queued, drawing = in_flight.popleft()
            self.runner.wait(queued)
            for twin, sampled in zip(drawing, queued.mailboxes.read([0] * len(drawing)), strict=True):
                self.scheduler.receive(twin, sampled.token or 0)

        drafts = {
            sequence: twin.tokens[len(sequence.tokens) :][: lengths[sequence]] for sequence, twin in twins.items()
        }
        return {sequence: _within(draft, self._target_vocabulary) for sequence, draft in drafts.items()}

    def warm_up(self) -> None:
        Engine(self.runner).warm_up()

    def reset(self) -> None:
        self.runner.abandon()
        self.runner.kv.reset()
        self.scheduler, self._twins = Scheduler(self.scheduler.limits, self.runner.kv), {}

    def _catch_up(self, sequence: Sequence, length: int) -> Sequence:
        """Take the wrong part of the twin's last draft back, give it the target's new tokens, and let it go on."""
        twin, vocabulary = self._twins[sequence], self.runner.network.vocabulary
        tokens, news = twin.sequence.tokens if twin.sequence else [], _within(sequence.tokens[twin.known :], vocabulary)
        # A head read its draft with its own hidden states. The model's are better, so it reads even right tokens again.
        right = 0 if self.runner.network.keeps_hidden_states else common_prefix(tokens[twin.known :], news)
        right = min(twin.known + right, len(sequence.tokens) - 1)
        del tokens[twin.known :]
        if twin.sequence and not self.scheduler.rewind(twin.sequence, right):
            self.scheduler.remove(twin.sequence)  # its successor goes on from what the prefix cache has
            twin.sequence = None
        tokens += news
        twin.known = len(tokens)

        if twin.sequence is None:
            twin.sequence = Sequence(tokens, 0, sequence.salt, reproducible=sequence.reproducible, undo=MOST_DRAFTS)
            twin.sequence.target = sequence
            self.scheduler.add(twin.sequence)
        elif len(tokens) - twin.sequence.computed > 2:  # for which a prefill step is quicker
            twin.sequence.prefill_end = len(tokens)
        twin.sequence.limit = min(len(tokens) + length, self.runner.plan.ctx)
        return twin.sequence

    def _queue(self, batch: Batch, settings: Mapping[Sequence, bytes]) -> tuple[Queued, list[Sequence]]:
        """Queues a step of the draft model, and returns it with the sequences that it samples for."""
        works = [*batch.decodes, *batch.prompts]
        wishes = [
            Wish(at, len(work.tokens) - 1, settings[work.sequence]) for at, work in enumerate(works) if work.samples
        ]
        queued = self.runner.queue(batch, self.runner.recorded(shape_of(batch, self.scheduler.limits)), wishes)
        return queued, [work.sequence for work in works if work.samples]


def draft_price(draft: Runner, target: Runner) -> float:
    """An estimate of a draft token's cost, as a share of the target's decode step."""
    cached = sum(plan.expert_cache.bytes for plan in target.plan.segments or [target.plan] if plan.expert_cache)
    return _OVERHEAD + draft.plan.weights / max(target.plan.weights + cached, draft.plan.weights)


def _within(tokens: list[int], vocabulary: int) -> list[int]:
    """Replaces the tokens that are outside a vocabulary.

    Models of one family may pad their vocabulary to different sizes. Any token will do in place of such padding.
    """
    return [token if token < vocabulary else 0 for token in tokens]


def require_same_vocabulary(draft: GgufFile, target: GgufFile) -> None:
    """Refuses a draft model unless each id means the same text to it and to its target, or one leaves it unused."""
    if cause := Vocabulary(draft.metadata).difference_from(Vocabulary(target.metadata)):
        raise VkinferError(
            f"The draft model {draft.path.name} has another vocabulary than {target.path.name}: {cause}. "
            "Choose a smaller model of the same family."
        )
