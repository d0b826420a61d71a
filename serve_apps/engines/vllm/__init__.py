"""vLLM's server, from the extra or from an environment of its own."""
