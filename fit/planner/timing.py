"""How long a launch takes to start, park and wake, corrected by the model's measurements."""

from collections.abc import Mapping
from typing import NamedTuple

from fit import speed
from fit.engines import DESCRIPTIONS
from fit.launch import Launch, Measured
from fit.shape import ModelShape
from fit.snapshot import Speeds


class Times(NamedTuple):
    start_s: float
    wake_s: float
    park_s: float
    reload_s: float
    drop_s: float
    """A wake and a park without the weights; 0 for an engine that cannot."""


class Timer:
    """Uses a launch's own measured times, else the modelled ones scaled to match its siblings.

    A sibling is a measured launch on the same engine and kind of device, whose modelled times
    should be off by about the same ratio.
    """

    def __init__(self, shape: ModelShape, measured: Mapping[Launch, Measured]) -> None:
        self._shape = shape
        self._measured = measured
        self._ratios: dict[tuple[bool, Speeds | None], list[float]] = {}

    def times(self, launch: Launch, nodes: int, speeds: Speeds | None) -> Times:
        modelled = self._modelled(launch, nodes, speeds)
        if not self._measured:
            return modelled
        own = _seconds(self._measured.get(launch, _UNSEEN))
        rows = zip(own, modelled, self._ratios_of(launch, speeds), strict=True)
        times = Times._make(model * ratio if seen is None else seen for seen, model, ratio in rows)
        if launch.uses_gpu:
            return times
        # A CPU engine's measured wake is too short: the weights are read back by the next request.
        return times._replace(wake_s=max(times.wake_s, modelled.wake_s))

    def _ratios_of(self, launch: Launch, speeds: Speeds | None) -> list[float]:
        """The siblings' median ratio of measured to modelled, for each of the times."""
        on_gpu = launch.uses_gpu
        if (key := (on_gpu, speeds)) not in self._ratios:
            ratios: list[list[float]] = [[] for _ in Times._fields]
            for other, seen in self._measured.items():
                if other.engine is launch.engine and other.uses_gpu == on_gpu:
                    modelled = self._modelled(other, 1, speeds)
                    for at, seconds in enumerate(_seconds(seen)):
                        if seconds is not None and modelled[at]:
                            ratios[at].append(seconds / modelled[at])
            self._ratios[key] = [sorted(each or [1.0])[len(each) // 2] for each in ratios]
        return self._ratios[key]

    def _modelled(self, launch: Launch, nodes: int, speeds: Speeds | None) -> Times:
        shape, engine = self._shape, DESCRIPTIONS[launch.engine]
        pin_s, reload_s, drop_s = (
            transfer.seconds(shape.weight_bytes) if transfer and launch.uses_gpu else 0.0
            for transfer in (engine.pin, engine.reload, engine.drop)
        )
        start_s = speed.start_s(shape, launch, nodes, speeds)
        park_s = pin_s + speed.park_s(shape, launch)
        return Times(start_s, speed.wake_s(shape, launch), park_s, reload_s, drop_s)


_UNSEEN = Measured()


def _seconds(seen: Measured) -> tuple[float | None, ...]:
    return seen.start_s, seen.wake_s, seen.park_s, seen.reload_s, seen.drop_s
