"""The cases of several residual streams: a block's hyper-connection, and the n-grams that are added to them."""

from functools import partial

import numpy as np

from vkinfer.measure.check.formulas import EPSILON, rms_norm, sigmoid, silu
from vkinfer.measure.check.harness import Array, Case, Expectation, Harness, reader, tokens_for
from vkinfer.measure.check.tensors import random_weights
from vkinfer.ops.batch import StepShape
from vkinfer.ops.codebooks import grid_words
from vkinfer.ops.formats import FORMATS, KV_FORMATS
from vkinfer.ops.kv_cache import CacheLayout
from vkinfer.ops.linear import linear
from vkinfer.ops.ngrams import NgramTable, NgramWeights, add_ngrams, embed_ngrams
from vkinfer.ops.norm import Norm
from vkinfer.ops.streams import Mixer, connect, spread


def hyper_connection(
    formats: tuple[str, str, str], streams: int, width: int, rank: int, count: int, harness: Harness
) -> Expectation:
    """A linear layer between the streams. `formats` are those of the mixer's down, inject and up matrices."""
    rng, used, wide = np.random.default_rng(0), tokens_for(count), streams * width
    sizes = zip((*formats, "F16"), (rank, streams, wide, width), (wide, wide, rank, width), strict=True)
    tensors, (down, inject, up, layer) = zip(
        *(random_weights(*each, seed) for seed, each in enumerate(sizes)), strict=True
    )
    x = rng.normal(size=(used, streams, width)) * np.geomspace(0.05, 0.5, streams)[:, None]
    gains = rng.uniform(0.5, 1.5, (streams, width)) * streams / np.sqrt(wide * rank)  # so that no gate saturates

    norm, stacked = Norm(harness.put(gains, np.float32), EPSILON), harness.loader.stacked
    mixer, matrix = Mixer(streams, norm, stacked(*tensors[:2]), stacked(tensors[2])), stacked(tensors[3])
    step, rows = harness.step(count, used, decodes=count <= 16), harness.rows(x.reshape(used, -1), count)
    connect(step, rows, mixer, lambda step, mixed, into: linear(step, "block", mixed, matrix, into))

    normalized = (rms_norm(x) * gains).reshape(used, -1)
    gates = sigmoid(silu(normalized @ down.T / streams) @ up.T)
    result = (gates * normalized).reshape(x.shape).mean(axis=1) @ layer.T
    added = 2 * sigmoid(normalized @ inject.T / streams)[..., None] * result[:, None]
    read, flat = reader(rows, used), x.reshape(used, -1)
    return Expectation(step.stages, lambda: read() - flat, added.reshape(used, -1), multiplications=3)


def _spread(harness: Harness) -> Expectation:
    x, step = np.random.default_rng(0).normal(size=(3, 96)), harness.step(4, 3)
    return Expectation(step.stages, reader(spread(step, harness.rows(x, 4), 3), 3), np.tile(x, 3))


def ngram_embeddings(format: str, width: int, harness: Harness) -> Expectation:
    """The rows of a bigram's two heads, whose multipliers leave a token as it is."""
    (tensor, values), tokens, kind = random_weights(format, 12, width), [3, 11, 6], FORMATS[format]
    codebook = harness.loader.array(grid_words(format)) if kind.has_codebook else None
    ranges = np.array([1, 0]), np.array([[0, 5]]), np.array([[5, 7]])
    table = NgramTable(tensor.data.reshape(12, -1), kind, 2 * width, *ranges, 0, codebook)
    chunk = harness.kept(4).chunk(0, tokens)
    step = harness.batch(StepShape(4, prompts=1), [chunk], ngram_bytes=table.token_bytes)
    table.look_up([[0, *tokens]], step.part("n-grams").view())
    expected = np.hstack([values[np.mod(tokens, 5)], values[5 + np.mod(tokens, 7)]])
    return Expectation(step.stages, reader(embed_ngrams(step, table), len(tokens)), expected)


def ngram_memory(streams: int, width: int, taps: int, dilation: int, count: int, harness: Harness) -> Expectation:
    """A step of `count` rows, after a prompt that is shorter than the convolution's reach."""
    rng, start, used = np.random.default_rng(0), 5, tokens_for(count)
    end, wide, layout = start + used, streams * width, CacheLayout(KV_FORMATS["f16"], state=64)
    (x, keys), values = rng.normal(size=(2, end, streams, width)), rng.normal(size=(end, 1, width))
    gains, filters = rng.uniform(0.5, 1.5, (3, streams, width)), rng.normal(size=(wide, taps))

    key_norm, query_norm, value_norm = (Norm(harness.put(each, np.float32), EPSILON) for each in gains)
    offset, kept = layout.recurrent_state(4 * wide * (taps - 1) * dilation), harness.kept(end, layout)
    weights = NgramWeights(key_norm, query_norm, value_norm, harness.put(filters, np.float32), taps, dilation, offset)
    projections, flat = np.concatenate([keys, values], axis=1).reshape(end, -1), x.reshape(end, -1)
    earlier, step = harness.alone(32, kept.chunk(0, start)), harness.alone(count, kept.chunk(start, used))
    add_ngrams(earlier, harness.rows(projections[:start], 32), weights, harness.rows(flat[:start], 32))
    add_ngrams(step, harness.rows(projections[start:], count), weights, rows := harness.rows(flat[start:], count))

    agreement = (rms_norm(keys) * gains[0] * rms_norm(x) * gains[1]).sum(axis=-1, keepdims=True) / np.sqrt(width)
    gated = sigmoid(np.sign(agreement) * np.sqrt(np.abs(agreement))) * values
    padded: Array = np.pad((rms_norm(gated) * gains[2]).reshape(end, -1), [((taps - 1) * dilation, 0), (0, 0)])
    convolved = np.sum([padded[tap * dilation :][:end] * filters[:, tap] for tap in range(taps)], axis=0)
    expected = flat + gated.reshape(end, -1) + silu(convolved)
    return Expectation(step.stages, reader(rows, used), expected[start:], earlier=earlier.stages)


_PHASES = {"decode": 1, "prefill": 32}

CASES = (
    *(
        Case("streams", phase, partial(hyper_connection, ("F16", "F16", "F16"), 4, 128, 96, count))
        for phase, count in _PHASES.items()
    ),
    Case("streams", "first copies", _spread),
    Case("n-grams", "embeddings", partial(ngram_embeddings, "F16", 64)),
    *(Case("n-grams", phase, partial(ngram_memory, 4, 64, 4, 3, count)) for phase, count in _PHASES.items()),
)
