"""A picture as a user gives it, and its decoding to upright pixels of 8-bit RGB.

Pillow is imported only when a picture is opened, since most runs have none.
"""

import base64
import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from vkinfer.errors import VkinferError

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 64_000_000
"""It lets a camera's 50 or 60 megapixels pass. Decoding takes up to 12 bytes for each."""
MOST_BYTES = 64 << 20

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")  # no other decoder of Pillow's ever sees a user's bytes
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ORIENTATION = 0x0112  # the tag in EXIF


@dataclass(frozen=True)
class Picture:
    """The bytes of a JPEG, PNG, WebP or GIF file. They are not looked at until they are needed."""

    data: bytes = field(repr=False)
    name: str = field(default="The picture", compare=False)
    """What messages call it."""

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Picture":
        """Reads a file, and checks its header."""
        try:
            with Path(path).open("rb") as file:
                picture = cls(file.read(MOST_BYTES + 1), os.fsdecode(path))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise VkinferError(f"Cannot read {os.fsdecode(path)[:200]}: {reason}. Give a picture's file.") from None
        if len(picture.data) > MOST_BYTES:
            raise VkinferError(f"{picture.name} is larger than the limit of {MOST_BYTES >> 20} MiB. Scale it down.")
        picture.size()
        return picture

    @classmethod
    def from_base64(cls, text: str) -> "Picture":
        """Takes base64, bare or as a `data:` URL. It never fetches a URL or opens a path."""
        encoded = text[url.end() :] if (url := _DATA_URL.match(text)) else text
        encoded = "".join(encoded.split())  # some encoders break lines
        try:
            return cls(base64.b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True))
        except ValueError:
            raise VkinferError(
                "A picture must come as its data, like data:image/png;base64,iVBORw0K. "
                "vkinfer fetches no URL, and takes no path here."
            ) from None

    @classmethod
    def of(cls, given: object) -> "Picture":
        """Takes a path, a `data:` URL, a file's bytes, Pillow's image or an array of pixels."""
        if isinstance(given, Picture):
            return given
        if isinstance(given, bytes | bytearray | memoryview):
            return cls(bytes(given))
        if isinstance(given, str) and re.match(r"data:|[a-z][a-z0-9+.-]+://", given, re.IGNORECASE):
            return cls.from_base64(given)
        if isinstance(given, str | os.PathLike):
            return cls.read(given)
        import numpy as np
        from PIL import Image

        if isinstance(given, np.ndarray) and given.dtype == np.uint8 and given.ndim in (2, 3) and given.size:
            with suppress(TypeError):  # it has no 3 or 4 channels
                given = Image.fromarray(given)
        if not isinstance(given, Image.Image):
            raise VkinferError(
                "A picture must be a path, bytes, a data URL, a PIL image or a uint8 array of [height, width, 3], "
                f"not this value of type {type(given).__name__}."
            )
        with _explained(cls.name), io.BytesIO() as file:
            _upright_rgb(_checked(given, cls.name)).save(file, "PNG", compress_level=0, icc_profile=None, exif=b"")
            return cls(file.getvalue())

    def data_url(self) -> str:
        with self._opened() as image:
            kind = "jpeg" if image.format == "MPO" else str(image.format).lower()
        return f"data:image/{kind};base64,{base64.b64encode(self.data).decode()}"

    def size(self) -> tuple[int, int]:
        """The width and height that its header states. This decodes nothing."""
        with self._opened() as image:
            return image.size

    def decode(self) -> "Image":
        """The pixels as a viewer shows them: upright, and on white where they are transparent. Of a film, the first."""
        with self._opened() as image:
            image.load()
            return _upright_rgb(image)

    @contextmanager
    def _opened(self) -> Iterator["Image"]:
        from PIL import Image, UnidentifiedImageError

        with _explained(self.name):
            try:
                image = Image.open(io.BytesIO(self.data), formats=_FORMATS)
            except UnidentifiedImageError:
                raise VkinferError(f"{self.name} is not a JPEG, PNG, WebP or GIF. Convert it to one.") from None
            yield _checked(image, self.name)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turns whatever a decoder raises into a message. Its warnings are of metadata, or of sizes checked here."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except VkinferError:
        raise
    except Image.DecompressionBombError:
        raise VkinferError(f"{name} has more than the limit of {MOST_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # the decoders raise half a dozen kinds for a damaged file
        raise VkinferError(f"{name} is damaged or cut short ({str(error)[:100]}). Give a whole picture.") from error


def _checked(image: "Image", name: str) -> "Image":
    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise VkinferError(
            f"{name} has {image.width:,} by {image.height:,} pixels, and the limit is {MOST_PIXELS:,}. Scale it down."
        )
    return image


def _upright_rgb(image: "Image") -> "Image":
    import numpy as np
    from PIL import Image

    turns, orientation = Image.Transpose, None
    with suppress(Exception):  # a viewer shows a picture whose EXIF is damaged, too
        orientation = image.getexif().get(_ORIENTATION)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
        levels = np.asarray(image)
        grey = (levels.clip(0, 0xFFFF) >> 8).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    mirrors = {2: turns.FLIP_LEFT_RIGHT, 4: turns.FLIP_TOP_BOTTOM, 5: turns.TRANSPOSE, 7: turns.TRANSVERSE}
    rotations = {3: turns.ROTATE_180, 6: turns.ROTATE_270, 8: turns.ROTATE_90}
    turn = (mirrors | rotations).get(orientation) if isinstance(orientation, int) else None
    return image if turn is None else image.transpose(turn)
