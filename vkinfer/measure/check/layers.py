"""The cases of the smaller kernels: norms, sampling, and the embedding lookup, which shows every weight format."""

from collections.abc import Callable
from functools import partial

import numpy as np

from vkinfer.gpu.commands import Stage
from vkinfer.measure.check.formulas import EPSILON, rms_norm, softmax
from vkinfer.measure.check.harness import Array, Case, Expectation, Harness, reader
from vkinfer.measure.check.tensors import random_weights
from vkinfer.ops.batch import LAST_SAMPLED, Draw, StepShape
from vkinfer.ops.copies import copy_stage
from vkinfer.ops.embed import embed, note_tokens, output_rows
from vkinfer.ops.formats import FORMATS
from vkinfer.ops.norm import Norm, normalize
from vkinfer.ops.sample import Mailboxes, Sampled, Sampling, sample

_VOCABULARY = 3001


def _norm(layer_norm: bool, harness: Harness) -> Expectation:
    rng, count, columns = np.random.default_rng(0), 3, 600
    x, gains, bias = rng.normal(1, 2, (count, columns)), rng.uniform(0.5, 1.5, columns), rng.normal(size=columns)
    step, y = harness.step(count, count), harness.blank(count, columns)
    normalize(
        step, harness.rows(x, count), Norm(harness.put(gains), EPSILON, harness.put(bias) if layer_norm else None), y
    )
    expected = rms_norm(x - x.mean(axis=1, keepdims=True)) * gains + bias if layer_norm else rms_norm(x) * gains
    return Expectation(step.stages, reader(y, count), expected)


def _embedding(format: str, harness: Harness) -> Expectation:
    """Through the repacking at load. A row is an odd number of blocks, so that most start unaligned."""
    count, columns = 40, 3 * FORMATS[format].block if FORMATS[format].quantized else 77
    tensor, weights = random_weights(format, count, columns)
    step = harness.step(count, range(count)[::-1])
    rows = embed(step, harness.loader.stacked(tensor), name=format)
    return Expectation(step.stages, reader(rows, count), weights[::-1])


def _output_rows(harness: Harness) -> Expectation:
    x, kept = np.random.default_rng(0).normal(size=(9, 200)), harness.kept(5)
    draws = [Draw(0, 3, b"", 0, 0), Draw(1, 4, b"", 0, 0)]
    step = harness.batch(StepShape(32, prompts=2, outputs=4), [kept.chunk(0, 4), kept.chunk(0, 5)], draws=draws)
    return Expectation(step.stages, reader(output_rows(step, harness.rows(x, 32)), 2), x[[3, 8]])


def _noted_tokens(harness: Harness) -> Expectation:
    kept, tokens = harness.kept(12), [7, 300, LAST_SAMPLED, 41]
    step = harness.batch(StepShape(32, prompts=1), [kept.chunk(8, tokens)])
    step.last_sampled.view(np.uint32)[0] = 99
    note_tokens(step)
    return Expectation(step.stages, lambda: kept.pages[0].view(np.uint32)[8:12, None] * 1.0, np.c_[[7.0, 300, 99, 41]])


def _handed_rows(harness: Harness) -> Expectation:
    x, y = np.random.default_rng(0).normal(size=(3, 600)), harness.blank(3, 600)
    return Expectation([copy_stage("hand over", [(harness.rows(x).buffer, y.buffer)])], reader(y, 3), x)


def _greedy(harness: Harness) -> Expectation:
    logits = _logits()
    best, second = np.argsort(-logits)[:2]
    return _draws(harness, logits, Sampling(temperature=0, repeat_penalty=10), best, 1, np.array([second]))


def _filters(harness: Harness) -> Expectation:
    """So hot that each token that is kept turns up."""
    logits, sampling = _logits(), Sampling(1000, top_k=8, top_p=0.7, min_p=0.05, seed=1)
    best = np.argsort(-logits)[: sampling.top_k]
    shares = softmax(logits[best])
    kept = (np.cumsum(shares) - shares < sampling.top_p) & (shares >= sampling.min_p * shares[0])
    return _draws(harness, logits, sampling, 0, 90, best[kept])


def _logits() -> Array:
    return np.random.default_rng(0).normal(0, 2.5, _VOCABULARY)


def _logprobs(harness: Harness) -> Expectation:
    logits, count = _logits(), 5
    stages, read = _draw(harness, logits, Sampling(temperature=0), 0, 1, count)
    best = np.argsort(-logits)[[0, *range(count - 1)]]
    return Expectation(stages, lambda: np.array(read()[0].logprobs).T, np.array([best, np.log(softmax(logits))[best]]))


def _draws(
    harness: Harness, logits: Array, sampling: Sampling, previous: int, count: int, expected: Array
) -> Expectation:
    """Compares the set of tokens that `count` draws give after the `previous` one."""
    stages, read = _draw(harness, logits, sampling, previous, count, 0)

    def marked(tokens: Array) -> Array:
        return np.isin(np.arange(_VOCABULARY), tokens).astype(float)

    return Expectation(stages, lambda: marked(np.array([drawn.token or 0 for drawn in read()])), marked(expected))


def _draw(
    harness: Harness, logits: Array, sampling: Sampling, previous: int, count: int, logprobs: int
) -> tuple[list[Stage], Callable[[], list[Sampled]]]:
    """Each draw is a row of one step, at a position of its own, so that it has other noise."""
    kept, mailboxes = harness.kept(count), Mailboxes(harness.arena, count, _VOCABULARY)
    kept.pages[0].view(np.uint32)[:count] = previous
    settings = sampling.pack(_VOCABULARY, logprobs=logprobs)
    draws = [Draw(0, row, settings, row, mailboxes.address(row)) for row in range(count)]
    step = harness.batch(StepShape(count, outputs=count), [kept.chunk(0, count)], draws=draws)
    sample(step, harness.rows(np.tile(logits, (count, 1))))
    return step.stages, lambda: mailboxes.read([logprobs] * count)


CASES = (
    Case("output rows", "of two prompts", _output_rows),
    Case("several devices", "rows that are handed over", _handed_rows),
    Case("several devices", "tokens noted on the last", _noted_tokens),
    Case("norm", "RMS", partial(_norm, False)),
    Case("norm", "LayerNorm", partial(_norm, True)),
    Case("sampling", "greedy, with a penalty", _greedy),
    Case("sampling", "top-k, top-p, min-p", _filters),
    Case("sampling", "log-probabilities", _logprobs),
    *(Case("embedding", format, partial(_embedding, format)) for format in FORMATS),
)
