"""Shares a node's cores among the engines that are computing on them."""

from collections.abc import Sequence


def divide(cores: int, limits: Sequence[int]) -> list[int]:
    """Even shares, each within its limit and at least 1. What one cannot use goes to the rest."""
    shares = [1] * len(limits)
    for done, index in enumerate(sorted(range(len(limits)), key=limits.__getitem__)):
        shares[index] = max(1, min(limits[index], cores // (len(limits) - done)))
        cores -= shares[index]
    return shares
