"""The ragged batch as kernels read it: one buffer, which the host fills anew for each step. See `batch.slang`."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import round_up
from vkinfer.ops.picture_mode import PICTURE_ROW_WORDS, PictureMode

PAGE = 128
"""Positions in a page of the KV cache: a multiple of the tiles in which attention takes its keys."""
LAST_SAMPLED = 1 << 31
"""Added to a slot's number, it stands for the token that was last sampled there, which the host has not yet seen."""

_UNUSED = 0xFFFFFFFF
_DRAW = struct.Struct("<60sIIIQ")  # `Settings` of sampling.slang
_NO_DRAW = b"\xff" * _DRAW.size
_LEAST_SPLIT = 128  # keys; a shorter split would spend its time on starting and merging


@dataclass(frozen=True)
class StepShape:
    """The most that a recorded step has room for. It also decides which kernels the step is made of.

    With `decodes` alone, each row is the next token of a sequence. With `prompts` the arithmetic is prefill's, and any
    decoding rows ride along. With neither, each sequence has its next token and any draft tokens after it.
    """

    rows: int
    decodes: int = 0
    prompts: int = 0
    outputs: int = 1
    """Rows that get logits."""
    deep: bool = False
    """Whether decoding rows have so many keys that attention divides those among workgroups."""
    sampled: bool = True

    @property
    def verifies(self) -> bool:
        return not self.decodes and not self.prompts

    @property
    def sequences(self) -> int:
        return self.decodes + self.prompts or self.rows

    @property
    def split_rows(self) -> int:
        """Rows that attend one by one, rather than in a prompt's tiles."""
        return self.rows if self.verifies else self.decodes


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, and the device addresses of what that sequence keeps."""

    tokens: Sequence[int]
    start: int
    """How many of the sequence's tokens come before them."""
    position: int
    """The position of the first token, for the position embedding."""
    pages: Sequence[int]
    window_pages: Sequence[int] = ()
    states: Sequence[int] = ()
    """The address of the sequence's recurrent state.

    Where drafts are verified, one more follows for each draft token.
    """
    hidden_states: Sequence[tuple[int, int]] = ()
    """Only beside a prediction head: for each token, where to recall a hidden state and where to keep its own."""


class Draw(NamedTuple):
    """A token to sample after one of a chunk's tokens."""

    chunk: int
    offset: int
    settings: bytes | None
    """The sampling settings, from `Sampling.pack`.

    With None, the row's logits are left alone, to be drawn from later.
    """
    slot: int
    mailbox: int
    """The address of its results and its mask."""
    ahead: int = 0
    """How many positions lie between the row's place and the new token, as they do in some drafts."""


class BatchLayout:
    """Where each part of a batch's description lies in its buffer, for steps of one shape.

    A page table has `table_length` entries, and with `windows` each sequence has a second, for sliding-window layers.
    `spare_splits` is how many more splits than rows attention may have, to fill the GPU. `ngram_bytes` is the room for
    what the host looks up for a row in a table of n-grams. With `pictures`, some rows may be a picture's.
    """

    def __init__(
        self,
        shape: StepShape,
        table_length: int,
        windows: bool,
        spare_splits: int,
        hidden_states: bool = False,
        ngram_bytes: int = 0,
        pictures: PictureMode | None = None,
    ) -> None:
        self.shape, self.table_length, self.table_stride = shape, table_length, table_length * (1 + windows)
        self._spare_splits, self.pictures = spare_splits, pictures
        lists_splits = shape.split_rows > 1 and (shape.deep or shape.prompts > 0)
        self.splits = (shape.split_rows + spare_splits) * lists_splits
        self.merges = min(shape.split_rows, spare_splits // 2) * lists_splits
        sizes = {
            "batch": 16,
            "output batch": 16,
            "rows": 16 * shape.rows,
            "chunks": 16 * shape.sequences,
            "output rows": 4 * shape.outputs,
            "draws": _DRAW.size * shape.outputs,
            "splits": 16 * self.splits,
            "merges": 16 * self.merges,
            "states": 8 * shape.sequences,
            "hidden states": 16 * shape.rows * hidden_states,
            "n-grams": round_up(ngram_bytes * shape.rows, 4),
            "pictures": 4 * PICTURE_ROW_WORDS * shape.rows * (pictures is not None),
            "tables": 8 * shape.sequences * self.table_stride,
        }
        self._parts, self.size = {}, 0
        for name, size in sizes.items():
            self._parts[name] = self.size, size
            self.size += round_up(size, 16)

    def part(self, buffer: Buffer, name: str) -> Buffer:
        return buffer.part(*self._parts[name])

    def write(self, host: Buffer, chunks: Sequence[Chunk], decodes: int, draws: Sequence[Draw]) -> None:
        """Describe a batch whose first `decodes` chunks are decoding rows."""
        data = host.view()
        parts = {name: data[at : at + size].view(np.uint32) for name, (at, size) in self._parts.items()}
        rows, tables = parts["rows"].reshape(-1, 4), parts["tables"].view(np.uint64).reshape(-1, self.table_stride)
        first_rows, count = [], 0
        for index, (tokens, start, position, pages, window_pages, _, hidden) in enumerate(chunks):
            first_rows.append(count)
            if len(tokens) == 1:
                rows[count] = tokens[0], index, start, position
            else:
                own, steps = rows[count : count + len(tokens)].T, np.arange(len(tokens))
                own[0], own[1], own[2], own[3] = tokens, index, start + steps, position + steps
            if hidden:
                parts["hidden states"].view(np.uint64).reshape(-1, 2)[count : count + len(tokens)] = hidden
            count += len(tokens)
            tables[index, : len(pages)] = pages
            if window_pages:
                tables[index, self.table_length :][: len(window_pages)] = window_pages
        rows[count:] = _UNUSED
        parts["chunks"].reshape(-1, 4)[: len(chunks)] = [
            (index, first_rows[index], len(chunk.tokens), chunk.start) for index, chunk in enumerate(chunks)
        ]
        states = [address for chunk in chunks for address in chunk.states]
        parts["states"].view(np.uint64)[: len(states)] = states
        parts["batch"][:3] = count, decodes, len(chunks) - decodes

        parts["output batch"][0] = len(draws)
        parts["output rows"][: len(draws)] = [first_rows[draw.chunk] + draw.offset for draw in draws]
        packed = b"".join(
            _DRAW.pack(settings, chunk, chunks[chunk].start + offset + 1 + ahead, slot, mailbox)
            if settings
            else _NO_DRAW
            for chunk, offset, settings, slot, mailbox, ahead in draws
        )
        parts["draws"][:] = np.frombuffer(packed.ljust(parts["draws"].nbytes, b"\xff"), np.uint32)

        if self.splits:
            splits = plan_splits(
                (rows[: count if self.shape.verifies else decodes, 2] + 1).tolist(), self._spare_splits
            )
            merges = [split for split in splits if split[1] == 0 and split[2] > 1]
            for name, entries in (("splits", splits), ("merges", merges)):
                parts[name][:] = 0
                parts[name][: 4 * len(entries)] = np.ravel(entries)


def plan_splits(lengths: Sequence[int], spare: int) -> list[tuple[int, int, int, int]]:
    """Divide the keys of rows of these lengths into about equal splits, so that no long row holds the others up.

    Each is a `Split` of `attention.slang`. Those that begin alike are neighbours: where sequences share a prefix, its
    pages are then read from memory once, and after that from the GPU's cache.
    """
    total = sum(lengths)
    splits: list[tuple[int, int, int, int]] = []
    for row, length in enumerate(lengths):
        count, first = max(1, min(length * spare // total, length // _LEAST_SPLIT)), len(splits)
        splits += [(row, index, count, first) for index in range(count)]
    return sorted(splits, key=lambda split: split[1])
