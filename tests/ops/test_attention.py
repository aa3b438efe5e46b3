"""Attention, RoPE and the KV cache against NumPy in float64."""

import numpy as np
import pytest

from tests.rig import error, open_rig, random_tensor, read
from vkinfer.ops.attention import FragmentTile, ScalarTile, attend
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.fragments import pair_order
from vkinfer.ops.kv_cache import Heads, KvCache, project, turns, write_cache

FLOATS, HALVES = 1e-5, 2e-3
ROUNDING = {"f16": 5e-4, "bf16": 4e-3, "q8_0": 1e-2, "q4_0": 0.15}  # of a vector: 11 and 8 bits, 255 and 15 steps


def cached(cache, buffer, length):
    """The cache's contents as [position, head, size], decoded from the layout that `kv.slang` describes."""
    rows = buffer.view().reshape(cache.heads.kv_count, cache.capacity, -1)[:, :length].copy()
    bits, dims = cache.format.bits, cache.dims
    if cache.format.narrow_float == "Half":
        values = rows.view(np.float16)
    elif cache.format.narrow_float == "BFloat":
        values = (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        codes = rows[..., : dims * bits // 8]
        if bits == 4:
            words = codes.reshape(*codes.shape[:2], -1, 4)
            codes = np.concatenate([words & 15, words >> 4], axis=-1).reshape(*codes.shape[:2], dims)
        scales = rows[..., dims * bits // 8 :].copy().view(np.float32)[..., : dims // 32]
        values = (codes - 2.0 ** (bits - 1)) * np.repeat(scales, 32, axis=-1)
    return values[..., : cache.heads.size].astype(np.float64).transpose(1, 0, 2)


def padded(values, dims):
    return np.pad(values, [(0, 0), (0, 0), (0, dims - values.shape[-1])]).astype(np.float32)


def reference(queries, keys, values, start, window):
    keys, values = (np.repeat(array, queries.shape[1] // array.shape[1], axis=1) for array in (keys, values))
    scores = np.einsum("thd,khd->htk", queries, keys) / np.sqrt(queries.shape[-1])
    back = start + np.arange(len(queries))[:, None] - np.arange(len(keys))
    scores = np.where((back >= 0) & (back < (window or np.inf)), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.einsum("htk,khd->thd", weights / weights.sum(axis=-1, keepdims=True), values).reshape(len(queries), -1)


def check(rig, heads, kv_type, batches, tolerance, count=None, length=150):
    """Fills a cache, and attends for each (start, tokens). The cache's spare positions hold NaN."""
    rng = np.random.default_rng(0)
    cache = KvCache.allocate(rig.workspace, heads, KV_FORMATS[kv_type], length + 3)
    both = rng.normal(size=(length, 2 * heads.kv_count, heads.size))
    step = rig.step(length + 1, length)
    write_cache(step, rig.put(padded(np.concatenate([both, both[:1]]), cache.dims)), cache)
    rig.run(step.stages)
    keys, values = cached(cache, cache.keys, length), cached(cache, cache.values, length)
    assert error(np.concatenate([keys, values], axis=1), both) < ROUNDING[kv_type]

    for start, tokens in batches:
        queries = rng.normal(size=(count or tokens, heads.count, heads.size)) * 2
        step = rig.step(count or tokens, tokens, start, depth=10_000)
        output = attend(step, rig.put(padded(queries, cache.dims)), cache, heads.size**-0.5)
        output.buffer.view()[:] = 0xFF
        rig.run(step.stages)
        assert error(read(output)[:tokens], reference(queries[:tokens], keys, values, start, heads.window)) < tolerance
        assert np.isnan(read(output)[tokens:]).all(), "rows past the batch were written"


DECODE = [(0, 1), (5, 1), (63, 1), (64, 1), (149, 1), (100, 1)]
PREFILL = [(0, 20), (130, 20), (61, 7), (149, 1)]


@pytest.mark.parametrize("kv_type", KV_FORMATS)
def test_every_kv_format(kv_type):
    with open_rig() as rig:
        rig.force(ScalarTile(64, 8, 4, splits=4))
        check(rig, Heads(6, 2, 64), kv_type, DECODE, FLOATS)


@pytest.mark.parametrize("size", [32, 80, 100, 128, 256, 512])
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


def test_a_long_context_is_split():
    with open_rig() as rig:
        check(rig, Heads(4, 1, 64), "f16", [(4999, 1), (700, 1), (4999, 1)], FLOATS, length=5000)


@pytest.mark.parametrize(
    ("heads", "kv_type", "keys"),
    [(Heads(6, 2, 32), "f16", 32), (Heads(2, 2, 40, window=25), "f16", 16), (Heads(2, 1, 32), "q8_0", 16)],
    ids=str,
)
def test_in_registers(heads, kv_type, keys):
    with open_rig(needs="fragments") as rig:
        rig.force(FragmentTile(2, keys))
        check(rig, heads, kv_type, PREFILL, HALVES, 20)


@pytest.mark.parametrize("size", [64, 80, 128, 256])
@pytest.mark.parametrize("kv_type", ["f16", "q4_0"])
def test_in_registers_with_the_default_tiles(size, kv_type):
    with open_rig(needs="fragments") as rig:
        if "EMULATED" in rig.workspace.fragments:
            pytest.skip("tiles of this size take minutes to compile in emulation")
        check(rig, Heads(8, 2, size), kv_type, [(0, 150), (300, 200), (499, 1)], HALVES, 200, length=500)


@pytest.mark.parametrize(("kv_type", "tokens"), [("f16", 1), ("bf16", 5), ("q8_0", 5)])
def test_projection_rotates_far_positions_precisely(kv_type, tokens):
    heads, start = Heads(2, 1, 24), 100_000
    tensor, weights = random_tensor("F32", 4 * 24, 64)
    x = np.random.default_rng(0).normal(size=(tokens, 64)).astype(np.float32)
    frequencies = 10000.0 ** -(np.arange(8) / 8)  # only 16 of the 24 dimensions turn
    with open_rig(disabled=["coopmat"]) as rig:
        cache = KvCache.allocate(rig.workspace, heads, KV_FORMATS[kv_type], start + tokens)
        count = 32 if tokens > 1 else 1
        step, rope = rig.step(count, tokens, start), rig.loader.array(turns(frequencies, 24))
        queries = project(step, rig.rows(x, count), None, rig.loader.stacked(tensor), None, rope, cache)
        rig.run(step.stages)
        queries = queries.view(np.float32).reshape(count, 2, -1)[:tokens].copy()
        keys, values = (cached(cache, buffer, start + tokens)[start:] for buffer in (cache.keys, cache.values))

    plain = (x @ weights.T).reshape(tokens, 4, 24)
    angles = (start + np.arange(tokens))[:, None, None] * np.pad(frequencies, (0, 4))
    rotated = (plain.view(complex) * np.exp(1j * angles)).view(float)
    assert error(queries[..., :24], rotated[:, :2]) < 5e-4  # Vulkan promises 2^-11 for sine and cosine
    assert not queries[..., 24:].any()
    assert error(keys, rotated[:, 2:3]) < ROUNDING[kv_type]
    assert error(values, plain[:, 3:]) < ROUNDING[kv_type]


def test_the_probe_recognises_only_orders_that_fit():
    lanes = np.arange(32)[:, None]
    held = lanes // 4 * 16 + lanes % 4 * 2 + np.array([0, 1, 8, 9, 128, 129, 136, 137])
    assert pair_order(held) == 0x3210
    assert pair_order(held[:, [0, 1, 4, 5, 2, 3, 6, 7]]) == 0x3120
    assert pair_order(np.arange(256).reshape(32, 8)) is None
