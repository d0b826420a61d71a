"""llama-cpp-python's `Llama`, behind a small server of Roost's own.

The package's server cuts a stream off when a second request comes, cannot be cancelled in a
prefill, shortens long inputs to embed, and reports no progress.
"""
