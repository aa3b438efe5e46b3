"""The host's part of a step for a model that reads pictures: their embeddings, and their rows' positions."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from contextlib import ExitStack, closing

import numpy as np
from numpy.typing import NDArray

from vkinfer.engine.picture_encoder import PictureEncoder
from vkinfer.engine.scheduler import Work
from vkinfer.gpu.memory import Arena, Buffer
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.batch import BatchLayout
from vkinfer.ops.pictures import PICTURE_ROW
from vkinfer.pictures.views import Span, View

_PAGE = 64  # tokens whose embeddings lie together
_KEPT_BYTES = 256 << 20
_STEPS_IN_USE = 4  # more than can be queued on one device

_Key = tuple[str | None, bytes]


class PictureRows:
    """Encodes a view when a step first has one of its rows, so a view that the prefix cache covers is never encoded.

    Embeddings are read once or twice, so they stay in host memory, where steps read them. The latest are kept for a
    prompt that has the same picture after other words. As in the prefix cache, different salts share nothing.

    A step is written once for each of the model's `devices`.
    """

    def __init__(self, encoder: PictureEncoder, devices: int = 1) -> None:
        self.encoder, self.mode = encoder, encoder.tower.mode
        self.encoded = 0
        """How many views have gone through the tower."""
        self._resources = ExitStack()
        self._resources.callback(encoder.close)
        self._host = self._resources.enter_context(closing(Arena(encoder.device, host=True)))
        self._kept: OrderedDict[_Key, list[Buffer]] = OrderedDict()
        self._free: list[Buffer] = []
        self._in_use: deque[set[_Key]] = deque(maxlen=(_STEPS_IN_USE + devices - 1) * devices)

    def close(self) -> None:
        self._resources.close()

    def write(self, works: Sequence[Work], layout: BatchLayout, description: Buffer) -> None:
        """Completes the description of a batch, which has been written as if all of it were text."""
        layout.part(description, "pictures").view()[:] = 0
        self._in_use.append(set())
        first = 0
        for index, (sequence, start, tokens, _) in enumerate(works):
            end, own = start + len(tokens), slice(first, first := first + len(tokens))
            if not sequence.pictures:
                continue
            rows = layout.part(description, "pictures").view(PICTURE_ROW)[own]
            for span in sequence.pictures:
                if (low := max(span.start, start)) < (high := min(span.end, end)):
                    inside = rows[low - start : high - start]
                    addresses = self._addresses(span.view, sequence.salt)
                    inside["embeddings"], inside["is picture"] = addresses[low - span.start : high - span.start], 1
                    if self.mode.both_ways != "nowhere":
                        assert high == span.end == end
                        layout.part(description, "chunks").view(np.uint32)[4 * index] |= (high - low) << 16
            if self.mode.axes:
                back = max(self.mode.block - 1, 0)
                positions, cells = positions_of(sequence.pictures, np.arange(start - back, end))
                layout.part(description, "rows").view(np.uint32)[3::4][own] = positions[back:]
                rows["cell"], rows["block cell"] = cells[back:], cells[: len(rows)]
                rows["block shift"] = positions[: len(rows)] + back - positions[back:]

    def _addresses(self, view: View, salt: str | None) -> NDArray[np.uint64]:
        """Where each of a view's tokens has its embeddings."""
        key, size = (salt, view.digest), self.encoder.token_bytes
        self._in_use[-1].add(key)
        if key not in self._kept:
            count = divide_up(view.tokens, _PAGE)
            self._make_room(count)
            self.encoder.encode(view, self._free[:count])
            self._kept[key], self._free = self._free[:count], self._free[count:]
            self.encoded += 1
        self._kept.move_to_end(key)
        pages = np.array([page.address for page in self._kept[key]], np.uint64)
        return np.ravel(np.add.outer(pages, np.arange(0, _PAGE * size, size, dtype=np.uint64)))

    def _make_room(self, pages: int) -> None:
        size = _PAGE * self.encoder.token_bytes
        idle = iter([key for key in self._kept if not any(key in keys for keys in self._in_use)])
        while len(self._free) < pages:
            if self._host.size >= _KEPT_BYTES and (oldest := next(idle, None)):
                self._free += self._kept.pop(oldest)
            else:
                self._free.append(self._host.allocate(size))


def positions_of(pictures: Sequence[Span], places: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For M-RoPE: the positions of the tokens at these places, and their [row, column] in their pictures.

    All of a picture's tokens have one position, to which each axis adds. The text goes on after the longer axis.
    """
    positions, cells = places.copy(), np.zeros((len(places), 2), np.int64)
    for start, view in pictures:
        offsets = places - start
        positions -= np.where(offsets < view.tokens, offsets.clip(0), view.tokens - max(view.rows, view.columns))
        if (inside := (offsets >= 0) & (offsets < view.tokens)).any():
            cells[inside] = np.stack(np.divmod(offsets[inside], view.columns), axis=1)
    return positions, cells
