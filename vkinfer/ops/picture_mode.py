"""How a network treats the rows that are a picture's. It is part of a step's layout, and so of its kernels."""

from dataclasses import dataclass
from typing import Literal

PICTURE_ROW_WORDS = 8
"""The size of a `PictureRow` of `pictures.slang`."""


@dataclass(frozen=True)
class Axes:
    """Which of RoPE's pairs turn with a token's row in its picture, and which with its column.

    This is multimodal RoPE (M-RoPE), https://arxiv.org/abs/2409.12191.
    """

    row_pairs: int
    column_pairs: int
    interleaved: bool
    """Whether pairs go in turn to time, rows and columns. Otherwise those of rows come first, and then of columns."""


@dataclass(frozen=True)
class PictureMode:
    levels: int = 1
    """How many embeddings a token has. The first is its input, and each other is added after a layer (DeepStack)."""
    axes: Axes | None = None
    both_ways: Literal["nowhere", "in windows", "everywhere"] = "nowhere"
    """In which layers a picture's tokens see its later ones too."""
    block: int = 0
    """The tokens in a block of sparse attention, whose key is turned to the position of the first."""

    def constants(self, window: int = 0) -> dict[str, bool | int]:
        """Those of `pictures.slang`, for a layer of attention."""
        axes = self.axes or Axes(0, 0, False)
        return {
            "BOTH_WAYS": self.both_ways == "everywhere" or (self.both_ways == "in windows" and window > 0),
            "ROW_PAIRS": axes.row_pairs,
            "COLUMN_PAIRS": axes.column_pairs,
            "INTERLEAVED_AXES": axes.interleaved,
        }
