"""Pictures as people have them."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.pictures.models import file_of
from vkinfer.errors import VkinferError
from vkinfer.pictures.picture import Picture
from vkinfer.pictures.views import FixedArea, NativeSize, Tiles, View

COLOURS = np.array([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[0, 0, 0], [255, 255, 0], [255, 255, 255]]], np.uint8)
PIXELS = COLOURS.repeat(16, 0).repeat(16, 1)


def decoded(given):
    return np.asarray(Picture.of(given).decode()).astype(int)


def png(width, height, depth, colour_type, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("format", "mode"),
    [("PNG", "RGB"), ("PNG", "P"), ("PNG", "RGBA"), ("JPEG", "RGB"), ("JPEG", "CMYK"), ("WEBP", "RGB"), ("GIF", "P")],
)
def test_each_format_gives_its_colours(format, mode):
    data = file_of(Image.fromarray(PIXELS).convert(mode), format, quality=95)
    assert np.abs(decoded(data)[8::16, 8::16] - COLOURS).max() <= 6


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_it_upright(format, orientation):
    image, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[0x0112] = orientation
    image.info["exif"] = exif.tobytes()
    upright = np.asarray(ImageOps.exif_transpose(image))[8::16, 8::16]
    assert np.abs(decoded(file_of(image, format, exif=exif, quality=95))[8::16, 8::16] - upright).max() <= 6
    assert np.array_equal(decoded(image)[8::16, 8::16], upright)


def test_what_is_transparent_is_white():
    assert decoded(file_of(np.array([[[0, 0, 0, 0], [0, 0, 200, 128]]], np.uint8))).tolist() == [
        [[255, 255, 255], [127, 127, 227]]
    ]
    assert decoded(png(2, 1, 8, 4, [bytes([0, 0, 9, 255])])).tolist() == [[[255] * 3, [9] * 3]]
    assert (decoded(file_of(Image.new("P", (2, 2), 0), "GIF", transparency=0)) == 255).all()


def test_16_bits_are_scaled_and_not_clipped():
    assert decoded(png(3, 1, 16, 0, [struct.pack(">3H", 0x0100, 0x8080, 0xFFFF)]))[0, :, 1].tolist() == [1, 128, 255]
    assert decoded(png(1, 1, 16, 2, [struct.pack(">3H", 0x0100, 0x8080, 0xFFFF)])).tolist() == [[[1, 128, 255]]]


def test_a_film_is_its_first_frame():
    first, second = Image.fromarray(PIXELS), Image.new("RGB", (48, 32))
    assert np.array_equal(decoded(file_of(first, "GIF", save_all=True, append_images=[second])), PIXELS)


def test_every_form_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := file_of(PIXELS))
    for given in (path, str(path), data, Picture(data).data_url(), PIXELS, Image.open(path)):
        assert np.array_equal(decoded(given), PIXELS)
    assert Picture.from_base64(base64.encodebytes(data).decode()) == Picture(data)


@pytest.mark.parametrize("side", [8001, 60_000])
def test_too_many_pixels_are_refused_by_the_header(side):
    with pytest.raises(VkinferError, match=r"limit (is|of) 64,000,000"):
        Picture(png(side, side, 8, 2, [])).size()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "not a JPEG"),
        (file_of(PIXELS, "BMP"), "not a JPEG"),
        (file_of(PIXELS)[:-40], "cut short"),
        ("https://example.invalid/a.png", "fetches no URL"),
        ("data:image/png;base64,é", "as its data"),
        ("no/such.png", "No such file"),
        ("a\0.png", "Cannot read"),
        (np.zeros((2, 2, 7), np.uint8), "uint8 array"),
        (3, "type int"),
    ],
    ids=range(9),
)
def test_refusals(given, message):
    with pytest.raises(VkinferError, match=message):
        decoded(given)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_damaged_file_is_decoded_or_refused(format):
    rng, whole, refused = np.random.default_rng(0), file_of(PIXELS, format), 0
    for _ in range(60):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(len(data), size=3)] = rng.integers(256, size=3)
        try:
            assert Picture(data.tobytes()).decode().mode == "RGB"
        except VkinferError:
            refused += 1
    assert refused


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (2, 3000), (700, 500)])
@pytest.mark.parametrize("scaling", [NativeSize(8, 64, 100), NativeSize(8, 2, 2), FixedArea(12, 100), Tiles(32, 8, 96)])
def test_a_view_of_any_shape_stays_within_its_tokens(scaling, size):
    views = [piece for piece in scaling.cut(Image.new("RGB", size)) if isinstance(piece, View)]
    assert views and all(0 < view.tokens <= getattr(scaling, "most", 16) for view in views)
    assert all(view.pixels.shape == (view.rows * scaling.cell, view.columns * scaling.cell, 3) for view in views)
