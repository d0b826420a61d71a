"""The stand-in models of `placement.hardware.standins`, with a projector and their shapes as read.

python -m tests.support.standins qwen3-30b-a3b out.gguf [--fill] [--layers N]
"""

import argparse
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gguf import GGUFWriter

from fit.shape import ModelShape
from placement.hardware.standins import SHAPES, WINDOW, StandinSpec, write
from placement.headers import read_gguf

__all__ = ["PUBLIC", "SHAPES", "WINDOW", "StandinSpec", "write", "write_standin"]

PUBLIC = tuple(name for name in SHAPES if name != "tiny")


def write_standin(name: str, path: Path, fill: bool = False, layers: int | None = None) -> Path:
    """Writes one of `SHAPES`. "tiny" takes 3 MB and loads in an instant."""
    shape = SHAPES[name]
    write(replace(shape, layers=layers or shape.layers), path, fill)
    return path


def write_projector(
    path: Path, text_width: int = 256, side: int = 896, width: int = 1152, ffn: int = 4304
) -> Path:
    """Gemma 3's image encoder with two layers of zeros, for a language model of `text_width`."""
    writer = GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    keys = {"image_size": side, "patch_size": 14, "embedding_length": width, "block_count": 2}
    keys |= {"feed_forward_length": ffn, "projection_dim": text_width, "attention.head_count": 16}
    for key, value in keys.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    shapes = {
        "v.patch_embd.weight": (width, 3, 14, 14),
        "v.position_embd.weight": ((side // 14) ** 2, width),
        "mm.input_projection.weight": (width, text_width),
        "mm.soft_emb_norm.weight": (width,),
    }
    for layer in range(2):
        block = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
        block |= {
            "ln1": (width,),
            "ln2": (width,),
            "ffn_up": (ffn, width),
            "ffn_down": (width, ffn),
        }
        shapes |= {f"v.blk.{layer}.{name}.weight": dims for name, dims in block.items()}
    for name, dims in shapes.items():
        half = len(dims) == 2 and "position" not in name
        writer.add_tensor(name, np.zeros(dims, np.float16 if half else np.float32))
    save(writer)
    return path


def save(writer: GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def shape_of(path: Path) -> ModelShape:
    with path.open("rb") as file:
        return read_gguf([file])


@cache
def standin_shape(name: str, layers: int | None = None) -> ModelShape:
    """What the header reader makes of a stand-in."""
    with TemporaryDirectory() as folder:
        return shape_of(write_standin(name, Path(folder, "model.gguf"), layers=layers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a stand-in model.")
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--fill", action="store_true", help="write random weights")
    parser.add_argument("--layers", type=int, help="use fewer layers, for a smaller file")
    args = parser.parse_args()
    write_standin(args.model, args.out, args.fill, args.layers)
