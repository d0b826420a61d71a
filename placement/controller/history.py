"""The last hour of a cluster's memory and waits, for the dashboard's plots."""

from collections import deque
from dataclasses import asdict, dataclass
from typing import Any

from placement.scheduler.state import SchedulerState

STEP_S = 10.0
SPAN_S = 3600.0


@dataclass(slots=True)
class _Step:
    """One point of the plots. Each figure is the highest seen during `STEP_S`."""

    gpu_claimed: int = 0
    gpu_total: int = 0
    ram_claimed: int = 0
    ram_total: int = 0
    waiting: int = 0
    longest_wait_s: float = 0.0


class History:
    def __init__(self, cluster: SchedulerState) -> None:
        self._cluster = cluster
        self._steps: deque[tuple[float, _Step]] = deque(maxlen=int(SPAN_S / STEP_S))

    def sample(self, now: float) -> None:
        if not self._steps or now - self._steps[-1][0] >= STEP_S:
            self._steps.append((now, _Step()))
        seen, step = self._read(now), self._steps[-1][1]
        for figure, value in asdict(seen).items():
            setattr(step, figure, max(value, getattr(step, figure)))

    def note_wait(self, wait_s: float) -> None:
        """Records a wait directly, because a short one may end before the next sample."""
        if self._steps:
            step = self._steps[-1][1]
            step.longest_wait_s, step.waiting = max(step.longest_wait_s, wait_s), step.waiting or 1

    def as_json(self, now: float) -> list[dict[str, Any]]:
        recent = ((at, step) for at, step in self._steps if now - at <= SPAN_S)
        return [{"age_s": now - at, **asdict(step)} for at, step in recent]

    def _read(self, now: float) -> _Step:
        cluster = self._cluster
        seen = _Step(waiting=cluster.waiter_count)
        waits = [now - model.waiters.since for model in cluster.waiting.values()]
        for ledger in cluster.nodes.values():
            report, ram = ledger.report, ledger.report.ram
            seen.ram_total += min(ram.total_bytes, ram.limit_bytes or ram.total_bytes)
            seen.gpu_total += 0 if report.unified else sum(gpu.total_bytes for gpu in report.gpus)
            for instance in report.instances:
                in_ram = instance.claims.get(ram.key, 0)
                seen.ram_claimed += in_ram
                seen.gpu_claimed += sum(instance.claims.values()) - in_ram
                seen.waiting += instance.waiting
                waits.append(instance.waited_s)
        seen.longest_wait_s = max(waits, default=0.0)
        return seen
