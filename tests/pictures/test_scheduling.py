"""The scheduler and the prefix cache with pictures, without a device."""

import random

import numpy as np
import pytest

from vkinfer.engine.kv_manager import KvManager
from vkinfer.engine.pages import PagePool
from vkinfer.engine.scheduler import Limits, Scheduler
from vkinfer.engine.sequence import Sequence
from vkinfer.ops.batch import PAGE
from vkinfer.pictures.views import Span, View

VIEWS = [View(np.zeros(0, np.uint8), rows, 20, bytes([index]) * 32) for index, rows in enumerate((1, 6, 6, 12))]


def random_sequence(rng):
    tokens, spans = [1] * rng.choice([1, 40, 200]), []
    for view in rng.choices(VIEWS, k=rng.randrange(4)):
        spans.append(Span(len(tokens), view))
        tokens += [0] * view.tokens + [2] * rng.choice([1, 30])
    return Sequence(tokens, len(tokens) + rng.randrange(1, 9), pictures=tuple(spans))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_each_sequence_reads_only_its_own_pictures_and_whole_ones_are_never_cut(seed, whole):
    """A cell of a page holds a hash of all that led up to it. Pages are few, so sequences are preempted too."""
    rng, limits = random.Random(seed), Limits(24, 256, 64, 3, whole_pictures=whole)
    scheduler = Scheduler(limits, KvManager(PagePool(14, lambda: [{}])))
    waiting, live = [random_sequence(rng) for _ in range(12)], set()

    def cells(sequence):
        shown = {place: span.view for span in sequence.pictures for place in range(span.start, span.end)}
        digest = 0
        return [digest := hash((digest, shown.get(at, token))) for at, token in enumerate(sequence.tokens)]

    while waiting or live:
        if waiting and (not live or rng.random() < 0.4):
            scheduler.add(waiting[-1])
            live.add(waiting.pop())
        batch = scheduler.schedule()
        works = [*batch.decodes, *batch.prompts]
        assert sum(len(work.tokens) for work in works) <= limits.rows
        for source, target in batch.copies:
            target.memory.update(source.memory)
        for sequence, start, tokens, samples in works:
            end, expected = start + len(tokens), cells(sequence)
            assert [sequence.pages[at // PAGE].memory[at % PAGE] for at in range(start)] == expected[:start]
            for at in range(start, end):
                sequence.pages[at // PAGE].memory[at % PAGE] = expected[at]
            assert not whole or all(
                span.end == end for span in sequence.pictures if span.start < end and start < span.end
            )
            if samples:
                scheduler.receive(sequence, 3)
                if len(sequence.tokens) == sequence.limit:
                    scheduler.remove(sequence)
                    live.remove(sequence)
