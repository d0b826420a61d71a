"""Reads and checks a request before any model is loaded for it."""
