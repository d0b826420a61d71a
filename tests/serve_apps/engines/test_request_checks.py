"""A small file can hold an image that takes gigabytes once it is decoded."""

import base64
import io

import pytest
from PIL import Image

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


@pytest.mark.parametrize("data", ["", "é", "a", blank(8)[:30], "UklGRiQAAABXQVZFZm10IBAAAAAB"])
def test_what_is_no_image_is_left_to_the_engine(data):
    assert check_media({"type": "input_audio", "input_audio": {"data": data}}) is None
