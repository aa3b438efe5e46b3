"""Quantizes weights to GGUF's K-quants, Q2_K to Q6_K, which the `gguf` package can only decode.

A block of 256 weights is divided into groups of 16 or 32. Each weight is a small integer, its code:

    weight = unit * scale * code - min_unit * min

A group has the integers `scale` and `min`, and the block has their units as f16. Q3_K and Q6_K have signed codes and no
min. The formats are described in https://github.com/ggml-org/llama.cpp/pull/1684.

Quantizing takes two steps. First each group gets the real scale and min that suit it best. Then those are rounded to
the block's units, up or down, whichever leaves the smaller error once the codes have been chosen again.

Arrays of weights are [place in the group, group], so that a sum over each group is a sum of whole rows.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Bytes = NDArray[np.integer[Any]]  # always uint8, which NumPy's annotations lose track of in a shift

BLOCK = 256
_BLOCKS_A_TASK = 512  # the arrays of a task then stay in a core's cache, and each NumPy call outweighs its overhead
_NEGLIGIBLE = 1e-12  # far below what the smallest f16 unit can express, and its reciprocal can't overflow
_STRETCHES = np.linspace(-1, 1, 11).tolist()  # in codes; twice as many lower the error by less than 1%


@dataclass(frozen=True)
class _Blocks:
    """The fields of some blocks, a row for each block. Codes count from 0, and the units are the bytes of an f16."""

    codes: Bytes
    scales: Bytes  # two's complement where they are signed
    mins: Bytes
    unit: Bytes
    min_unit: Bytes


@dataclass(frozen=True)
class _Format:
    group: int
    codes: range
    scales: range  # and mins, if the codes are unsigned
    layout: Callable[[_Blocks], list[Bytes]]
    importance: Callable[[Floats], Floats] = lambda sizes: sizes + np.sqrt(np.mean(sizes * sizes, axis=0))
    """How much the squared error of each weight counts, given its size as a share of its group's largest.

    Plain least squares would clip the large ones too readily.
    """

    @property
    def has_min(self) -> bool:
        return self.codes[0] == 0


def quantize_k(weights: NDArray[np.float32], type: GGMLQuantizationType, column_importance: Floats) -> Bytes:
    """The bytes of each row, whose length is a multiple of `BLOCK`. Raises FloatingPointError if a unit overflows.

    The squared error of each weight counts in proportion to its column's importance.
    """
    rows = weights.reshape(-1, weights.shape[-1])
    step = max(_BLOCKS_A_TASK * BLOCK // rows.shape[1], 1)
    tasks = [rows[start : start + step] for start in range(0, len(rows), step)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NumPy lets go of the interpreter's lock
        packed = np.concatenate(list(pool.map(partial(_quantize_rows, K_QUANTS[type], column_importance), tasks)))
    return packed.reshape(*weights.shape[:-1], -1)


def _quantize_rows(format: _Format, column_importance: Floats, rows: Floats) -> Bytes:
    with np.errstate(over="raise", invalid="raise"):
        weights = rows.reshape(-1, format.group).T.copy()
        weights[np.abs(weights) < _NEGLIGIBLE] = 0
        sizes = np.abs(weights)
        importance = format.importance(_divide(sizes, sizes.max(axis=0)))
        importance *= np.tile(column_importance.reshape(-1, format.group).T, len(rows))
        scale, minimum = _fit(format, weights, importance)
        return np.concatenate(format.layout(_round(format, weights, importance, scale, minimum)), axis=1)


def _fit(format: _Format, weights: Floats, importance: Floats) -> tuple[Floats, Floats]:
    """The real scale and min of each group.

    Its weights are spread over the codes, a little more or less widely in each attempt, and rounded. A weighted
    regression of the weights on those codes gives the attempt's scale and min, and the best attempt wins.
    """
    weighted = importance * weights
    total, sum_weights = importance.sum(axis=0, dtype=np.float64), weighted.sum(axis=0, dtype=np.float64)
    if format.has_min:
        shifted = weights - np.minimum(weights.min(axis=0), 0)
        spread, reach = _divide(shifted, shifted.max(axis=0)), format.codes[-1]
    else:
        spread, reach = _divide(weights, -_extreme(weights)), -format.codes[0]  # the negative codes reach further

    attempts = []
    for stretch in _STRETCHES:
        codes = _nearest(spread * (reach + stretch), format.codes)
        products, squares = _dot(weighted, codes), _dot(importance * codes, codes)
        minimum = sum_codes = np.zeros_like(total)
        if format.has_min:
            sum_codes = _dot(importance, codes)
            minimum = _divide(sum_codes * products - squares * sum_weights, total * squares - sum_codes**2)
            minimum = np.where(squares > 0, minimum, _divide(-sum_weights, total)).clip(0)  # mins are unsigned
        scale = _divide(products + minimum * sum_codes, squares)
        attempts.append((minimum * sum_weights - scale * products, scale, minimum))  # the error, less a constant
    return _best(attempts)


def _round(format: _Format, weights: Floats, importance: Floats, scale: Floats, minimum: Floats) -> _Blocks:
    """The blocks whose integer scales and mins, next to the real ones, leave the least error."""
    groups = BLOCK // format.group
    furthest = max(format.scales, key=abs)
    halves = [(_extreme(real.reshape(-1, groups).T) / furthest).astype("<f2") for real in (scale, minimum)]
    unit, min_unit = (half.astype(np.float32).repeat(groups) for half in halves)

    def codes_for(scales: Floats, mins: Floats) -> Floats:
        return _nearest((weights + min_unit * mins) * _divide(np.ones_like(unit), unit * scales), format.codes)

    def neighbours(real: Floats, unit: Floats) -> list[Floats]:
        below = np.floor(_divide(real, unit)).astype(np.float32)
        return [_nearest(below + step, format.scales) for step in (0, 1)]

    attempts = []
    for scales, mins in product(neighbours(scale, unit), neighbours(minimum, min_unit)[: 1 + format.has_min]):
        error = codes_for(scales, mins) * (unit * scales) - min_unit * mins - weights
        attempts.append((_dot(importance * error, error), scales, mins))
    scales, mins = _best(attempts)

    fields = (codes_for(scales, mins).T - format.codes[0], scales, mins)
    integers = (field.astype(np.int8).reshape(len(halves[0]), -1) for field in fields)
    return _Blocks(*(field.view(np.uint8) for field in (*integers, *(half[:, None] for half in halves))))


def _best(attempts: list[tuple[Floats, Floats, Floats]]) -> tuple[Floats, Floats]:
    """For each group, the scale and the min of the attempt with the least error, which is its first item."""
    errors, scales, mins = map(np.stack, zip(*attempts, strict=True))
    winners = errors.argmin(axis=0), np.arange(errors.shape[1])
    return scales[winners], mins[winners]


def _extreme(values: Floats) -> Floats:
    """The value of each column that is furthest from 0."""
    low, high = values.min(axis=0), values.max(axis=0)
    extremes: Floats = np.where(high >= -low, high, low)
    return extremes


def _nearest(values: Floats, integers: range) -> Floats:
    """Rounds in place."""
    np.clip(np.rint(values, out=values), integers[0], integers[-1], out=values)
    return values


def _dot(one: Floats, other: Floats) -> Floats:
    sums: Floats = np.einsum("ij,ij->j", one, other).astype(np.float64)
    return sums


def _divide(dividend: Floats, divisor: Floats) -> Floats:
    """The quotient, or 0 where the divisor is 0, as it is for a group of zeros."""
    return dividend / np.where(divisor == 0, np.inf, divisor)


def _pack(values: Bytes, bits: int, run: int) -> Bytes:
    """Packs the low bits of each value into bytes.

    A run of values fills the lowest bits of as many bytes, the next run those above them, and so on to the top.
    """
    runs = values.reshape(len(values), -1, 8 // bits, run) & np.uint8((1 << bits) - 1)
    packed: Bytes = np.bitwise_or.reduce(runs << np.arange(0, 8, bits, dtype=np.uint8)[:, None], axis=2)
    return packed.reshape(len(values), -1)


def _six_bit_pairs(blocks: _Blocks) -> list[Bytes]:
    """Eight scales and eight mins in 12 bytes. The top two bits of the last four of each go above the first four."""
    (scales, late_scales), (mins, late_mins) = np.hsplit(blocks.scales, 2), np.hsplit(blocks.mins, 2)
    return [scales | late_scales >> 4 << 6, mins | late_mins >> 4 << 6, late_scales & 15 | late_mins << 4]


def _q2_k(blocks: _Blocks) -> list[Bytes]:
    return [blocks.scales | blocks.mins << 4, _pack(blocks.codes, 2, 32), blocks.unit, blocks.min_unit]


def _q3_k(blocks: _Blocks) -> list[Bytes]:
    codes, scales = blocks.codes, blocks.scales + np.uint8(32)
    return [_pack(codes >> 2, 1, 32), _pack(codes, 2, 32), _pack(scales, 4, 8), _pack(scales >> 4, 2, 4), blocks.unit]


def _q4_k(blocks: _Blocks) -> list[Bytes]:
    return [blocks.unit, blocks.min_unit, *_six_bit_pairs(blocks), _pack(blocks.codes, 4, 32)]


def _q5_k(blocks: _Blocks) -> list[Bytes]:
    codes = blocks.codes
    return [blocks.unit, blocks.min_unit, *_six_bit_pairs(blocks), _pack(codes >> 4, 1, 32), _pack(codes, 4, 32)]


def _q6_k(blocks: _Blocks) -> list[Bytes]:
    return [_pack(blocks.codes, 4, 64), _pack(blocks.codes >> 4, 2, 32), blocks.scales, blocks.unit]


K_QUANTS = {
    GGMLQuantizationType.Q2_K: _Format(16, range(4), range(16), _q2_k),
    GGMLQuantizationType.Q3_K: _Format(16, range(-4, 4), range(-32, 32), _q3_k),
    GGMLQuantizationType.Q4_K: _Format(32, range(16), range(64), _q4_k),
    GGMLQuantizationType.Q5_K: _Format(32, range(32), range(64), _q5_k),
    # It holds the output matrix, whose large weights meet the largest activations.
    GGMLQuantizationType.Q6_K: _Format(16, range(-32, 32), range(-128, 128), _q6_k, importance=np.square),
}
