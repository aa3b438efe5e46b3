"""The cases of the Hadamard rotation: before a linear layer, and after the lookup of an embedding."""

from dataclasses import replace
from functools import partial

import numpy as np

from vkinfer.files.hadamard import Hadamard
from vkinfer.measure.check.formulas import EPSILON, rms_norm
from vkinfer.measure.check.harness import Array, Case, Expectation, Harness, reader
from vkinfer.measure.check.tensors import random_weights
from vkinfer.ops.embed import embed
from vkinfer.ops.norm import Norm
from vkinfer.ops.rotate import rotated
from vkinfer.ops.weights import Rotation


def _transform(rows: Array, block: int) -> Array:
    matrix = np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.kron([[1, 1], [1, -1]], matrix) / np.sqrt(2)
    return np.reshape(rows.reshape(-1, block) @ matrix, rows.shape)


def _signs(columns: int) -> Array:
    return np.random.default_rng(1).choice(np.array([-1, 1], np.int8), columns)


def _input(block: int, heads: tuple[int, int], harness: Harness) -> Expectation:
    rng, count, columns = np.random.default_rng(0), 3, 3 * block
    x, gains, signs = rng.normal(1, 2, (count, columns)), rng.uniform(0.5, 1.5, columns), _signs(columns)
    step, rotation = (
        harness.step(count, count),
        Rotation(Hadamard(block, signs.tobytes(), heads), harness.put(signs, np.float32)),
    )
    y, _ = rotated(step, harness.rows(x, count), Norm(harness.put(gains, np.float32), EPSILON), rotation)
    regrouped = (rms_norm(x) * gains).reshape(count, heads[1], heads[0], -1).swapaxes(1, 2).reshape(x.shape)
    return Expectation(step.stages, reader(y, count), _transform(regrouped * signs, block))


def _embedding(harness: Harness) -> Expectation:
    count, block, columns = 5, 128, 384
    (tensor, weights), signs = random_weights("F16", count, columns), _signs(columns)
    step = harness.step(count, range(count))
    rows = embed(step, harness.loader.stacked(replace(tensor, rotation=Hadamard(block, signs.tobytes()))))
    return Expectation(step.stages, reader(rows, count), _transform(weights, block) * signs)


CASES = (
    Case("rotation", "blocks of 1,024", partial(_input, 1024, (1, 1))),
    Case("rotation", "of regrouped heads", partial(_input, 32, (2, 3))),
    Case("rotation", "of embeddings", _embedding),
)
