"""Adds to a model's shape what its engine loads beside it: a projector and a draft model.

A projector is the encoder that turns images or audio into the language model's input.
"""

from dataclasses import replace
from typing import BinaryIO

from fit.shape import ModelShape, Projector
from placement.headers.fields import HeaderError
from placement.headers.gguf_file import read_header

MAX_PATCHES = 16_384
"""The image size assumed for an encoder that takes any size: 4,096 tokens of four patches each."""
AUDIO_FRAMES = 1500
"""Thirty seconds, which is as much as an audio encoder takes at once."""
_FIXED_SIZE_PROJECTORS = ("", "mlp", "ldp", "ldpv2", "gemma3", "idefics3", "internvl", "llama4")


def with_companions(
    shape: ModelShape, projector: BinaryIO | None, draft: ModelShape | None
) -> ModelShape:
    return replace(
        shape, projector=_read_projector(projector) if projector else shape.projector, draft=draft
    )


def image_encoder(
    weight_bytes: int, *, side: int, patch: int, width: int, ffn: int, heads: int
) -> Projector:
    """Sizes an encoder's buffers for its largest image. `side` is in pixels; 0 means any size."""
    patch = patch or 14
    patches = (side // patch) ** 2 or MAX_PATCHES
    return Projector(
        weight_bytes=weight_bytes,
        compute_bytes=4 * patches * (4 * width + 2 * (ffn or 4 * width) + 9 * patch * patch),
        score_bytes=6 * heads * patches * patches,
    )


def _read_projector(file: BinaryIO) -> Projector:
    header = read_header(file)
    if header.fields().text("general.architecture") != "clip":
        raise HeaderError("not a projector: look for a GGUF file whose name starts with mmproj")
    clip, vision, audio = (header.fields(f"clip.{part}") for part in ("", "vision.", "audio."))
    weight_bytes = sum(tensor.kind.size_bytes(tensor.dims) for tensor in header.tensors)
    images = Projector(weight_bytes=weight_bytes, compute_bytes=0)
    if width := vision.number("embedding_length", default=0):
        kind = clip.text("projector_type") or vision.text("projector_type")
        images = image_encoder(
            weight_bytes,
            side=vision.number("image_size", default=0) if kind in _FIXED_SIZE_PROJECTORS else 0,
            patch=vision.number("patch_size", default=0),
            width=width,
            ffn=vision.number("feed_forward_length", default=0),
            heads=vision.number("attention.head_count", default=16),
        )
    audio_bytes = 4 * AUDIO_FRAMES * 12 * audio.number("embedding_length", default=0)
    audio_scores = 6 * AUDIO_FRAMES**2 * audio.number("attention.head_count", default=0)
    return Projector(
        weight_bytes=weight_bytes,
        compute_bytes=images.compute_bytes + audio_bytes,
        score_bytes=images.score_bytes + audio_scores,
    )
