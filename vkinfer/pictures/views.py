"""Views: the rectangles of pixels that a vision tower reads, and the ways in which models cut a picture into them.

Each way scales as the model's processor in transformers does, with the same filter.
"""

import hashlib
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3  # Pillow's numbers for its filters


@dataclass(frozen=True)
class View:
    """Pixels that the tower turns into a grid of tokens. Two views are equal if their pixels are."""

    pixels: NDArray[np.uint8] = field(repr=False, compare=False)
    """[height, width, RGB]"""
    rows: int
    columns: int
    digest: bytes

    @classmethod
    def of(cls, image: "Image", cell: int) -> "View":
        """A token stands for a square of `cell` pixels a side."""
        pixels = np.asarray(image)
        digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
        return cls(pixels, image.height // cell, image.width // cell, digest)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class Span(NamedTuple):
    """A view's place in a prompt."""

    start: int
    view: View

    @property
    def end(self) -> int:
        return self.start + self.view.tokens


Pieces = list[str | View]
"""What takes a picture's place in a prompt: views, and the text that marks them."""


class Scaling(Protocol):
    varies: ClassVar[bool]
    """Whether its views differ in size."""

    def cut(self, image: "Image") -> Pieces: ...


@dataclass(frozen=True)
class Cutter:
    """How a model wants a picture in its prompt. It is plain data, so it can be sent to another process."""

    placeholder: str
    """What the model's chat template writes for a picture."""
    opening: str
    scaling: Scaling
    closing: str
    stand_in: int
    """The token that the rows of a view count as, wherever something needs a token's id."""

    def cut(self, image: "Image") -> Pieces:
        return [self.opening, *self.scaling.cut(image), self.closing]


@dataclass(frozen=True)
class Square:
    """One square of a fixed size, whatever the picture's shape, as in Gemma 3."""

    varies: ClassVar[bool] = False
    side: int
    cell: int

    def cut(self, image: "Image") -> Pieces:
        return [View.of(image.resize((self.side, self.side), _BILINEAR), self.cell)]


@dataclass(frozen=True)
class NativeSize:
    """The picture at about its own size, unless that gives too few tokens or too many, as in Qwen's models."""

    varies: ClassVar[bool] = True
    cell: int
    least: int
    most: int

    def cut(self, image: "Image") -> Pieces:
        cells = [round(side / self.cell) for side in image.size]
        if math.prod(cells) > self.most:
            factor = math.sqrt(math.prod(image.size) / (self.most * self.cell**2))
            cells = [max(math.floor(side / factor / self.cell), 1) for side in image.size]
        elif math.prod(cells) < self.least:
            factor = math.sqrt(self.least * self.cell**2 / math.prod(image.size))
            cells = [math.ceil(side * factor / self.cell) for side in image.size]
        return [_of_cells(image, cells, self.cell, self.most)]


@dataclass(frozen=True)
class FixedArea:
    """The picture in its own shape, as large as `most` tokens allow, as in Gemma 4."""

    varies: ClassVar[bool] = True
    cell: int
    most: int

    def cut(self, image: "Image") -> Pieces:
        factor = math.sqrt(self.most * self.cell**2 / math.prod(image.size))
        cells = [max(math.floor(factor * side / self.cell), 1) for side in image.size]
        return [_of_cells(image, cells, self.cell, self.most)]


@dataclass(frozen=True)
class Tiles:
    """Squares that cover the picture once its longer edge is `longest`, and then all of it in one, as in SmolVLM."""

    varies: ClassVar[bool] = False
    side: int
    cell: int
    longest: int

    def cut(self, image: "Image") -> Pieces:
        side, wide = self.side, image.width >= image.height

        def with_longer_edge(longer: int) -> int:
            """The shorter edge, in the image's present shape."""
            ratio = image.width / image.height
            return int(longer / ratio if wide else longer * ratio)

        def resized(longer: int, shorter: int) -> "Image":
            return image.resize((longer, shorter) if wide else (shorter, longer), _LANCZOS)

        image = resized(self.longest, max(_round_up(with_longer_edge(self.longest), 2), 1))
        longer = _round_up(self.longest, side)
        image = resized(longer, max(_round_up(with_longer_edge(longer), side), side))
        pieces: Pieces = []
        if longer > side:
            for row, top in enumerate(range(0, image.height, side), 1):
                for column, left in enumerate(range(0, image.width, side), 1):
                    tile = View.of(image.crop((left, top, left + side, top + side)), self.cell)
                    pieces += [f"<fake_token_around_image><row_{row}_col_{column}>", tile]
                pieces.append("\n")
            pieces.append("\n")
        return [*pieces, "<fake_token_around_image><global-img>", View.of(resized(side, side), self.cell)]


def _of_cells(image: "Image", cells: list[int], cell: int, most: int) -> View:
    """The image with that many cells across and down. A thin strip, whose height was rounded up, is squeezed."""
    longer = cells.index(max(cells))
    cells[1 - longer] = min(cells[1 - longer], most)
    cells[longer] = min(cells[longer], most // cells[1 - longer])
    return View.of(image.resize((cells[0] * cell, cells[1] * cell), _BICUBIC), cell)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
