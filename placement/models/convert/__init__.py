"""Converts safetensors models to GGUF, or refuses by name what would not come out exact.

`support` is light enough for planning; `writer` loads numpy and gguf.
"""
