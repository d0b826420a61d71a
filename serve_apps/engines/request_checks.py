"""Checks that every engine applies to a request: its task, its LoRA variant and its media."""

import base64
import io
import math
import re
import struct
from collections.abc import Mapping
from typing import Any, NoReturn

from placement.config.catalogue.schema import Task
from serve_apps.apis import APIS
from serve_apps.engines.interface import EngineOrder, Outdated, Unsupported

VARIANT = "roost_variant"
"""A field that the gateway adds to a request to name one of the model's LoRA `variants`."""
MAX_PIXELS = 128_000_000
"""The limit for all of a request's images, which an engine decodes at full size before scaling."""
_HEADER_CHARACTERS = 65536
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4}){4,8}")
"""Matches the first 12 to 24 bytes of a file in base64."""
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_IMAGE_SIGNATURE = re.compile(
    rb"""\x89PNG | GIF8
    | \xff+\xd8 | \xff{12}  # JPEG, which may begin with padding
    | BM.{13}\0\0\0         # BMP
    | 8BPS                  # Photoshop
    | P[2356][\s#\d]        # PNM
    | \#\?R                 # Radiance
    | .(\0[\x02\x03\x0a\x0b]|\x01[\x01\x09]).{13}[\x08\x0f\x10\x18\x20]  # TGA's type and depth
    """,
    re.DOTALL | re.VERBOSE,
)
"""How each format that llama.cpp decodes begins."""
_MEDIA_TYPES = ("image", "image_url", "input_image", "input_audio", "input_video", "video_url")
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "PSD", "PPM", "TGA")


def task_of(order: EngineOrder) -> Task:
    return order.spec.task_for(order.files.shape)


def refuse_other_task(order: EngineOrder, route: str) -> None:
    task, wanted = task_of(order), APIS[route].task
    if wanted not in (None, task):
        advice = f"List it under another name with `task: {wanted}`"
        if wanted == "generate" and order.files.shape.encoder:
            advice = "Choose a model that generates text"
        raise Unsupported(
            f"{order.placement.model} has `task: {task}`, so it does not answer {route}. {advice}."
        )


def refuse_tools(order: EngineOrder) -> NoReturn:
    raise Unsupported(
        f"The chat template of {order.placement.model} has no place for `tools`, so the model "
        "would never see them. Choose a model that was trained for tools, or give this one a "
        "template that has them."
    )


def variant_of(order: EngineOrder, request: Mapping[str, Any]) -> str | None:
    """The request's key in `ModelSpec.loras`. Raises `Unsupported` if its adapters are unusable."""
    variant: str | None = request.get(VARIANT)
    if variant is not None and variant not in order.spec.variants:
        raise Outdated
    if fault := order.files.lora_faults.get(variant):
        raise Unsupported(f"{variant or order.placement.model} cannot be served: lora: {fault}")
    return variant


def check_media(request: dict[str, Any]) -> None:
    """Refuse media URLs, which llama.cpp downloads even when offline, and oversized images."""
    pending: list[tuple[object, bool]] = [(request, False)]
    pixels = 0
    while pending:
        value, in_media = pending.pop()
        if isinstance(value, dict):
            in_media = in_media or value.get("type") in _MEDIA_TYPES
            pending += ((each, in_media or key == "multimodal_data") for key, each in value.items())
        elif isinstance(value, list):
            pending += ((item, in_media) for item in value)
        elif in_media and isinstance(value, str):
            if value.startswith("http"):
                raise Unsupported(
                    "Roost fetches no URL for a request. Send the media as base64 data."
                )
            if (pixels := pixels + _pixels(value)) > MAX_PIXELS:
                raise Unsupported(
                    f"The images have over {MAX_PIXELS // 10**6} megapixels in all. "
                    "Scale them down, or send fewer."
                )


def _pixels(text: str) -> int:
    """The pixel count in the header of a base64 image or data URL; 0 if it is not an image."""
    start = 0 if _BASE64.match(text) else text.find(",") + 1
    # This runs on the event loop, so try to avoid decoding megabytes of base64. PNG and JPEG give
    # their size near the start; Pillow may need the whole file for the other formats.
    head = text[start : start + _HEADER_CHARACTERS]
    return (
        _pixels_in(head, ("PNG", "JPEG"))
        or _pixels_in(text[start:], _FORMATS)
        or _pixels_beyond_pillow(head)
    )


def _pixels_beyond_pillow(encoded: str) -> int:
    """llama.cpp decodes some images that Pillow cannot open, so they must not count as empty.

    A PNG with a wrong checksum or huge metadata is measured here, and the rest are refused.
    """
    start = base64.b64decode(found[0]) if (found := _BASE64.match(encoded)) else b""
    if start.startswith(_PNG_START) and len(start) >= 24:
        return math.prod(struct.unpack_from(">II", start, len(_PNG_START)))
    if _IMAGE_SIGNATURE.match(start):
        raise Unsupported("Roost cannot read the size of an image. Save it again as PNG or JPEG.")
    return 0


def _pixels_in(encoded: str, formats: tuple[str, ...]) -> int:
    from PIL import Image  # Slow to import, and few models take images.

    # Pillow's own limit guards decoding, and only headers are read here.
    Image.MAX_IMAGE_PIXELS = None
    try:
        content = base64.b64decode(encoded + "==")
        with Image.open(io.BytesIO(content), formats=formats) as image:
            return image.width * image.height
    except (OSError, ValueError):
        return 0
