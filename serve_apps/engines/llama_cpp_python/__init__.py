"""The llama-cpp-python engine: the package's `Llama` class behind a small server of Roost's own.

The package's own server is not used, because it cuts off a stream when a second request comes,
cannot be cancelled during prefill, truncates long inputs to embed, and reports no progress.
"""
