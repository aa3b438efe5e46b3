"""The GPU sampler against a NumPy one that sorts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rig import open_rig
from vkinfer.errors import VkinferError
from vkinfer.gpu.commands import Copy, Stage
from vkinfer.gpu.program import Program
from vkinfer.ops.sample import NOT_A_NUMBER, PENALTY_WINDOW, RESULT_SLOTS, Sampling, sample

VOCABULARY = 3001


@pytest.fixture(scope="module")
def rig():
    with open_rig() as rig:
        yield rig


def draw(rig, logits, sampling, count=1, history=(0,), reply_start=0, allowed=None):
    """Successive tokens, all from the same logits."""
    step = rig.step(1, start=len(history) - 1, tokens=[*history] + [0] * count)
    original, working = rig.rows(logits[None]), rig.rows(logits[None])
    results = rig.arena.allocate(4 * RESULT_SLOTS)
    packed = sampling.pack(len(logits), reply_start, masked=allowed is not None)
    mask = (
        None if allowed is None else rig.put(np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little"))
    )
    sample(step, working, rig.put(np.frombuffer(packed, np.uint8)), results, mask)
    program = Program(rig.device, [Stage("reset", [Copy(original.buffer, working.buffer)]), *step.stages])
    for _ in range(count):
        program.submit()
    rig.run([])
    program.close()
    tokens, end = step.tokens.view(np.uint32)[len(history) :].tolist(), len(history) + count - 1
    assert step.batch.view(np.uint32).tolist() == [end, 1]
    return [*tokens[:-1], int(results.view(np.uint32)[end % RESULT_SLOTS])]


def probabilities(logits, sampling):
    order = np.argsort(-logits)[: sampling.top_k or None]
    plain = np.exp(logits[order].astype(float) - logits.max())
    before = (np.cumsum(plain) - plain) / plain.sum()
    kept = (before < max(sampling.top_p, 1e-9)) & (plain >= sampling.min_p)
    result = np.zeros(len(logits))
    result[order[kept]] = plain[kept] ** (1 / sampling.temperature)
    return result / result.sum()


def random_logits(seed=0, spread=2.5, size=VOCABULARY):
    return (np.random.default_rng(seed).normal(size=size) * spread).astype(np.float32)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(seed=1),
        Sampling(1.0, 0, 1.0, 0.0, seed=2),
        Sampling(2.0, 5, 1.0, 0.0, seed=3),
        Sampling(1.5, 0, 0.6, 0.0, seed=4),
        Sampling(3.0, 0, 1.0, 0.1, seed=5),
        Sampling(0.5, 300, 0.9, 0.0, seed=6),
    ],
    ids=repr,
)
def test_the_distribution(rig, sampling):
    logits, count = random_logits(), 1500
    expected = probabilities(logits, sampling) * count
    seen = np.bincount(draw(rig, logits, sampling, count), minlength=VOCABULARY)
    assert not seen[expected == 0].any()
    common = expected >= 8
    observed = np.append(seen[common], seen[~common].sum())
    expected = np.append(expected[common], expected[~common].sum()) + 1e-9
    chi_square = ((observed - expected) ** 2 / expected).sum()
    assert chi_square < common.sum() + 4 * np.sqrt(2 * common.sum())


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 99), st.integers(1, 8), st.floats(0, 1), st.sampled_from([0, 0.2, 1]), st.sampled_from([0, -500]))
def test_exactly_the_right_tokens_are_kept(rig, seed, top_k, top_p, min_p, offset):
    logits = random_logits(seed) + np.float32(offset)
    sampling = Sampling(1000.0, top_k, top_p, min_p, seed=seed)  # so hot that each kept token turns up
    assert set(draw(rig, logits, sampling, 90)) == set(np.flatnonzero(probabilities(logits, sampling)))


@pytest.mark.parametrize("size", [5, VOCABULARY, 262_144])
def test_greedy_takes_the_first_of_the_largest(rig, size):
    logits = random_logits(size=size)
    assert draw(rig, logits, Sampling(temperature=0)) == [logits.argmax()]
    logits[-1] = 50
    assert draw(rig, logits, Sampling(temperature=0)) == [size - 1]
    logits[2] = 50
    assert draw(rig, logits, Sampling(temperature=0)) == [2]


def test_top_p_over_a_whole_large_vocabulary(rig):
    logits, sampling = random_logits(size=262_144, spread=1.0), Sampling(1000.0, 0, 0.5, 0.0, seed=0)
    ranks = np.argsort(np.argsort(-logits))[draw(rig, logits, sampling, 12)]
    kept = np.count_nonzero(probabilities(logits, sampling))
    assert kept / 2 < ranks.max() < kept


def test_a_seed_reproduces(rig):
    first, again, other = (draw(rig, random_logits(), Sampling(seed=seed), 30) for seed in (7, 7, 7 + 2**32))
    assert first == again != other


def test_the_repeat_penalty_applies_once_within_its_window(rig):
    logits = np.full(VOCABULARY, -9, np.float32)
    logits[[10, 20, 30, 40]] = 8, 5, 3, -1
    greedy = Sampling(temperature=0, repeat_penalty=2)
    assert draw(rig, logits, greedy, 4, history=[10, 10, 10]) == [20, 10, 10, 10]
    assert draw(rig, logits, greedy, history=[10] + [0] * (PENALTY_WINDOW - 1)) == [20]
    assert draw(rig, logits, greedy, history=[10] + [0] * PENALTY_WINDOW) == [10]
    assert draw(rig, logits - 9, greedy, history=[10]) == [10]  # -1 becomes -2, still above -4
    assert draw(rig, logits - 12, greedy, history=[10]) == [20]  # -4 becomes -8, below -7


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 99), st.floats(-2, 2), st.floats(-2, 2), st.integers(0, 150))
def test_presence_and_frequency_penalties_count_the_whole_reply(rig, seed, presence, frequency, earlier):
    logits = random_logits(seed)
    likeliest = np.argsort(-logits)[:100]
    prompt, reply = likeliest[:2].tolist(), np.random.default_rng(seed).choice(likeliest[1:], earlier).tolist()
    sampling = Sampling(temperature=0, presence_penalty=presence, frequency_penalty=frequency)
    for token in draw(rig, logits, sampling, 12, prompt + reply, reply_start=len(prompt)):
        counts = np.bincount(np.array(reply, int), minlength=VOCABULARY)
        penalized = logits - presence * (counts > 0) - frequency * counts
        assert penalized[token] == pytest.approx(penalized.max(), abs=1e-4)
        reply.append(token)


@pytest.mark.parametrize("tokens", [[VOCABULARY - 1], [0, 31, 32, 1000], range(0, VOCABULARY, 2)])
def test_the_cuts_apply_to_what_a_mask_allows(rig, tokens):
    logits, allowed = random_logits(spread=1.0), np.isin(np.arange(VOCABULARY), tokens)
    left, sampling = np.where(allowed, logits, -1e9), Sampling(1000.0, 6, 0.95, 0.0, seed=0)
    assert draw(rig, logits, Sampling(temperature=0), allowed=allowed) == [left.argmax()]
    assert set(draw(rig, logits, sampling, 90, allowed=allowed)) == set(np.flatnonzero(probabilities(left, sampling)))
    assert allowed[draw(rig, logits, Sampling(1e6, 0, 1.0, 0.0, seed=0), 30, allowed=allowed)].all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_broken_logits_are_reported(rig, value):
    logits = random_logits()
    logits[1234] = value
    assert draw(rig, logits, Sampling(), 2) == [0, NOT_A_NUMBER]


@pytest.mark.parametrize(
    "bad",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": -1}, {"top_p": 1.5}, {"min_p": 2}, {"repeat_penalty": 0}],
)
def test_settings_out_of_range_are_refused(bad):
    with pytest.raises(VkinferError, match=next(iter(bad)).replace("_", "-")):
        Sampling(**bad)
