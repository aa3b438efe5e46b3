"""N-gram embeddings (https://arxiv.org/abs/2601.07372): hashes of each token and those before it name rows of a table.

The table may be larger than the rest of the model, so it stays in its file. The host copies the few rows that a step
needs into the description of its batch, and the device decodes them.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vkinfer.gpu.commands import Argument, Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.formats import GROUP, Format
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import Rows, Step

_ROWS_A_THREAD, _MOST_THREADS = 1024, 8  # rows that aren't cached each wait for the disk, which serves several at once


@dataclass(frozen=True)
class NgramTable:
    """A table with several heads for each length of n-gram from 2 up, each with a range of rows of its own.

    A head's row is the XOR of each token times the multiplier for how far back it is, modulo the size of its range.
    """

    rows: NDArray[np.uint8]
    """[row, byte], as the file has them."""
    format: Format
    columns: int
    """The width of all heads' rows together."""
    multipliers: NDArray[np.int64]
    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]
    """Each head's range of rows, with `starts`, as [length - 2, head]."""
    boundary: int
    """The token that ends a text. It stands in for every token before it, and for those before a sequence."""
    codebook: Buffer | None = None

    @property
    def reach(self) -> int:
        """How many tokens before its own a token's rows depend on."""
        return len(self.multipliers) - 1

    @property
    def token_bytes(self) -> int:
        return self.sizes.size * len(self.rows[0])

    def context(self, tokens: Sequence[int], end: int) -> list[int]:
        """The `reach` tokens before `end`. Boundaries take the place of any that aren't there."""
        known = tokens[max(end - self.reach, 0) : end]
        return [self.boundary] * (self.reach - len(known)) + list(known)

    def look_up(self, runs: Sequence[Sequence[int]], into: NDArray[np.uint8]) -> None:
        """Copies the rows of each token in turn. Each run of tokens begins with its `context`, which gets none."""
        backs = range(self.reach + 1)
        grams = np.hstack([[run[self.reach - back : len(run) - back] for back in backs] for run in runs]).T
        earlier = grams[:, 1:]
        earlier[np.logical_or.accumulate(earlier == self.boundary, axis=1)] = self.boundary
        hashes = np.bitwise_xor.accumulate(grams * self.multipliers, axis=1)[:, 1:, None]
        numbers = (hashes % self.sizes + self.starts).ravel()
        target = into[: len(grams) * self.token_bytes].reshape(len(numbers), -1)

        def copy(some: NDArray[np.int64], to: NDArray[np.uint8]) -> None:
            self.rows.take(some, axis=0, out=to, mode="clip")  # the other modes copy twice

        if (threads := min(len(numbers) // _ROWS_A_THREAD, _MOST_THREADS)) < 2:
            copy(numbers, target)
            return
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(copy, np.array_split(numbers, threads), np.array_split(target, threads)))


@dataclass(frozen=True)
class NgramWeights:
    """What takes the projections of n-grams into the residual streams. The norms treat each stream apart."""

    key_norm: Norm
    query_norm: Norm
    value_norm: Norm
    taps: Buffer
    """[channel, tap]"""
    tap_count: int
    dilation: int
    offset: int
    """Where the convolution's last inputs are in a recurrent state."""


def embed_ngrams(step: Step, table: NgramTable) -> Rows:
    """Decodes the rows that the host has looked up for the batch, as [token, table.columns]."""
    count, threads, groups = step.shape.rows, step.threads(128), divide_up(table.columns, GROUP)
    packed = step.scratch("packed n-grams", count * table.format.row_bytes(table.columns))
    source, rows = step.part("n-grams"), step.rows("n-grams", count, table.columns)
    sizes = table.columns, count, table.token_bytes, 1
    arguments: tuple[Argument, ...] = (source, Out(packed), table.codebook or source, *sizes)
    variant = kernel("repack", THREADS=threads, Weights=table.format.name)
    step.add("repack n-grams", Dispatch(variant, (divide_up(count * groups, threads),), arguments), bytes=source.size)
    variant = kernel("unpack_rows", THREADS=threads, Weights=table.format.name, WIDTH=table.columns)
    dispatch = Dispatch(variant, (divide_up(groups, threads), count), (step.batch, packed, Out(rows.buffer)))
    step.add("unpack n-grams", dispatch, bytes=rows.buffer.size)
    return rows


def add_ngrams(step: Step, projections: Rows, weights: NgramWeights, x: Rows) -> None:
    """Adds to each residual stream of x its gated value, and a convolution of those values over the tokens.

    A row of `projections` has a key for each stream, and then the value.
    """
    width = projections.columns - x.columns
    normalized, streams = step.rows("normalized streams", x.count, x.columns), x.columns // width
    norms = weights.key_norm, weights.query_norm, weights.value_norm
    inputs = step.batch, projections.buffer, *[norm.weights for norm in norms]
    variant = kernel("ngram_gate", THREADS=step.threads(256), STREAMS=streams, WIDTH=width, EPSILON=norms[0].epsilon)
    arguments: tuple[Argument, ...] = (*inputs, Out(x.buffer), Out(normalized.buffer))
    step.add("n-gram gate", Dispatch(variant, (streams, x.count), arguments), bytes=4 * x.buffer.size)

    threads = step.threads(64)
    variant = kernel(
        "ngram_convolve",
        step.workspace.capabilities.narrow_subgroup_size,
        THREADS=threads,
        CHANNELS=x.columns,
        TAPS=weights.tap_count,
        DILATION=weights.dilation,
        AT_ONCE=8 if step.shape.prompts else 1,
        DRAFTS=step.shape.verifies,
    )
    batch = map(step.part, ("batch", "chunks", "states"))
    groups = divide_up(x.columns, threads), step.shape.sequences
    dispatch = Dispatch(variant, groups, (*batch, normalized.buffer, weights.taps, Out(x.buffer), weights.offset // 4))
    step.add("n-gram convolution", dispatch, bytes=3 * x.buffer.size)
