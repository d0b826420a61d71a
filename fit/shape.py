"""A model as far as its memory and speed depend on it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelShape:
    architecture: str
    layers: int
    train_context: int
    weight_bytes: int
    expert_bytes: int = 0
    """The part of `weight_bytes` in routed experts."""
    active_bytes: int
    """Weights read to decode one token."""
    encoder: bool = False
    """It embeds or ranks, and cannot generate."""
