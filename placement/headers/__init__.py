"""Reads a model's shape from its GGUF or safetensors headers, without loading its weights."""

from placement.headers.companions import with_companions
from placement.headers.config_tensors import shape_as_gguf
from placement.headers.fields import HeaderError
from placement.headers.gguf_shape import read_gguf
from placement.headers.safetensors import read_safetensors

__all__ = ["HeaderError", "read_gguf", "read_safetensors", "shape_as_gguf", "with_companions"]
