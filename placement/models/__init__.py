"""Model files: the store, the converter to GGUF, and stand-in models for testing a machine."""
