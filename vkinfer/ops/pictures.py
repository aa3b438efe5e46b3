"""The kernels at the two ends of a vision tower, and the one that hands its results to the language model."""

from typing import NamedTuple

import numpy as np

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Vector

PATCH = np.dtype([("taps", "<u4", 4), ("weights", "<f4", 4), ("first", "<u4"), ("pitch", "<u4"), ("unused", "<u4", 2)])
"""The `Patch` of `picture_patches.slang`."""

PICTURE_ROW = np.dtype(
    [("embeddings", "<u8"), ("cell", "<u4", 2), ("block cell", "<u4", 2), ("block shift", "<i4"), ("is picture", "<u4")]
)
"""The `PictureRow` of `pictures.slang`."""


class Pixels(NamedTuple):
    """A view on the device: three bytes for each pixel, and a `PATCH` for each row of the step."""

    colours: Buffer
    patches: Buffer


def cut_patches(step: Step, pixels: Pixels, side: int, normalization: Vector, table: Vector, positions: Rows) -> Rows:
    """Returns each patch's normalized pixels, and writes its embedding from `table` to `positions`."""
    values = step.rows("patches", positions.count, 3 * side**2)
    variant = kernel("picture_patches", THREADS=step.threads(128), SIDE=side, WIDTH=positions.columns)
    inputs = step.batch, pixels.patches, pixels.colours, normalization, table
    dispatch = Dispatch(variant, (positions.count,), (*inputs, Out(values.buffer), Out(positions.buffer)))
    step.add("patches", dispatch, bytes=values.buffer.size + positions.buffer.size)
    return values


def merge_patches(step: Step, x: Rows, mean: bool = False, affine: tuple[Vector, Vector] | None = None) -> Rows:
    """Makes one row for each token of the step's patches: their values side by side, or their mean.

    `affine` has a factor and a term for each column of the mean. From here on the step is `narrowed` to the tokens.
    """
    step.narrowed, count = True, x.count // step.shape.outputs
    merged, threads = step.rows("merged", step.shape.outputs, x.columns * (1 if mean else count)), step.threads(128)
    variant = kernel("picture_merge", THREADS=threads, WIDTH=x.columns, MERGED=count, MEAN=mean, AFFINE=bool(affine))
    arguments = step.batch, x.buffer, *(affine or (x.buffer, x.buffer)), Out(merged.buffer)
    groups = divide_up(merged.columns, threads), merged.count
    step.add("merge patches", Dispatch(variant, groups, arguments), bytes=x.buffer.size + merged.buffer.size)
    return merged


def embed_pictures(step: Step, x: Rows, level: int = 0) -> None:
    """Gives the rows that are a picture's that level of their embeddings, if the step can have any such rows."""
    mode = step.layout.pictures
    if mode and level < mode.levels and step.shape.prompts and not step.narrowed:
        threads, arguments = step.threads(128), (step.batch, step.part("pictures"), Out(x.buffer), x.stride, level)
        groups = divide_up(x.stride // 4, threads), x.count
        step.add("embed pictures", Dispatch(kernel("picture_embed", THREADS=threads), groups, arguments))
