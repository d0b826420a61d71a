"""Traces as DataFrames, and the speeds that a recorded one shows."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from fit.snapshot import RAM
from placement.simulator import Traits
from placement.simulator.traces.trace import load_trace
from roost.api.snapshots import Snapshot

if TYPE_CHECKING:
    import pandas as pd

LEAST_SAMPLES = 3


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


def measured_traits(trace: "pd.DataFrame", snapshot: Snapshot) -> dict[str, Traits]:
    """Each model's real speeds, for `simulate(traits=...)`. What was not seen stays assumed.

    Start, wake and park times and parked sizes are those of the snapshot's instances. Token speeds
    come from warm streams that overlapped no other request: the simulator adds contention itself.
    """
    figures = {
        str(model): _token_speeds(rows)
        for model, rows in lone_streams(trace).groupby("model")
        if len(rows) >= LEAST_SAMPLES
    }
    for resident in (resident for node in snapshot.nodes for resident in node.residents):
        placement = resident.placement
        times = {"start_s": placement.start_s}
        if not (kept := placement.parked_as(False)).drops_weights:
            times |= {"wake_s": kept.wake_s, "park_s": kept.park_s}
        if (dropped := placement.parked_as(True)).drops_weights:
            times["reload_s"] = dropped.wake_s
        found = figures.setdefault(placement.model, {})
        found.update({name: seconds for name, seconds in times.items() if seconds})
        if resident.parked:
            on_gpus = [size for pool, size in resident.claims.items() if pool != RAM]
            found["parked_bytes"] = max(on_gpus, default=resident.claims.get(RAM))
    known = snapshot.config["models"]
    return {model: Traits(**found) for model, found in figures.items() if model in known}


def lone_streams(trace: "pd.DataFrame") -> "pd.DataFrame":
    """The warm, streamed requests of a recorded trace that overlapped no other."""
    trace = trace.sort_values("time_s")
    ends = trace["time_s"] + trace["total_s"]
    alone = ~(ends.cummax().shift(1) > trace["time_s"]) & ~(trace["time_s"].shift(-1) < ends)
    return trace[alone & trace["streamed"] & ~trace["cold"] & ~trace["estimated"]]


def _token_speeds(rows: "pd.DataFrame") -> dict[str, Any]:
    tokens, first_s = rows["input_tokens"].clip(lower=1), rows["first_byte_s"]
    token_s = tokens.cov(first_s) / tokens.var() if tokens.max() >= 2 * tokens.min() else 0.0
    fixed_s = fmean(first_s) - token_s * fmean(tokens)
    if token_s <= 0 or fixed_s < 0:  # Too little spread to tell a fixed cost from the tokens'.
        token_s, fixed_s = fmean(first_s) / fmean(tokens), 0.0
    speeds = {"prefill_token_s": float(token_s), "request_s": float(fixed_s)}
    if steps := (rows["output_tokens"] - 1).clip(lower=0).sum():
        speeds["decode_token_s"] = float((rows["total_s"] - first_s).sum() / steps)
    return speeds
