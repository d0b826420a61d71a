"""The cost model, which prices every choice in expected seconds of users' waiting."""

from math import exp

from fit.launch import Launch
from fit.plan import Placement, Tier
from fit.request import FitPolicy, FitRequest
from fit.shape import ModelShape
from fit.snapshot import Resident
from fit.speed import DOWNLOAD, Machine, pace

TYPICAL_INPUT_TOKENS = 512
TYPICAL_OUTPUT_TOKENS = 128
FOLLOW_UPS = 2
"""Requests expected after a first one, for a model whose rate is not yet known."""
JUST_USED_RETURNS = 0.5
"""How often a model that was just used is expected back, beyond what its rate predicts."""
LONG_PROMPT_SHARE = 0.25
"""The share of requests whose length is assumed to be spread evenly up to the full context."""
EXTRA_DEVICE_SHARE = 0.05
"""What each further device adds to a request's time, in hops and in contention."""
LEAST_VICTIM_S = 0.001
"""Every victim costs at least this, so the cheapest set never includes a needless one."""
BYSTANDERS = 6
"""A long start holds a GPU's room, which keeps about this many requests to other models waiting."""
MOVE_RESTARTS = 3
"""The restarts that follow when a parked model starts elsewhere, and displaces others there."""
SHORT_WAIT_S = 10.0
"""Up to this long, waiting for a busy or protected resident is preferred to degrading a launch."""


def eviction_costs(resident: Resident, policy: FitPolicy) -> tuple[float, list[tuple[float, Tier]]]:
    """What a resident's users lose if it is stopped, and if it is parked in each of its tiers."""
    placement = resident.placement
    horizon_s = policy.horizon_s
    returns = horizon_s * (
        resident.requests_per_s + JUST_USED_RETURNS / (resident.idle_s + horizon_s)
    )
    # A prompt cache is lost once, however often the model returns.
    cache_s = resident.cache_s * returns / (1 + returns)
    stop_s = LEAST_VICTIM_S + returns * (placement.start_s + bystanders_s(placement)) + cache_s
    if resident.parked:
        return max(LEAST_VICTIM_S, stop_s - returns * placement.wake_s), []
    # Parking on a GPU drops the KV cache; on a CPU the cache stays where it is.
    least_s = LEAST_VICTIM_S + (cache_s if placement.parts[0].gpus else 0)
    tiers = placement.tiers if policy.parking else ()
    return stop_s, [(least_s + returns * tier.wake_s, tier) for tier in tiers]


def bystanders_s(placement: Placement) -> float:
    """What other models' users lose when an instance that can park on a GPU is started anew."""
    if not (placement.parts[0].gpus and placement.parts[0].parked_claims):
        return 0.0
    wake_s = max(placement.wake_s, placement.other_tier.wake_s if placement.other_tier else 0.0)
    return BYSTANDERS * max(0.0, placement.start_s - wake_s)


class Prices:
    """Prices the waiting of the requested model's own users. `demand` is their requests."""

    def __init__(self, request: FitRequest, policy: FitPolicy) -> None:
        self._on_disk = request.on_disk
        self.waiters = max(1, request.waiters)
        self.demand = self.waiters + FOLLOW_UPS + request.requests_per_s * policy.horizon_s

    def fetch_s(self, shape: ModelShape, node: str) -> float:
        if self._on_disk is None or node in self._on_disk:
            return 0.0
        return self.waiters * DOWNLOAD.seconds(shape.weight_bytes)

    def slowdown_s(self, request_s: float, fastest_s: float, devices: int, replicas: int) -> float:
        """Time lost against the fastest device. `replicas` of the model there share its time."""
        sharing = 1 + replicas + EXTRA_DEVICE_SHARE * max(0, devices - 1)
        return self.demand * (max(request_s, fastest_s) * sharing - fastest_s)

    def context_s(self, context: float, full_context: int, start_s: float) -> float:
        """A restart, times the chance that some prompt is too long for `context`."""
        too_long = LONG_PROMPT_SHARE * max(0.0, 1 - context / full_context)
        return start_s * (1 - exp(-self.demand * too_long))


def typical_request_s(shape: ModelShape, launch: Launch, machine: Machine) -> float:
    output_tokens = 0 if shape.encoder else TYPICAL_OUTPUT_TOKENS
    return pace(shape, launch, machine).request_s(TYPICAL_INPUT_TOKENS, output_tokens)
