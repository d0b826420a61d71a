"""How a gateway, live or simulated, tries again when an instance does not answer a request."""

ENGINE_RETRIES = 2
"""Bounded, because the request itself may be what ends the engine."""
_FREE_MISSES = 2
_MISS_PAUSE_S = 0.02


def pause_s(misses: int) -> float:
    """Before the next try, after so many instances have turned it away."""
    return _MISS_PAUSE_S * min(misses, 10) if misses > _FREE_MISSES else 0.0
