"""Checks that every engine applies to a request: its task, its LoRA variant and its media."""

import base64
import io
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
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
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
    start = text.rfind(",") + 1
    # This runs on the event loop, so try to avoid decoding megabytes of base64. PNG and JPEG give
    # their size near the start; Pillow may need the whole file for the other formats.
    head = text[start : start + _HEADER_CHARACTERS]
    return (
        _pixels_in(head, ("PNG", "JPEG"))
        or _pixels_in(text[start:], _FORMATS)
        or _pixels_in_flawed_png(head)
    )


def _pixels_in_flawed_png(encoded: str) -> int:
    """Pillow refuses a PNG with a wrong checksum or huge metadata, but llama.cpp decodes it."""
    try:
        start, width, height = struct.unpack_from(">16sII", base64.b64decode(encoded[:32]))
    except (struct.error, ValueError):
        return 0
    return width * height if start == _PNG_START else 0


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
