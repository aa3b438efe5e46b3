"""The cases of a vision tower's own kernels: cutting and merging patches, and clipped layers."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from vkinfer.gpu.memory import Buffer
from vkinfer.measure.check.harness import Case, Expectation, Harness, reader
from vkinfer.measure.check.tensors import random_weights
from vkinfer.ops import epilogues
from vkinfer.ops.batch import BatchLayout, Chunk, StepShape
from vkinfer.ops.clip import ClippedMatrix, clipped_linear
from vkinfer.ops.picture_mode import PictureMode
from vkinfer.ops.pictures import PATCH, PICTURE_ROW, Pixels, cut_patches, embed_pictures, merge_patches
from vkinfer.ops.step import Step

_WIDTH = 200


def _step(harness: Harness, patches: int, merged: int = 1) -> Step:
    """A step with room for one token more than it has."""
    shape = StepShape(patches + merged, prompts=1, outputs=patches // merged + 1, sampled=False)
    layout = BatchLayout(shape, 1, False, 0, pictures=PictureMode(levels=2))
    description = harness.arena.allocate(layout.size)
    layout.write(description, [Chunk([0] * patches, 0, 0, [0])], 0, [])
    layout.part(description, "output batch").view(np.uint32)[0] = patches // merged
    layout.part(description, "pictures").view()[:] = 0
    return Step(harness.workspace, layout, description, description)


def _floats(harness: Harness, values: ArrayLike) -> Buffer:
    return harness.put(np.asarray(values), np.float32)


def _patches(harness: Harness) -> Expectation:
    rng, side, down, across = np.random.default_rng(0), 14, 2, 3
    count, pixels = down * across, rng.integers(0, 256, (down * side, across * side, 3))
    table, normalization = rng.normal(size=(9, _WIDTH)), np.array([0.01, 0.02, 0.03, -1, -2, -3])
    patches, (row, column) = np.zeros(count, PATCH), np.divmod(np.arange(count), across)
    patches["first"], patches["pitch"] = (row * across * side + column) * side, across * side
    patches["taps"], patches["weights"] = rng.integers(0, 9, (count, 4)), rng.uniform(size=(count, 4))

    step, positions = _step(harness, count), harness.blank(count + 1, _WIDTH)
    sent = Pixels(harness.put(pixels, np.uint8), harness.put(patches.view(np.uint8), np.uint8))
    values = cut_patches(step, sent, side, _floats(harness, normalization), _floats(harness, table), positions)
    squares = (pixels * normalization[:3] + normalization[3:]).reshape(down, side, across, side, 3)
    looked_up = (table[patches["taps"]] * patches["weights"][..., None]).sum(axis=1)
    expected = np.hstack([squares.transpose(0, 2, 4, 1, 3).reshape(count, -1), looked_up])
    return Expectation(
        step.stages, lambda: np.hstack([reader(rows, count)() for rows in (values, positions)]), expected
    )


def _merging(mean: bool, harness: Harness) -> Expectation:
    rng, tokens, merged = np.random.default_rng(0), 5, 9
    x, (factors, terms) = rng.normal(size=(tokens * merged, _WIDTH)), rng.normal(size=(2, _WIDTH))
    step, affine = (
        _step(harness, len(x), merged),
        (_floats(harness, factors), _floats(harness, terms)) if mean else None,
    )
    rows = merge_patches(step, harness.rows(x, step.shape.rows), mean, affine)
    expected = x.reshape(tokens, merged, -1).mean(axis=1) * factors + terms if mean else x.reshape(tokens, -1)
    return Expectation(step.stages, reader(rows, tokens), expected)


def _embedding(harness: Harness) -> Expectation:
    rng, count = np.random.default_rng(0), 6
    x, levels = rng.normal(size=(count, _WIDTH)), rng.normal(size=(2 * count, _WIDTH))
    step, rows, kept = _step(harness, count), harness.rows(x, count + 1), harness.rows(levels)
    described = step.part("pictures").view(PICTURE_ROW)[1:4]
    described["is picture"] = 1
    described["embeddings"] = [kept.buffer.address + 8 * kept.stride * token for token in (4, 0, 2)]
    embed_pictures(step, rows)
    embed_pictures(step, rows, 1)
    expected = np.concatenate([x[:1], levels.reshape(count, 2, -1).sum(axis=1)[[4, 0, 2]], x[4:]])
    return Expectation(step.stages, reader(rows, count), expected)


def _clipping(harness: Harness) -> Expectation:
    count, columns = 31, 256
    x, (tensor, weights) = np.random.default_rng(0).normal(size=(count, columns)), random_weights("F16", 64, columns)
    products = x.clip(-0.5, 1) @ weights.T
    bounds = np.quantile(products, [0.1, 0.8])
    layer = ClippedMatrix(harness.loader.stacked(tensor), _floats(harness, [-0.5, 1]), _floats(harness, bounds))
    step, y = _step(harness, count), harness.blank(count + 1, 64)
    clipped_linear(step, "clipped", harness.rows(x, count + 1), layer, epilogues.store(y))
    return Expectation(step.stages, reader(y, count), products.clip(*bounds), rounding=2e-3)


CASES = (
    Case("pictures", "patches", _patches),
    Case("pictures", "patches side by side", partial(_merging, False)),
    Case("pictures", "means of patches", partial(_merging, True)),
    Case("pictures", "embeddings", _embedding),
    Case("pictures", "a clipped layer", _clipping),
)
