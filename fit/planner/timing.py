"""A launch's times to change state: measured, scaled from a measured sibling, or modelled."""

from collections.abc import Mapping
from typing import NamedTuple

from fit import speed
from fit.launch import Launch, Measured
from fit.shape import ModelShape


class Times(NamedTuple):
    start_s: float
    wake_s: float
    park_s: float


class Timer:
    """A sibling has the same engine and kind of device, and so about the same error."""

    def __init__(self, shape: ModelShape, measured: Mapping[Launch, Measured]) -> None:
        self._shape = shape
        self._measured = measured
        self._errors: dict[bool, list[float]] = {}

    def times(self, launch: Launch, nodes: int) -> Times:
        modelled = self._modelled(launch, nodes)
        if not self._measured:
            return modelled
        own = _seconds(self._measured.get(launch, _UNSEEN))
        return Times._make(
            model * error if seen is None else seen
            for seen, model, error in zip(own, modelled, self._errors_of(launch), strict=True)
        )

    def _errors_of(self, launch: Launch) -> list[float]:
        """The siblings' median ratio of measured to modelled, for each of the three times."""
        on_gpu = speed.uses_gpu(launch)
        if on_gpu not in self._errors:
            ratios: list[list[float]] = [[], [], []]
            for other, seen in self._measured.items():
                if other.engine is launch.engine and speed.uses_gpu(other) == on_gpu:
                    rows = zip(ratios, _seconds(seen), self._modelled(other, 1), strict=True)
                    for column, seconds, model in rows:
                        column += [] if seconds is None else [seconds / model]
            self._errors[on_gpu] = [sorted(each or [1.0])[len(each) // 2] for each in ratios]
        return self._errors[on_gpu]

    def _modelled(self, launch: Launch, nodes: int) -> Times:
        move_s = speed.park_or_wake_s(self._shape, launch)
        return Times(speed.start_s(self._shape, launch, nodes), move_s, move_s)


_UNSEEN = Measured()


def _seconds(seen: Measured) -> tuple[float | None, ...]:
    return seen.start_s, seen.wake_s, seen.park_s
