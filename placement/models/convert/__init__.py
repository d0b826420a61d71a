"""Converts safetensors models to GGUF. A model that would not convert exactly is refused.

Only `support` is cheap to import. The other modules load numpy and gguf.
"""
