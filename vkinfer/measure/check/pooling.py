"""The cases of what only embedders and rerankers run: token types, pooling, and the exact GELU."""

import math
from functools import partial

import numpy as np

from vkinfer.measure.check.harness import Case, Expectation, Harness, reader
from vkinfer.measure.check.tensors import random_weights
from vkinfer.ops import epilogues
from vkinfer.ops.formats import GROUP
from vkinfer.ops.linear import linear
from vkinfer.ops.pooling import Pooling, add_token_types, pool
from vkinfer.ops.step import Step
from vkinfer.ops.whole_batch import WholeBatchLayout, most_pages

_ROWS, _TEXTS, _COLUMNS = 256, 8, 200
_LENGTHS, _SECONDS = (37, 1, 150, 2, 16), (9, 1, 100, 0, 16)


def _step(harness: Harness) -> Step:
    layout = WholeBatchLayout(_ROWS, _TEXTS, _ROWS)
    description, pages = harness.arena.allocate(layout.size), np.zeros(most_pages(_ROWS, _TEXTS), np.uint64)
    layout.write_whole(description, [[0] * length for length in _LENGTHS], _SECONDS, pages)
    return Step(harness.workspace, layout, description, description)


def _token_types(harness: Harness) -> Expectation:
    rng, step = np.random.default_rng(0), _step(harness)
    values, table = rng.normal(size=(sum(_LENGTHS), _COLUMNS)), rng.normal(size=(2, _COLUMNS))
    x = harness.rows(values, _ROWS)
    add_token_types(step, harness.put(np.pad(table, [(0, 0), (0, -_COLUMNS % GROUP)]), np.float32), x)
    types = [int(place >= second) for rows, second in zip(_LENGTHS, _SECONDS, strict=True) for place in range(rows)]
    return Expectation(step.stages, reader(x, len(values)), values + table[types])


def _pool(pooling: Pooling, harness: Harness) -> Expectation:
    values, step = np.random.default_rng(0).normal(size=(sum(_LENGTHS), _COLUMNS)), _step(harness)
    pooled = pool(step, harness.rows(values, _ROWS), pooling)
    texts = np.split(values, np.cumsum(_LENGTHS)[:-1])
    expected = [{Pooling.MEAN: rows.mean(0), Pooling.FIRST: rows[0], Pooling.LAST: rows[-1]}[pooling] for rows in texts]
    return Expectation(step.stages, reader(pooled, len(texts)), np.array(expected))


def _exact_gelu(harness: Harness) -> Expectation:
    (tensor, weights), step, y = random_weights("F32", 96, 64), harness.step(32), harness.blank(32, 96)
    x = np.random.default_rng(0).normal(size=(32, 64))
    x *= 2 / np.std(x @ weights.T)
    into = epilogues.activate(y, epilogues.Activation.EXACT_GELU)
    linear(step, "up", harness.rows(x), harness.loader.stacked(tensor), into)
    products = x @ weights.T
    return Expectation(step.stages, reader(y, 32), products * (1 + np.vectorize(math.erf)(products / math.sqrt(2))) / 2)


CASES = (
    Case("encoder", "token types", _token_types),
    *(Case("encoder", f"pooling: {each.name.lower()}", partial(_pool, each)) for each in Pooling),
    Case("encoder", "exact GELU", _exact_gelu),
)
