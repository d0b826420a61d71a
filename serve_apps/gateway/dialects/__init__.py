"""Rewrites OpenAI and Anthropic requests and replies where engines differ from those APIs."""
