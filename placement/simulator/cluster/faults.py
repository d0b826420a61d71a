"""What goes wrong in a simulated run, and the network that mistreats its messages."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from placement.simulator.cluster.clock import Clock

MESSAGE_S = 0.001


@dataclass(frozen=True, slots=True, kw_only=True)
class Faults:
    """All are drawn from the run's seed. Crashes stop when the last request has arrived."""

    delay_s: float = 0.0
    """The mean extra delay of a message, which also reorders them."""
    loss: float = 0.0
    duplicates: float = 0.0
    memory_error: float = 0.0
    """Each model truly takes up to this share more or less than its estimate."""
    attributes_gpu_memory: bool = True
    """False as in some containers, where the driver gives no figure for each process."""
    engine_crashes_per_hour: float = 0.0
    engine_hangs_per_hour: float = 0.0
    node_crashes_per_hour: float = 0.0
    controller_crashes_per_hour: float = 0.0
    downtime_s: float = 10.0
    """The mean time for which a crashed node or controller stays away."""


class FaultyNetwork:
    def __init__(self, clock: Clock, faults: Faults, random: Random) -> None:
        self._clock = clock
        self._faults = faults
        self._random = random
        self.reliable = not (faults.delay_s or faults.loss or faults.duplicates)

    def send(self, receive: Callable[..., object], *message: Any) -> None:
        if self.reliable:
            self._clock.after(MESSAGE_S, receive, *message)
            return
        faults, random = self._faults, self._random
        for _ in range(1 + (random.random() < faults.duplicates)):
            if random.random() >= faults.loss:
                self._clock.after(self.delay_s(), receive, *message)

    def delay_s(self) -> float:
        mean_s = self._faults.delay_s
        return MESSAGE_S + (self._random.expovariate(1 / mean_s) if mean_s else 0.0)
