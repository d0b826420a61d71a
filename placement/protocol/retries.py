"""How a gateway, live or simulated, tries again when an instance does not answer a request."""

ENGINE_RETRIES = 2
"""Retries after an engine dies. Bounded, because the request itself may be what kills it."""
_FREE_MISSES = 2
_MISS_PAUSE_S = 0.02


def pause_s(misses: int) -> float:
    """The pause before a request is routed again, after `misses` instances have rejected it."""
    return _MISS_PAUSE_S * min(misses, 10) if misses > _FREE_MISSES else 0.0
