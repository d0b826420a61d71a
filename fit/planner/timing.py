"""A launch's times to change state: measured, scaled from a measured sibling, or modelled."""

from typing import NamedTuple

from fit import speed
from fit.launch import Launch
from fit.planner.sizing import Sizer


class Times(NamedTuple):
    start_s: float
    wake_s: float
    park_s: float


def times(sizer: Sizer, launch: Launch, nodes: int) -> Times:
    """A sibling has the same engine and kind of device, and so about the same error."""
    modelled = _modelled(sizer, launch, nodes)
    if not sizer.measured:
        return modelled
    own = sizer.measured.get(launch)
    siblings = [
        (seen, _modelled(sizer, other, 1))
        for other, seen in sizer.measured.items()
        if speed.uses_gpu(other) == speed.uses_gpu(launch)
    ]

    def corrected(name: str) -> float:
        if (seconds := getattr(own, name, None)) is not None:
            return float(seconds)
        ratios = [
            seconds / getattr(model, name)
            for seen, model in siblings
            if (seconds := getattr(seen, name)) is not None
        ]
        return float(getattr(modelled, name) * sorted(ratios or [1])[len(ratios) // 2])

    return Times._make(map(corrected, Times._fields))


def _modelled(sizer: Sizer, launch: Launch, nodes: int) -> Times:
    move_s = speed.park_or_wake_s(sizer.shape, launch)
    return Times(speed.start_s(sizer.shape, launch, nodes), move_s, move_s)
