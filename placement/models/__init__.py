"""Model files: the store, the converter to GGUF, and stand-ins for testing a machine."""
