"""The cases of sparse attention: the indexer chooses each row's blocks, and attention reads only those."""

from functools import partial

import numpy as np

from vkinfer.measure.check.formulas import EPSILON, rms_norm, softmax
from vkinfer.measure.check.harness import Array, Case, Expectation, Harness, reader
from vkinfer.measure.check.tensors import whole_steps
from vkinfer.ops.attention import attend
from vkinfer.ops.batch import StepShape
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.heads import Preparation, Rope
from vkinfer.ops.kv_cache import CacheLayout, Heads
from vkinfer.ops.norm import Norm
from vkinfer.ops.sparse import Indexer, IndexShape, select_blocks

_FREQUENCIES = np.array([0.9, 0.3, 0.04, 0.002])
_MARGIN = 0.003  # of the highest score, between the last block chosen and the next: keys that are halves lose less


def _turned(heads: Array, positions: Array | int) -> Array:
    pairs = len(_FREQUENCIES)
    turned = (heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]) * np.exp(1j * positions * _FREQUENCIES)
    return np.concatenate([turned.real, turned.imag, heads[..., 2 * pairs :]], axis=-1)


def _index(rng: np.random.Generator, index: IndexShape, gains: Array, start: int, end: int) -> tuple[Array, Array]:
    """The indexer's projections for a sequence, and which keys its rows from `start` on see.

    Queries are drawn until rounding can't change their choice. Some are zeros, for which all blocks are equal.
    """
    keys, queries = rng.normal(size=(end, index.size)), np.zeros((end, index.heads, index.size))
    means = keys[: end - end % index.block].reshape(-1, index.block, index.size).mean(axis=1)
    blocks = _turned(rms_norm(means) * gains[1], index.block * np.arange(len(means))[:, None])
    seen = np.arange(start, end)[:, None] >= np.arange(end)
    for place in range(max(start, index.dense_length), end):
        whole = (place + 1) // index.block
        order = np.arange(whole)
        while place % 7 != 3:
            queries[place] = rng.normal(size=queries.shape[1:])
            scores = np.maximum(_turned(rms_norm(queries[place]) * gains[0], place) @ blocks[:whole].T, 0).sum(axis=0)
            order = np.argsort(-scores)
            if scores[order[index.budget - 1]] - scores[order[index.budget]] > _MARGIN * scores.max():
                break
        seen[place - start, : whole * index.block] = np.isin(range(whole), order[: index.budget]).repeat(index.block)
    return np.hstack([queries.reshape(end, -1), keys]), seen


def sparse_attention(
    heads: Heads, index: IndexShape, shape: StepShape, spans: list[tuple[int, int]], harness: Harness
) -> Expectation:
    """Each span is a sequence: how many tokens it has in the cache, and how many in the batch."""
    rng, layout, scale = np.random.default_rng(0), CacheLayout(KV_FORMATS["f16"]), heads.size**-0.5
    cache, gains = layout.kv_cache(heads), rng.uniform(0.5, 1.5, (2, index.size))
    rope = Rope.load(harness.loader, _FREQUENCIES, heads.size, split_pairs=True)
    query_norm, key_norm = (Norm(harness.put(each, np.float32), EPSILON) for each in gains)
    indexer = Indexer(index, rope, query_norm, key_norm, layout.page)
    layout.page += index.page_bytes

    fills, chunks, inputs, expected = [], [], [], []
    for start, used in spans:
        end, kept = start + used, harness.kept(start + used, layout)
        queries = rng.normal(0, 2, (end, heads.count, heads.size))
        keys, values = whole_steps(rng, 128, (2, end, heads.kv_count, heads.size))
        indexed, seen = _index(rng, index, gains, start, end)
        projections = np.hstack([np.concatenate([queries, keys, values], axis=1).reshape(end, -1), indexed])
        if start:
            earlier, rows = harness.alone(start + 1, kept.chunk(0, start)), harness.rows(projections[:start], start + 1)
            select_blocks(earlier, rows, indexer, 0)
            attend(earlier, rows, Preparation(), cache, scale)
            fills += earlier.stages[:2]  # the cache needs no more of that step
        chunks.append(kept.chunk(start, used))
        inputs.append(projections[start:])

        keys, values = (np.repeat(x, heads.count // heads.kv_count, axis=1) for x in (keys, values))
        weights = softmax(np.where(seen, np.einsum("thd,khd->htk", queries[start:], keys) * scale, -np.inf))
        expected.append(np.einsum("htk,khd->thd", weights, values).reshape(used, -1))

    step = harness.batch(shape, chunks, decodes=min(shape.decodes, sum(used == 1 for _, used in spans)))
    rows = harness.rows(np.vstack(inputs), shape.rows)
    selected = select_blocks(step, rows, indexer, max(map(sum, spans)))
    output = attend(step, rows, Preparation(), cache, scale, selected=selected)
    return Expectation(step.stages, reader(output, sum(used for _, used in spans)), np.vstack(expected), earlier=fills)


_BATCHES = {
    "decode": (StepShape(1, decodes=1, deep=True), [(299, 1)]),
    "prefill": (StepShape(32, prompts=1), [(122, 22)]),
}

CASES = tuple(
    Case("sparse attention", name, partial(sparse_attention, Heads(4, 2, 64), IndexShape(4, 64, 4, 8), *batch))
    for name, batch in _BATCHES.items()
)
