"""A small file can hold an image that takes gigabytes once it is decoded."""

import base64
import io
import random
import struct
from unittest.mock import Mock

import pytest
from PIL import Image, PngImagePlugin

from serve_apps.engines import request_checks
from serve_apps.engines.interface import Unsupported
from serve_apps.engines.request_checks import check_media


def blank(side, format="PNG"):
    content = io.BytesIO()
    Image.new("1", (side, side)).save(content, format)
    return base64.b64encode(content.getvalue()).decode()


def parts(image):
    url = f"data:image/png;base64,{image}"
    return [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": image}},
        {"prompt_string": "x", "multimodal_data": [image.rstrip("=")]},
    ]


@pytest.mark.parametrize("part", parts(blank(8000)), ids=range(4))
def test_the_pixels_of_all_images_are_bounded(part):
    check_media({"messages": [{"content": [part] * 2}]})
    with pytest.raises(Unsupported, match="128 megapixels"):
        check_media({"messages": [{"content": [part] * 3}]})


@pytest.mark.parametrize(
    "data", ["", "é", "a", "auto", "UklGRiQAAABXQVZFZm10IBAAAAAB", "AAABukQABAAEAQGJw/gAAAG7"]
)
def test_what_is_no_image_is_left_to_the_engine(data):
    assert check_media({"type": "input_audio", "input_audio": {"data": data}}) is None


@pytest.mark.parametrize(
    ("format", "comment_bytes", "whole"),
    [("PNG", 0, False), ("JPEG", 0, False), ("JPEG", 65000, True), ("WEBP", 0, True)],
)
def test_only_the_start_of_a_large_image_is_decoded_if_that_holds_its_size(
    monkeypatch, format, comment_bytes, whole
):
    content = io.BytesIO()
    noise = Image.frombytes("L", (800, 800), random.Random(0).randbytes(800 * 800))
    noise.save(content, format, comment=b"x" * comment_bytes)
    image = base64.b64encode(content.getvalue()).decode()
    monkeypatch.setattr(request_checks, "MAX_PIXELS", 800 * 800 - 1)
    monkeypatch.setattr(base64, "b64decode", decode := Mock(wraps=base64.b64decode))
    with pytest.raises(Unsupported):
        check_media({"type": "image", "data": image})
    assert (max(len(call.args[0]) for call in decode.call_args_list) >= len(image)) is whole


@pytest.mark.parametrize("flaw", ["long text", "wrong checksum"])
def test_a_png_that_only_the_engine_can_read_is_counted(monkeypatch, flaw):
    notes, file = PngImagePlugin.PngInfo(), io.BytesIO()
    notes.add_text("note", "x" * (2_000_000 if flaw == "long text" else 1), zip=True)
    Image.new("1", (40, 30)).save(file, "PNG", pnginfo=notes)
    content = bytearray(file.getvalue())
    if flaw == "wrong checksum":
        content[30] ^= 1
    request = {"type": "image", "data": base64.b64encode(content).decode()}
    monkeypatch.setattr(request_checks, "MAX_PIXELS", 40 * 30)
    check_media(request)
    monkeypatch.setattr(request_checks, "MAX_PIXELS", 40 * 30 - 1)
    with pytest.raises(Unsupported):
        check_media(request)


def saved(format):
    file = io.BytesIO()
    Image.new("RGB", (4, 3)).save(file, format)
    return file.getvalue()


# llama.cpp's decoder, stb_image, reads each of these as 4 by 3 pixels. Pillow reads none.
ONLY_THE_ENGINE_READS = {
    "Radiance": b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 3 +X 4\n" + bytes(48),
    "15-bit TGA": struct.pack("<2xB9xHHBx", 2, 4, 3, 15) + bytes(24),
    "16-bit PSD": struct.pack(">4sH6xHIIHH14x", b"8BPS", 1, 3, 3, 4, 16, 3) + bytes(72),
    "padded JPEG": b"\xff" + saved("JPEG"),
}


@pytest.mark.parametrize("kind", ONLY_THE_ENGINE_READS)
def test_an_image_whose_size_cannot_be_read_is_refused(kind):
    for part in parts(base64.b64encode(ONLY_THE_ENGINE_READS[kind]).decode()):
        with pytest.raises(Unsupported, match="PNG or JPEG"):
            check_media(part)


@pytest.mark.parametrize("format", ["JPEG", "GIF", "BMP", "PPM", "TGA"])
def test_text_after_the_base64_does_not_hide_an_image(format):
    """llama.cpp stops decoding at the first character that is not base64."""
    image = base64.b64encode(saved(format)).decode()
    check_media({"type": "image", "data": image})
    with pytest.raises(Unsupported, match="PNG or JPEG"):
        check_media({"type": "image", "data": image + "…"})


def test_a_png_cut_off_before_its_size_is_refused():
    with pytest.raises(Unsupported, match="PNG or JPEG"):
        check_media({"type": "image", "data": blank(8)[:30]})


def test_a_comma_after_the_base64_does_not_hide_an_image():
    with pytest.raises(Unsupported, match="128 megapixels"):
        check_media({"type": "image", "data": blank(12000) + ",x"})
