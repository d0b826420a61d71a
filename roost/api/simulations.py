"""`roost.simulate`, `roost.compare` and `roost.read_trace`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fit.units import format_duration
from placement import simulator
from placement.config.catalogue import Catalogue
from placement.config.yaml_file import load_record
from placement.simulator import Traits
from placement.simulator.results import Outcome, Result, StateSpan
from placement.simulator.traces.trace import Trace, TraceLike, load_trace
from roost.api import html
from roost.api.snapshots import Config, HardwareLike, as_hardware

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

COUNTS = ("requests", "failures", "loads", "wakes")


@dataclass(frozen=True, repr=False)
class Simulation:
    _result: Result
    _trace: Trace

    @cached_property
    def json(self) -> dict[str, Any]:
        """As `roost simulate --json` prints it."""
        return self._result.summary() | {"trace": self._trace.summary()}

    @property
    def ttft(self) -> dict[str, float | None]:
        """Seconds to the first token: mean, p50, p95, p99 and max."""
        return dict(self.json["ttft"])

    @property
    def failures(self) -> int:
        return int(self.json["failures"])

    @property
    def assumptions(self) -> list[str]:
        return list(self.json["assumptions"])

    def to_frame(self) -> "pd.DataFrame":
        """A row for each request."""
        import pandas as pd

        frame = pd.DataFrame(self._result.requests, columns=Outcome._fields)
        return frame.astype({"wait_s": float, "ttft_s": float})

    def timeline(self) -> "pd.DataFrame":
        """A row for each span of time that an instance spent in one state."""
        import pandas as pd

        return pd.DataFrame(self._result.timeline, columns=StateSpan._fields)

    def plot_timeline(self, ax: "Axes | None" = None) -> "Axes":
        """Which model was loaded where and when, with a lane for each model on each device."""
        from roost.api.plots import draw_timeline

        return draw_timeline(self._result, ax)

    def __repr__(self) -> str:
        figures = ", ".join(f"{name} {value}" for name, value in self._figures().items())
        return f"<Simulation of {self._result.policy}: {figures}>"

    def _repr_html_(self) -> str:
        figures, problems = self._figures(), self.json["problems"]
        failures = html.table(("model", "first failure"), problems.items())
        return html.card(
            html.headline("Simulated", f"time to first token under {self._result.policy}"),
            html.table(list(figures), [list(figures.values())]),
            html.folded("Why requests failed", failures) if failures else "",
            html.folded("The trace", *map(html.note, self._trace.describe())),
            html.note(" ".join(self.assumptions)),
        )

    def _figures(self) -> dict[str, str]:
        times = {k: "-" if s is None else format_duration(s) for k, s in self.ttft.items()}
        return {name: f"{self.json[name]:,}" for name in COUNTS} | times


def read_trace(
    path: Path | str,
    *,
    columns: Mapping[str, str | int] | None = None,
    time_format: str | None = None,
    skip_blank: bool = False,
) -> "pd.DataFrame":
    """Any file that `roost simulate` reads. Its `attrs["understood"]` says how it was read."""
    import pandas as pd

    trace = load_trace(path, columns=columns, time_format=time_format, skip_blank=skip_blank)
    frame = pd.DataFrame(list(trace.rows))
    frame.attrs["understood"] = "\n".join(trace.describe())
    return frame


def simulate(
    config: Config,
    hardware: HardwareLike,
    trace: TraceLike,
    *,
    policy: str = "roost",
    seed: int = 0,
    by_rank: bool = False,
    traits: Mapping[str, Traits] | None = None,
) -> Simulation:
    """Replay a trace through the real scheduler. `seed` shares out rows that name no model."""
    rows = load_trace(trace).for_models(load_record(config, Catalogue), seed, by_rank)
    machines = as_hardware(hardware)
    result = simulator.simulate(config, machines, rows, policy=policy, seed=seed, traits=traits)
    return Simulation(result, rows)


def compare(simulations: Mapping[Any, Simulation]) -> "pd.DataFrame":
    """A row for each simulation, with its counts and its seconds to the first token."""
    import pandas as pd

    rows = [
        {name: run.json[name] for name in COUNTS} | {f"{k}_s": s for k, s in run.ttft.items()}
        for run in simulations.values()
    ]
    return pd.DataFrame(rows, index=pd.Index(list(simulations)))
