"""Attention, RoPE and the KV cache against NumPy in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rig import error, open_rig, read
from vkinfer.ops.attention import attend
from vkinfer.ops.attention_tiles import FragmentTile, ScalarTile
from vkinfer.ops.batch import PAGE, StepShape, plan_splits
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.fragments import pair_order
from vkinfer.ops.heads import Preparation, Rope
from vkinfer.ops.kv_cache import CacheLayout, Heads
from vkinfer.ops.norm import Norm

FLOATS, HALVES = 1e-5, 2e-3
ROUNDING = {"f16": 5e-4, "bf16": 4e-3, "q8_0": 1e-2, "q4_0": 0.15}  # of a vector: 11 and 8 bits, 255 and 15 steps


def force(rig, choose, decodes=False):
    """Prompts get the tile `choose(problem)`, and so do single rows if `decodes`."""
    default = rig.workspace.tile
    rig.workspace.tile = lambda problem: choose(problem) if decodes or problem.tokens > 1 else default(problem)


def in_floats():
    """A rig whose default tiles are scalar, and never the f16 variant."""
    return open_rig(["fp16"])


def new_cache(heads, kv_type):
    """It is the second layer in its pages."""
    layout = CacheLayout(KV_FORMATS[kv_type])
    layout.kv_cache(heads)
    return layout, layout.kv_cache(heads)


def cached(cache, kept, positions):
    """The keys and the values, each as [position, head, size], from the layout that `attention.slang` describes."""
    pages, shape = kept.window_pages if cache.heads.window else kept.pages, (2, cache.heads.kv_count, PAGE, -1)
    rows = [pages[at // PAGE].view()[cache.offset :].reshape(shape)[:, :, at % PAGE] for at in positions]
    return [decoded(cache, part.copy()) for part in np.stack(rows, axis=2)]


def decoded(cache, rows, dtype=np.float64):
    """From the formats that `kv.slang` describes. Codes are multiplied by their scales in that type."""
    bits, dims = cache.format.bits, cache.dims
    if cache.format.narrow_float == "Half":
        values = rows.view(np.float16)
    elif cache.format.narrow_float == "BFloat":
        values = (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        words = rows[..., : dims * bits // 8].reshape(*rows.shape[:2], -1, 4)[..., [0, 2, 1, 3]]
        quads = words if bits == 8 else np.concatenate([words & 15, words >> 4], axis=-1)
        codes = quads.reshape(*rows.shape[:2], dims)
        scales = rows[..., dims * bits // 8 :].copy().view(np.float32)[..., : dims // 32]
        values = (codes - 2.0 ** (bits - 1)).astype(dtype) * np.repeat(scales, 32, axis=-1).astype(dtype)
    return values[..., : cache.heads.size].astype(np.float64).transpose(1, 0, 2)


def reference(queries, keys, values, back, window, sinks=-np.inf, softcap=0):
    """`back` is how far each key is behind each query."""
    keys, values = (np.repeat(array, queries.shape[1] // array.shape[1], axis=1) for array in (keys, values))
    scores = np.einsum("thd,khd->thk", queries, keys) / np.sqrt(queries.shape[-1])
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    weights = np.exp(np.where((back >= 0) & (back < (window or np.inf)), scores.swapaxes(0, 1), -np.inf)).swapaxes(0, 1)
    return np.einsum("thk,khd->thd", weights, values) / (weights.sum(axis=-1) + np.exp(sinks))[..., None]


def fill(rig, cache, kept, projections, start=0, preparation=None):
    step = rig.alone(len(projections) + 1, kept.chunk(start, len(projections)))
    attend(step, rig.rows(projections, len(projections) + 1), preparation or Preparation(), cache, 1.0)
    rig.run(step.stages[:1])


def check_batch(rig, heads, kv_type, shape, spans, tolerance, causal=True, softcap=0):
    """Attends for a batch with a sequence for each (start, tokens). From `start` on, its pages hold NaN beforehand."""
    layout, cache = new_cache(heads, kv_type)
    sequences = []
    for seed, (start, tokens) in enumerate(spans):
        # Halves from the start: a compiler may skip the rounding of a new key that it never loads back.
        size = (start + tokens, heads.count + 2 * heads.kv_count, heads.size)
        all_heads = np.random.default_rng(seed).normal(size=size).astype(np.float16).astype(np.float32)
        all_heads[:, : heads.count] *= 2
        oldest = max(0, start - heads.window) // PAGE * PAGE if heads.window else 0  # earlier pages have no address
        kept = rig.kept(start + tokens, layout, oldest)
        for first in range(oldest, start, 500):
            rows = all_heads[first : min(first + 500, start)]
            fill(rig, cache, kept, rows.reshape(len(rows), -1), first)
        sequences.append((all_heads, kept, np.arange(oldest, start + tokens), start))

    chunks = [kept.chunk(start, len(all_heads) - start) for all_heads, kept, _, start in sequences]
    step = rig.batch(
        shape, chunks, min(shape.decodes, next((i for i, (_, n) in enumerate(spans) if n > 1), len(spans)))
    )
    projections = np.concatenate([all_heads[start:] for all_heads, _, _, start in sequences])
    rows = rig.rows(projections.reshape(len(projections), -1), shape.rows)
    output = attend(step, rows, Preparation(), cache, heads.size**-0.5, causal=causal, softcap=softcap)
    rig.run(step.stages)

    expected = []
    for all_heads, kept, held, start in sequences:
        keys, values = cached(cache, kept, held)
        assert error(np.concatenate([keys, values], axis=1), all_heads[held, heads.count :]) < ROUNDING[kv_type]
        back = np.arange(start, len(all_heads))[:, None] - held
        queries, back = all_heads[start:, : heads.count], back if causal else abs(back)
        mixed = reference(queries, keys, values, back, heads.window, softcap=softcap)
        expected += list(mixed.reshape(len(mixed), -1))
    assert error(read(output)[: len(expected)], np.array(expected)) < tolerance, "attention is wrong"
    assert np.isnan(read(output)[len(expected) :]).all(), "rows past the batch were written"


def check(rig, heads, kv_type, batches, tolerance, count=1):
    """Each (start, tokens) in a step of its own."""
    shape = StepShape(1, decodes=1, deep=True) if count == 1 else StepShape(count, prompts=1)
    for span in batches:
        check_batch(rig, heads, kv_type, shape, [span], tolerance)


DECODE = [(0, 1), (5, 1), (127, 1), (128, 1), (149, 1), (100, 1)]
PREFILL = [(0, 20), (130, 20), (125, 7), (149, 1)]


@pytest.mark.parametrize("kv_type", KV_FORMATS)
def test_every_kv_format(kv_type):
    with in_floats() as rig:
        rig.force(ScalarTile(64, 8, 4, splits=4))
        check(rig, Heads(6, 2, 64), kv_type, DECODE, FLOATS)


@pytest.mark.parametrize("size", [80, 100, 128, 256, 512])
@pytest.mark.parametrize(("batches", "count"), [(DECODE, 1), (PREFILL, 20)], ids=["decode", "prefill"])
@pytest.mark.slow
def test_head_sizes_with_the_default_tiles(size, batches, count):
    with in_floats() as rig:
        check(rig, Heads(4, 2, size), "f16", batches, FLOATS, count)


@pytest.mark.parametrize(
    ("heads", "tile", "batches", "count", "disabled"),
    [
        (Heads(7, 1, 64, window=37), ScalarTile(64, 4, 2, splits=3), DECODE, 1, []),
        (Heads(3, 3, 64, window=9), ScalarTile(64, 8, 8, sets=8), PREFILL, 20, []),
        (Heads(4, 1, 128), ScalarTile(64, 16, 2, sets=2), PREFILL, 20, []),
        (Heads(4, 2, 64), ScalarTile(32, 8, 2, splits=4, ahead=True), DECODE, 1, ["subgroups"]),
    ],
    ids=["window-decode", "window-prefill", "sets-and-streams", "no-subgroups"],
)
def test_scalar_tiles(heads, tile, batches, count, disabled):
    with open_rig(disabled) as rig:
        rig.force(tile)
        check(rig, heads, "q8_0" if disabled else "f16", batches, FLOATS, count)


@pytest.mark.parametrize(
    ("batches", "count"), [([(548, 1), (549, 1), (1200, 1)], 1), ([(540, 20)], 20)], ids=["decode", "prefill"]
)
def test_a_window_touches_no_page_that_it_has_left(batches, count):
    with in_floats() as rig:
        check(rig, Heads(2, 1, 32, window=37), "f16", batches, FLOATS, count)


def test_a_long_context_is_split():
    with in_floats() as rig:
        check(rig, Heads(4, 1, 64), "f16", [(4999, 1), (700, 1)], FLOATS)


@pytest.mark.parametrize(
    ("heads", "kv_type", "keys"),
    [
        (Heads(6, 2, 32), "f16", 32),
        (Heads(2, 2, 40, window=25), "f16", 16),
        (Heads(2, 1, 32), "q8_0", 16),
        (Heads(2, 1, 96), "q8_0", 16),  # long quantized keys are loaded earlier
    ],
    ids=str,
)
def test_in_registers(heads, kv_type, keys):
    with open_rig(needs="fragments") as rig:
        rig.force(FragmentTile(2, keys, 32))
        check(rig, heads, kv_type, PREFILL, HALVES, 20)


@pytest.mark.parametrize("size", [64, 80, 128, 176, 256, 512])
@pytest.mark.parametrize("kv_type", ["f16", "q4_0"])
def test_in_registers_with_the_default_tiles(size, kv_type):
    with open_rig(needs="fragments") as rig:
        if "EMULATED" in rig.workspace.fragments:
            pytest.skip("tiles of this size take minutes to compile in emulation")
        check(rig, Heads(8, 2, size), kv_type, [(0, 150), (300, 200), (499, 1)], HALVES, 200)


MIXED = StepShape(64, decodes=4, prompts=3, deep=True), [(700, 1), (0, 1), (300, 1), (120, 21), (0, 2), (7, 30)]
RAGGED = {
    "decodes": (StepShape(4, decodes=4), [(200, 1), (0, 1), (128, 1)]),
    "deep decodes": (StepShape(4, decodes=4, deep=True), [(3, 1), (2500, 1), (600, 1), (0, 1)]),
    "decodes and prompts": MIXED,
    "prompts": (MIXED[0], [(5, 33), (140, 9)]),
    "drafts": (StepShape(16), [(120, 13)]),
    "deep drafts": (StepShape(16, deep=True), [(1020, 6)]),
}


@pytest.mark.parametrize("window", [0, 150])
@pytest.mark.parametrize("name", RAGGED)
def test_a_ragged_batch(name, window):
    with in_floats() as rig:
        check_batch(rig, Heads(6, 2, 32, window), "f16", *RAGGED[name], FLOATS)


@pytest.mark.parametrize("window", [0, 150])
def test_a_ragged_batch_in_registers(window):
    with open_rig(needs="fragments") as rig:
        force(rig, lambda problem: FragmentTile(2, 16, 32))
        check_batch(rig, Heads(6, 2, 32, window), "f16", *MIXED, HALVES)


@pytest.mark.parametrize(
    ("needs", "tile", "tolerance"),
    [
        (None, None, FLOATS),
        (None, ScalarTile(32, 4, 2, sets=8).varied(strided=True, rolled=True), FLOATS),
        ("fragments", FragmentTile(2, 16, 32), HALVES),
    ],
    ids=["scalar", "rolled", "in registers"],
)
def test_scores_are_capped_before_they_are_masked(needs, tile, tolerance):
    with open_rig([] if needs else ["fp16"], needs=needs) as rig:
        if tile:
            force(rig, lambda problem: tile)
        check_batch(rig, Heads(6, 2, 32, window=150), "f16", *MIXED, tolerance, softcap=1.5)


def test_a_turn_of_keys_may_span_several_pages():
    with in_floats() as rig:
        rig.force(ScalarTile(256, 4, 1, splits=2))
        check(rig, Heads(2, 1, 32, window=300), "f16", [(700, 1), (3, 1)], FLOATS)


def test_attention_both_ways_stays_within_each_chunk():
    with in_floats() as rig:
        check_batch(rig, Heads(6, 2, 32), "f16", StepShape(64, prompts=2), [(0, 37), (0, 9)], FLOATS, causal=False)
        check_batch(rig, Heads(6, 2, 32, 11), "f16", StepShape(64, prompts=2), [(0, 37), (0, 9)], FLOATS, causal=False)


def test_the_dispatches_do_not_grow_with_the_sequences():
    with in_floats() as rig:
        layout, cache = new_cache(Heads(2, 1, 32), "f16")
        counts = []
        for most in (4, 256):
            step = rig.batch(StepShape(512, most, 4, most, deep=True), [rig.kept(1, layout).chunk(0, 1)], 1)
            attend(step, rig.blank(512, 128), Preparation(), cache, 1.0)
            counts.append(sum(len(stage.commands) for stage in step.stages))
    assert counts == [4, 4]


@settings(max_examples=100, derandomize=True, database=None)
@given(st.lists(st.integers(1, 100_000), min_size=1, max_size=40), st.integers(16, 70))
def test_splits_cover_each_row_and_fit_their_lists(lengths, spare):
    splits = plan_splits(lengths, spare)
    assert len(splits) <= len(lengths) + spare
    assert len({row for row, _, count, _ in splits if count > 1}) <= spare // 2
    assert sorted(first + index for _, index, _, first in splits) == list(range(len(splits)))
    for row in range(len(lengths)):
        own = [split for split in splits if split[0] == row]
        assert [index for _, index, _, _ in own] == list(range(own[0][2]))


def normalized(heads, weights=1):
    return heads / np.sqrt((heads**2).mean(axis=-1, keepdims=True) + 0.1) * weights


@pytest.mark.parametrize(
    ("size", "rotary", "kv_type", "tokens", "needs"),
    [(24, 16, "f16", 1, None), (44, 30, "q8_0", 1, None), (44, 30, "bf16", 5, None), (24, 16, "f16", 5, "fragments")],
)
def test_norms_gates_sinks_and_rope_at_far_positions(size, rotary, kv_type, tokens, needs):
    with open_rig(needs=needs) as rig:
        rig.force(FragmentTile(2, 16, 32) if needs else None)
        check_preparation(rig, size, rotary, kv_type, tokens)


def check_preparation(rig, size, rotary, kv_type, tokens):
    rng, heads, start, half = np.random.default_rng(0), Heads(3, 1, size, window=30), 100_100, rotary // 2
    raw = rng.normal(
        size=(132 + tokens, 7, size)
    )  # three queries, each with its gates, and a key that is the value too
    positions = np.arange(start - 132, start + tokens)  # from the start of a page
    frequencies, sinks, gains = 1e4 ** -(np.arange(half) / half), rng.normal(2, 1, 3), rng.uniform(0.5, 1.5, (2, size))

    def placed(heads, weights):
        """With each pair side by side, as the cache has it."""
        heads = normalized(heads, weights)
        turns = 1.2 * np.exp(1j * positions[:, None, None] * frequencies)
        pairs = (heads[..., :half] + 1j * heads[..., half:rotary]) * turns
        return np.concatenate([np.ascontiguousarray(pairs).view(float), heads[..., rotary:]], axis=-1)

    norms = [Norm(rig.put(weights.astype(np.float32)), 0.1) for weights in gains]
    rope = Rope.load(rig.loader, frequencies, size, split_pairs=True, gain=1.2)
    preparation = Preparation(rope, *norms, normalize_values=True, gated=True, keys_are_values=True)
    layout, cache = new_cache(heads, kv_type)
    kept = rig.kept(start + tokens, layout, start - 132)
    fill(rig, cache, kept, raw[:132].reshape(132, -1), start - 132, preparation)
    step, scores = rig.alone(tokens, kept.chunk(start, tokens)), rig.put((sinks * np.log2(np.e)).astype(np.float32))
    output = attend(step, rig.rows(raw[132:].reshape(tokens, -1)), preparation, cache, size**-0.5, scores)
    rig.run(step.stages)
    ours, (keys, values) = read(output), cached(cache, kept, positions)

    assert error(keys, placed(raw[:, 6:], gains[1])) < ROUNDING[kv_type] + 5e-4  # Vulkan promises 2^-11 for a sine
    assert error(values, normalized(raw[:, 6:])) < ROUNDING[kv_type]
    mixed = reference(placed(raw[:, :6:2], gains[0])[132:], keys, values, positions[132:, None] - positions, 30, sinks)
    assert error(ours, (mixed / (1 + np.exp(-raw[132:, 1:6:2]))).reshape(tokens, -1)) < HALVES


EXTREMES = {
    # The scores of 3,000 keys, and a factor on their values.
    "the largest values": (np.zeros(3000), 65504),
    "small values": (np.zeros(3000), 2e-3),
    "rising scores": (np.linspace(-60, 60, 3000), 1),
    "a first key that dwarfs the rest": (np.r_[18, np.zeros(2999)], np.r_[0, np.full(2999, 1e4)]),
}


def check_extremes(rig, tokens, names):
    """The last rows of a long context whose values all have one sign, so that sums grow as far as they can."""
    heads = Heads(4, 1, 32)
    for scores, factor in map(EXTREMES.get, names):
        (layout, cache), end = new_cache(heads, "f16"), len(scores)
        rows = np.zeros((end, 6, 32))
        rows[:, :4, 0], rows[:, 4, 0] = 32**0.5 * np.log(2), scores / np.log(2)
        rows[:, 5] = np.random.default_rng(0).uniform(0.5, 1.5, (end, 32)).clip(max=1) * np.reshape(factor, (-1, 1))
        kept = rig.kept(end, layout)
        fill(rig, cache, kept, rows[:-tokens].reshape(end - tokens, -1))
        step = rig.alone(tokens, kept.chunk(end - tokens, tokens))
        output = attend(step, rig.rows(rows[-tokens:].reshape(tokens, -1)), Preparation(), cache, 32**-0.5)
        rig.run(step.stages)
        back = np.arange(end - tokens, end)[:, None] - np.arange(end)
        expected = reference(rows[-tokens:, :4], *cached(cache, kept, range(end)), back, 0)
        assert error(read(output), expected.reshape(tokens, -1)) < HALVES


def test_the_probe_recognises_only_orders_that_fit():
    lanes = np.arange(32)[:, None]
    held = lanes // 4 * 16 + lanes % 4 * 2 + np.array([0, 1, 8, 9, 128, 129, 136, 137])
    assert pair_order(held) == 0x3210
    assert pair_order(held[:, [0, 1, 4, 5, 2, 3, 6, 7]]) == 0x3120
    assert pair_order(np.arange(256).reshape(32, 8)) is None
