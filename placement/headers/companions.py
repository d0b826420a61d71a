"""What runs beside a model in its engine: a projector for images or audio, and a draft model."""

from dataclasses import replace
from typing import BinaryIO

from fit.shape import ModelShape, Projector
from placement.headers.fields import HeaderError
from placement.headers.gguf_file import read_header

MAX_PATCHES = 16_384
"""The largest image of an encoder that takes any size: 4,096 tokens, each of four patches."""
AUDIO_FRAMES = 3000


def with_companions(
    shape: ModelShape, projector: BinaryIO | None, draft: ModelShape | None
) -> ModelShape:
    return replace(
        shape, projector=_read_projector(projector) if projector else shape.projector, draft=draft
    )


def image_scratch_bytes(*, side: int, patch: int, width: int, ffn: int) -> int:
    """Activations and pixels of the largest image. A side of 0 stands for any size."""
    patch = patch or 14
    patches = (side // patch) ** 2 or MAX_PATCHES
    return 4 * patches * (4 * width + 2 * ffn + 9 * patch * patch)


def _read_projector(file: BinaryIO) -> Projector:
    header = read_header(file)
    if header.fields().text("general.architecture") != "clip":
        raise HeaderError("the projector is not a projector's GGUF file, usually named mmproj-*")
    clip, vision, audio = (header.fields(f"clip.{part}") for part in ("", "vision.", "audio."))
    kind = clip.text("projector_type") or vision.text("projector_type")
    fixed_size = kind in ("", "mlp", "ldp", "ldpv2", "gemma3", "idefics3", "internvl", "llama4")
    scratch = 0
    if width := vision.number("embedding_length", default=0):
        scratch += image_scratch_bytes(
            side=vision.number("image_size", default=0) if fixed_size else 0,
            patch=vision.number("patch_size", default=0),
            width=width,
            ffn=vision.number("feed_forward_length", default=0) or 4 * width,
        )
    scratch += 4 * AUDIO_FRAMES * 12 * audio.number("embedding_length", default=0)
    weights = sum(tensor.kind.size_bytes(tensor.dims) for tensor in header.tensors)
    return Projector(weight_bytes=weights, compute_bytes=scratch)
