"""Model files: the store that finds and fetches them, and the converter to GGUF."""
