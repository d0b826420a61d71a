"""Ollama's API, translated to and from the routes that engines answer."""
