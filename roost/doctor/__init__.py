"""Finds what would make a load fail or run slowly, and names the command that mends it."""
