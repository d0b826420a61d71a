"""Keeps a request from making an engine fetch anything."""

from typing import Any

from serve_apps.engines.interface import Unsupported

_MEDIA_TYPES = ("image", "image_url", "input_image", "input_audio", "input_video", "video_url")


def refuse_remote_media(request: dict[str, Any]) -> None:
    """llama.cpp downloads whatever begins with "http" in a media part, even when offline."""
    pending: list[tuple[object, bool]] = [(request, False)]
    while pending:
        value, in_media = pending.pop()
        if isinstance(value, dict):
            in_media = in_media or value.get("type") in _MEDIA_TYPES
            pending += ((member, in_media) for member in value.values())
        elif isinstance(value, list):
            pending += ((member, in_media) for member in value)
        elif in_media and isinstance(value, str) and value.startswith("http"):
            raise Unsupported("Roost fetches no URL for a request. Send the media as base64 data.")
