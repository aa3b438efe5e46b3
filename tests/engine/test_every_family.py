"""Every tiny model as a server runs it: in a batch, from the prefix cache, with drafts, and within its memory plan."""

import numpy as np
import pytest

from tests.engine.models import DATA, TOLERANCE, fixture, forget, ids, track_blocks
from tests.engine.test_batching import assert_own_logits, endless, serve
from tests.engine.test_drafts import always_draft, load
from vkinfer.engine.drafts import NgramDrafter

CONTEXT = 96

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=sorted(path.stem for path in DATA.glob("*.npz")))
def family(request):
    """The model, its recorded tokens and logits, and the sizes of the allocations that it holds on the device."""
    path, tokens, expected = fixture(request.param)
    with pytest.MonkeyPatch.context() as patch:
        sizes = track_blocks(patch)
        patch.setattr("vkinfer.loading._head_for", lambda *_: None)  # the drafts below are dictated
        with load(path, CONTEXT, parallel=3) as model:
            yield model, tokens, expected, sizes


def assert_recorded_logits(piece, row):
    """The likeliest tokens are as far apart as transformers has them."""
    tokens, values = map(np.array, zip(*piece.logprobs, strict=True))
    assert np.std(values - row[tokens]) <= 2 * TOLERANCE * row.std()


def test_a_batch_and_a_cached_prefix_give_the_logits_of_a_lone_sequence(family, monkeypatch):
    model, tokens, expected, _ = family
    monkeypatch.setattr(NgramDrafter, "offers", lambda *_: False)
    if model.engine.runner.network.context.long_rope:
        pytest.skip("under LongRoPE, the start of a sequence has other logits than it has alone")
    forget(model)
    first = endless(model, tokens[:41], 6, temperature=0, checkpoints=[39])
    others = [endless(model, tokens[start:end], 5, temperature=0) for start, end in ((51, 54), (10, 70))]
    outcomes = serve(model.engine, {others[0]: 0, first: 1, others[1]: 2})
    longer = endless(model, tokens[:75], 3, temperature=0)
    outcomes[longer] = list(model.pieces(longer))

    assert longer.reused >= 39
    assert_recorded_logits(outcomes[first][0], expected[40])
    assert_recorded_logits(outcomes[longer][0], expected[74])
    for generation, pieces in outcomes.items():
        assert_own_logits(model, generation, pieces)


def test_drafts_that_go_wrong_leave_no_trace(family, monkeypatch):
    model, tokens, _, _ = family
    monkeypatch.setattr(NgramDrafter, "offers", lambda *_: False)
    known = tokens[:30] + ids(model.pieces(endless(model, tokens[:30], 12, temperature=0)))

    def one_right(_, lengths):
        return {each: [*known[len(each.tokens) :][:1], 9, 9][:length] for each, length in lengths.items()}

    always_draft(monkeypatch, 3)
    monkeypatch.setattr(NgramDrafter, "offers", lambda *_: True)
    monkeypatch.setattr(NgramDrafter, "draft", one_right)
    generation, speculation = endless(model, tokens[:30], 10, temperature=0, seed=0), model.engine.speculation
    pieces = list(model.pieces(generation))
    assert 0 < speculation.accepted < speculation.drafted
    assert_own_logits(model, generation, pieces)


def test_a_full_context_takes_no_more_memory_than_was_planned(family):
    model, tokens, _, sizes = family
    forget(model)
    generation = endless(model, (tokens * 2)[: CONTEXT - 4], 4, temperature=0)
    assert len(list(model.pieces(generation))) == 4
    plan, layout = model.engine.runner.plan, model.engine.runner.network.layout
    pools = sum(
        count * size for count, size in zip(plan.pools, (layout.page, layout.window_page, layout.state), strict=True)
    )
    assert plan.weights + plan.context <= sum(sizes.values()) <= plan.weights + plan.working + pools
