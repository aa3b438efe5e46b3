"""The cases that carry state from token to token: attention and the delta net. Each first reads some earlier tokens."""

from collections.abc import Callable
from functools import partial

import numpy as np

from vkinfer.measure.check.formulas import EPSILON, rms_norm, sigmoid, silu, softmax
from vkinfer.measure.check.harness import Case, Expectation, Harness, reader, tokens_for
from vkinfer.measure.check.tensors import whole_steps
from vkinfer.ops.attention import SHALLOW, attend
from vkinfer.ops.attention_tiles import Attention, AttentionTile
from vkinfer.ops.batch import StepShape
from vkinfer.ops.delta_net import DeltaShape, delta_net
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.heads import Preparation, Rope
from vkinfer.ops.kv_cache import CacheLayout, Heads
from vkinfer.ops.norm import Norm
from vkinfer.ops.workspace import Workspace

_PLAIN, _WINDOWED = Heads(4, 2, 64), Heads(4, 1, 128, window=37)
_SLIDING = Heads(4, 2, 64, window=37)
_NARROW = Heads(4, 1, 32)  # even a subgroup of 8 has two streams of keys to merge
_TURNED_KEYS = 2e-3  # what f16 loses of keys that RoPE has turned, by a sine of which Vulkan promises 11 bits


def _attention(
    kv_type: str, heads: Heads, rotary: bool, shape: StepShape, spans: list[tuple[int, int]], harness: Harness
) -> Expectation:
    """Each span is a sequence: how many tokens it has in the cache, and how many in the batch."""
    rng, layout, scale = np.random.default_rng(0), CacheLayout(KV_FORMATS[kv_type]), heads.size**-0.5
    cache, preparation = layout.kv_cache(heads), Preparation()
    frequencies = 1e4 ** -np.linspace(0, 1, heads.size // 2)
    if rotary:
        preparation = Preparation(Rope.load(harness.loader, frequencies, heads.size, split_pairs=False))

    fills, chunks, inputs, expected = [], [], [], []
    for start, used in spans:
        end = start + used
        queries = rng.normal(0, 2, (end, heads.count, heads.size))
        keys, values = whole_steps(rng, 8 if layout.format.bits == 4 else 128, (2, end, heads.kv_count, heads.size))
        projections, kept = np.concatenate([queries, keys, values], axis=1).reshape(end, -1), harness.kept(end, layout)
        earlier = harness.alone(start, kept.chunk(0, start))
        attend(earlier, harness.rows(projections[:start]), preparation, cache, scale)
        fills.append(earlier.stages[0])  # the cache needs no more of that step
        chunks.append(kept.chunk(start, used))
        inputs.append(projections[start:])

        if rotary:
            turns = np.exp(1j * np.arange(end)[:, None, None] * frequencies)
            queries, keys = ((x.view(complex) * turns).view(float) for x in (queries, keys))
        keys, values = (np.repeat(x, heads.count // heads.kv_count, axis=1) for x in (keys, values))
        behind = np.arange(start, end)[:, None] - np.arange(end)
        scores = np.einsum("thd,khd->htk", queries[start:], keys) * scale
        weights = softmax(np.where((behind >= 0) & (behind < (heads.window or end)), scores, -np.inf))
        expected.append(np.einsum("htk,khd->thd", weights, values).reshape(used, -1))

    step = harness.batch(shape, chunks, decodes=sum(used == 1 for _, used in spans))
    output = attend(step, harness.rows(np.vstack(inputs), shape.rows), preparation, cache, scale)
    read = reader(output, sum(used for _, used in spans))
    return Expectation(step.stages, read, np.vstack(expected), rounding=_TURNED_KEYS * rotary, earlier=fills)


def _with_tile(
    choose: Callable[[Attention, Workspace], AttentionTile | None],
    kv_type: str,
    heads: Heads,
    shape: StepShape,
    spans: list[tuple[int, int]],
    harness: Harness,
) -> Expectation | None:
    """One sequence with a kernel that `tune` may choose, whether or not it is the device's default."""
    problem, workspace = Attention(heads, KV_FORMATS[kv_type], shape.rows, False), harness.workspace
    if (tile := choose(problem, workspace)) is None:
        return None
    workspace.tiles[problem] = tile
    expectation = _attention(kv_type, heads, False, shape, spans, harness)
    del workspace.tiles[problem]
    return expectation


def _in_halves(problem: Attention, workspace: Workspace) -> AttentionTile | None:
    tile = problem.scalar(workspace).varied(halves=True, strided=True)
    return tile if problem.can_weigh_halves(workspace.capabilities) else None


def _on_matrices(problem: Attention, workspace: Workspace) -> AttentionTile | None:
    return next(iter(problem.on_matrices(workspace)), None)


def _delta_net(earlier_rows: int, count: int, harness: Harness) -> Expectation:
    """A step of `count` rows, after one of `earlier_rows`."""
    rng, shape, start = np.random.default_rng(0), DeltaShape(1, 2, 128, 128, 4), tokens_for(earlier_rows)
    heads, end = shape.value_heads, start + tokens_for(count)
    inputs, gates = rng.normal(size=(end, shape.channels)), rng.normal(size=(end, heads, shape.value))
    betas, alphas = rng.normal(size=(2, end, heads))
    taps, gains = rng.normal(size=(shape.channels, shape.taps)), rng.uniform(0.5, 1.5, shape.value)
    rates, biases = -rng.uniform(0.1, 1, heads), rng.normal(size=heads)

    projections, layout = np.hstack([inputs, gates.reshape(end, -1), betas, alphas]), CacheLayout(KV_FORMATS["f16"])
    offset, kept = layout.recurrent_state(shape.state_bytes), harness.kept(end, layout)
    weights = harness.put(taps), harness.put(np.stack([rates, biases], axis=1)), Norm(harness.put(gains), EPSILON)
    earlier, step = (
        harness.alone(earlier_rows, kept.chunk(0, start)),
        harness.alone(count, kept.chunk(start, end - start)),
    )
    delta_net(earlier, harness.rows(projections[:start], earlier_rows), shape, offset, *weights)
    output = delta_net(step, harness.rows(projections[start:], count), shape, offset, *weights)

    recent, memory, recalled = np.zeros_like(taps), np.zeros((heads, shape.value, shape.key)), []
    for t in range(end):
        recent = np.column_stack([recent[:, 1:], inputs[t]])
        query, key, *values = silu((recent * taps).sum(axis=1)).reshape(-1, shape.key)
        query, key = query / np.linalg.norm(query), key / np.linalg.norm(key)
        memory *= np.exp(rates * np.logaddexp(0, alphas[t] + biases))[:, None, None]
        memory += (sigmoid(betas[t])[:, None] * (np.array(values) - memory @ key))[..., None] * key
        recalled.append(memory @ query / np.sqrt(shape.key))
    expected = (rms_norm(np.array(recalled)) * gains * silu(gates)).reshape(end, -1)
    return Expectation(step.stages, reader(output, end - start), expected[start:], earlier=earlier.stages)


_DECODE, _PREFILL = (StepShape(1, decodes=1), [(170, 1)]), (StepShape(32, prompts=1), [(120, 22)])
_BATCHES = {
    "deep decode": (StepShape(1, decodes=1, deep=True), [(SHALLOW + 70, 1)]),
    "3 sequences": (StepShape(4, decodes=4), [(70, 1), (130, 1), (9, 1)]),
    "sequences beside prompts": (StepShape(32, 4, 2, deep=True), [(SHALLOW, 1), (9, 1), (120, 13), (5, 11)]),
    "drafts": (StepShape(16), [(120, 11)]),
}

CASES = (
    *(
        Case("attention", f"{kv_type}, {phase}", partial(_attention, kv_type, _PLAIN, False, *batch))
        for kv_type in KV_FORMATS
        for phase, batch in (("decode", _DECODE), ("prefill", _PREFILL))
    ),
    *(
        Case("attention", f"f16, {name}", partial(_attention, "f16", _PLAIN, False, *batch))
        for name, batch in _BATCHES.items()
    ),
    Case("attention", "f16, RoPE, window, decode", partial(_attention, "f16", _WINDOWED, True, *_DECODE)),
    Case(
        "attention",
        "f16, RoPE, window, 512 tokens",
        partial(_attention, "f16", _WINDOWED, True, StepShape(512, prompts=1), [(70, 342)]),
    ),
    Case("attention", "f16 variant, decode", partial(_with_tile, _in_halves, "f16", _NARROW, *_DECODE)),
    Case("attention", "f16 variant, prefill", partial(_with_tile, _in_halves, "f16", _NARROW, *_PREFILL)),
    Case("attention", "f16, window, any matrices", partial(_with_tile, _on_matrices, "f16", _SLIDING, *_PREFILL)),
    Case("attention", "q8_0, any matrices", partial(_with_tile, _on_matrices, "q8_0", _NARROW, *_PREFILL)),
    Case("delta net", "decode", partial(_delta_net, 1, 1)),
    Case("delta net", "prefill", partial(_delta_net, 32, 32)),
    Case("delta net", "decode after prefill", partial(_delta_net, 32, 1)),
)
