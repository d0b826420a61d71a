"""The vLLM engine: `vllm serve`, usually from a Python environment of its own."""
