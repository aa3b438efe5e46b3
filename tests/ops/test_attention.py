"""Attention, RoPE and the KV cache against NumPy in float64."""

import numpy as np
import pytest

from tests.rig import error, open_rig, read
from vkinfer.ops.attention import FragmentTile, ScalarTile, attend
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.fragments import pair_order
from vkinfer.ops.heads import Preparation, Rope
from vkinfer.ops.kv_cache import Heads, KvCache
from vkinfer.ops.norm import Norm

FLOATS, HALVES = 1e-5, 2e-3
ROUNDING = {"f16": 5e-4, "bf16": 4e-3, "q8_0": 1e-2, "q4_0": 0.15}  # of a vector: 11 and 8 bits, 255 and 15 steps


def cached(cache, buffer, positions):
    """The cache's contents as [position, head, size], decoded from the layout that `kv.slang` describes."""
    rows = buffer.view().reshape(cache.heads.kv_count, cache.capacity, -1)[:, positions % cache.capacity].copy()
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
        values = (codes - 2.0 ** (bits - 1)) * np.repeat(scales, 32, axis=-1)
    return values[..., : cache.heads.size].astype(np.float64).transpose(1, 0, 2)


def reference(queries, keys, values, back, window, sinks=-np.inf):
    """`back` is how far each key is behind each query."""
    keys, values = (np.repeat(array, queries.shape[1] // array.shape[1], axis=1) for array in (keys, values))
    scores = np.einsum("thd,khd->thk", queries, keys) / np.sqrt(queries.shape[-1])
    weights = np.exp(np.where((back >= 0) & (back < (window or np.inf)), scores.swapaxes(0, 1), -np.inf)).swapaxes(0, 1)
    return np.einsum("thk,khd->thd", weights, values) / (weights.sum(axis=-1) + np.exp(sinks))[..., None]


def fill(rig, cache, projections, start=0, preparation=None):
    step = rig.step(len(projections) + 1, len(projections), start)
    attend(step, rig.rows(projections, step.count), preparation or Preparation(), cache, 1.0)
    rig.run(step.stages[:1])


def check(rig, heads, kv_type, batches, tolerance, count=None, length=150):
    """Attends for each (start, tokens). From `start` on, the cache holds NaN beforehand."""
    rng = np.random.default_rng(0)
    # Halves from the start: a compiler may skip the rounding of a new key that it never loads back.
    all_heads = (
        rng.normal(size=(length, heads.count + 2 * heads.kv_count, heads.size)).astype(np.float16).astype(np.float32)
    )
    all_heads[:, : heads.count] *= 2
    projections = all_heads.reshape(length, -1)
    for start, tokens in batches:
        cache = KvCache(rig.allocate, heads, KV_FORMATS[kv_type], length + 3)
        for first in range(0, start, 500):
            fill(rig, cache, projections[first : min(first + 500, start)], first)
        end = start + tokens
        step = rig.step(count or tokens, tokens, start, depth=10_000)
        output = attend(step, rig.rows(projections[start:end], step.count), Preparation(), cache, heads.size**-0.5)
        output.buffer.view()[:] = 0xFF
        rig.run(step.stages)

        held = np.arange(max(0, end - cache.capacity), end)
        keys, values = cached(cache, cache.keys, held), cached(cache, cache.values, held)
        assert error(np.concatenate([keys, values], axis=1), all_heads[held, heads.count :]) < ROUNDING[kv_type]
        back = np.arange(start, end)[:, None] - held
        expected = reference(all_heads[start:end, : heads.count], keys, values, back, heads.window)
        assert error(read(output)[:tokens], expected.reshape(tokens, -1)) < tolerance
        assert np.isnan(read(output)[tokens:]).all(), "rows past the batch were written"


DECODE = [(0, 1), (5, 1), (63, 1), (64, 1), (149, 1), (100, 1)]
PREFILL = [(0, 20), (130, 20), (61, 7), (149, 1)]


@pytest.mark.parametrize("kv_type", KV_FORMATS)
def test_every_kv_format(kv_type):
    with open_rig() as rig:
        rig.force(ScalarTile(64, 8, 4, splits=4))
        check(rig, Heads(6, 2, 64), kv_type, DECODE, FLOATS)


@pytest.mark.parametrize("size", [80, 100, 128, 256, 512])
@pytest.mark.parametrize(("batches", "count"), [(DECODE, 1), (PREFILL, 20)], ids=["decode", "prefill"])
def test_head_sizes_with_the_default_tiles(size, batches, count):
    with open_rig() as rig:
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
    ("batches", "count"), [([(548, 1), (1200, 1)], 1), ([(540, 20)], 20)], ids=["decode", "prefill"]
)
def test_a_window_wraps_around_its_ring(batches, count):
    with open_rig() as rig:
        check(rig, Heads(2, 1, 32, window=37), "f16", batches, FLOATS, count, length=1300)


def test_a_long_context_is_split():
    with open_rig() as rig:
        check(rig, Heads(4, 1, 64), "f16", [(4999, 1), (700, 1)], FLOATS, length=5000)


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
        check(rig, Heads(8, 2, size), kv_type, [(0, 150), (300, 200), (499, 1)], HALVES, 200, length=500)


def normalized(heads, weights=1):
    return heads / np.sqrt((heads**2).mean(axis=-1, keepdims=True) + 0.1) * weights


@pytest.mark.parametrize(
    ("size", "rotary", "kv_type", "tokens", "needs"),
    [(24, 16, "f16", 1, None), (44, 30, "q8_0", 1, None), (44, 30, "bf16", 5, None), (24, 16, "f16", 5, "fragments")],
)
def test_norms_gates_sinks_and_rope_at_far_positions(size, rotary, kv_type, tokens, needs):
    rng, heads, start, half = np.random.default_rng(0), Heads(3, 1, size, window=30), 100_000, rotary // 2
    raw = rng.normal(size=(40 + tokens, 7, size))  # three queries, each with its gates, and a key that is the value too
    positions = np.arange(start - 40, start + tokens)
    frequencies, sinks, gains = 1e4 ** -(np.arange(half) / half), rng.normal(2, 1, 3), rng.uniform(0.5, 1.5, (2, size))

    def placed(heads, weights):
        """With each pair side by side, as the cache has it."""
        heads = normalized(heads, weights)
        turns = 1.2 * np.exp(1j * positions[:, None, None] * frequencies)
        pairs = (heads[..., :half] + 1j * heads[..., half:rotary]) * turns
        return np.concatenate([np.ascontiguousarray(pairs).view(float), heads[..., rotary:]], axis=-1)

    with open_rig(needs=needs) as rig:
        rig.force(FragmentTile(2, 16, 32) if needs else None)
        norms = [Norm(rig.put(weights.astype(np.float32)), 0.1) for weights in gains]
        rope = Rope.load(rig.loader, frequencies, size, split_pairs=True, gain=1.2)
        preparation = Preparation(rope, *norms, normalize_values=True, gated=True, keys_are_values=True)
        cache = KvCache(rig.allocate, heads, KV_FORMATS[kv_type], start + tokens)
        fill(rig, cache, raw[:40].reshape(40, -1), start - 40, preparation)
        step, scores = rig.step(tokens, start=start), rig.put((sinks * np.log2(np.e)).astype(np.float32))
        output = attend(step, rig.rows(raw[40:].reshape(tokens, -1)), preparation, cache, size**-0.5, scores)
        rig.run(step.stages)
        ours, keys, values = read(output), cached(cache, cache.keys, positions), cached(cache, cache.values, positions)

    assert error(keys, placed(raw[:, 6:], gains[1])) < ROUNDING[kv_type] + 5e-4  # Vulkan promises 2^-11 for a sine
    assert error(values, normalized(raw[:, 6:])) < ROUNDING[kv_type]
    mixed = reference(placed(raw[:, :6:2], gains[0])[40:], keys, values, positions[40:, None] - positions, 30, sinks)
    assert error(ours, (mixed / (1 + np.exp(-raw[40:, 1:6:2]))).reshape(tokens, -1)) < HALVES


def test_the_probe_recognises_only_orders_that_fit():
    lanes = np.arange(32)[:, None]
    held = lanes // 4 * 16 + lanes % 4 * 2 + np.array([0, 1, 8, 9, 128, 129, 136, 137])
    assert pair_order(held) == 0x3210
    assert pair_order(held[:, [0, 1, 4, 5, 2, 3, 6, 7]]) == 0x3120
    assert pair_order(np.arange(256).reshape(32, 8)) is None
