"""A ragged batch in which every sequence is whole, as an encoder's are. Nothing of it outlasts its step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.batch import PAGE, BatchLayout, StepShape
from vkinfer.ops.kv_cache import CacheLayout, Heads, KvCache

_TOKEN_IDS = 4 * PAGE  # the bytes with which a page begins
_UNUSED = 0xFFFFFFFF


@dataclass
class PassingLayout(CacheLayout):
    """The pages of whole sequences. A layer is done with its keys and values at once, so the next takes their place."""

    def kv_cache(self, heads: Heads) -> KvCache:
        self.page = max(self.page, round_up(_TOKEN_IDS + PAGE * heads.bytes_per_position(self.format), 256))
        return KvCache(heads, self.format, _TOKEN_IDS)


def most_pages(rows: int, sequences: int) -> int:
    """How many pages a step's sequences can take, since each may end just inside one."""
    return sequences + (rows - sequences) // PAGE


class WholeBatchLayout(BatchLayout):
    """The description of a step of whole sequences, of up to `longest` tokens each, with each token's type."""

    def __init__(self, rows: int, sequences: int, longest: int) -> None:
        shape = StepShape(rows, prompts=sequences, outputs=sequences, sampled=False)
        super().__init__(shape, divide_up(min(longest, rows), PAGE), windows=True, spare_splits=0)
        self._parts["token types"] = self.size, 4 * rows
        self.size += 4 * rows

    def write_whole(
        self, host: Buffer, sequences: Sequence[Sequence[int]], seconds: Sequence[int], pages: NDArray[np.uint64]
    ) -> None:
        """Describes a batch. It has hundreds of sequences and may run in a millisecond, so there is no loop over them.

        A sequence's tokens have the type 1 from the place in `seconds` on. `pages` has `most_pages` addresses.
        """
        parts = {name: self.part(host, name).view(np.uint32) for name in self._parts}
        count, lengths = len(sequences), np.fromiter(map(len, sequences), np.int64)
        total, numbers, first_rows = int(lengths.sum()), np.arange(count), lengths.cumsum() - lengths
        places = np.arange(total) - first_rows.repeat(lengths)

        rows = parts["rows"].reshape(-1, 4)
        rows[:total, 0] = np.fromiter(chain.from_iterable(sequences), np.uint32, total)
        rows[:total, 1], rows[:total, 2], rows[:total, 3] = numbers.repeat(lengths), places, places
        rows[total:] = _UNUSED
        parts["token types"][:total] = places >= np.repeat(seconds, lengths)
        parts["chunks"].reshape(-1, 4)[:count] = np.stack([numbers, first_rows, lengths, 0 * numbers], axis=1)
        parts["batch"][:3], parts["output batch"][0] = (total, 0, count), count

        taken = -(-lengths // PAGE)
        own = (taken.cumsum() - taken)[:, None] + np.minimum(np.arange(self.table_length), taken[:, None] - 1)
        tables = parts["tables"].view(np.uint64).reshape(-1, 2, self.table_length)  # windowed layers have the same
        tables[:count] = pages[own][:, None]
