"""How a model truly behaves, where that differs from what the planner assumes of it."""

from dataclasses import dataclass

from placement.protocol.failures import Failure


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """None leaves a figure to `fit.speed`. The scheduler learns of these only by measuring."""

    start_s: float | None = None
    """Taken to include its time on the disk, which is then not modelled for it."""
    wake_s: float | None = None
    park_s: float | None = None
    reload_s: float | None = None
    """A wake after parking without its weights."""
    prefill_token_s: float | None = None
    decode_token_s: float | None = None
    batch_token_s: float | None = None
    """What each further request in a batch adds to a step."""
    request_s: float = 0.0
    """Work for each request, whatever its length."""
    decoders: float = 1.0
    """How many such engines can decode side by side on one device without slowing each other."""
    memory_factor: float = 1.0
    """Its true memory over its estimate."""
    parked_bytes: int | None = None
    """What it keeps, when parked, on each device that it computes on."""
    load_failure: Failure | None = None
