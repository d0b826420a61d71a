"""Traces as DataFrames, and the speeds that a recorded one shows."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import starmap
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, cast

from fit.snapshot import RAM
from placement import simulator
from placement.errors import InputError
from placement.simulator import Arrival, Traits
from placement.simulator.traces import MAX_TIME_S, MAX_TOKENS
from roost.api.snapshots import Snapshot

if TYPE_CHECKING:
    import pandas as pd

_LIMITS = {"time_s": MAX_TIME_S, "input_tokens": MAX_TOKENS, "output_tokens": MAX_TOKENS}
LEAST_SAMPLES = 3


def read_trace(path: Path | str) -> "pd.DataFrame":
    """Any file that `roost simulate` reads."""
    import pandas as pd

    return pd.DataFrame(simulator.read_trace(path))


def arrivals(trace: "pd.DataFrame | Iterable[Arrival] | Path | str") -> list[Arrival]:
    """In order of time."""
    if isinstance(trace, Path | str):
        return simulator.read_trace(trace)
    rows = _from_frame(cast("pd.DataFrame", trace)) if hasattr(trace, "columns") else trace
    if not (ordered := sorted(starmap(_arrival, enumerate(rows)), key=lambda row: row.time_s)):
        raise InputError("the trace holds no requests")
    return ordered


def _arrival(number: int, row: Iterable[Any]) -> Arrival:
    with suppress(TypeError):
        arrival = Arrival(*row)
        if min(arrival.input_tokens, arrival.output_tokens) >= 0 and isfinite(arrival.time_s):
            return arrival
    raise InputError(f"the trace: row {number} is not ({', '.join(Arrival._fields[:4])})")


def _from_frame(frame: "pd.DataFrame") -> Iterable[tuple[Any, ...]]:
    import pandas as pd

    columns: dict[str, list[Any]] = {}
    for name, limit in _LIMITS.items():
        if name not in frame:
            raise InputError(f"the trace has no column {name}; it needs {', '.join(_LIMITS)}")
        if frame[name].dtype.kind in "mM":
            raise InputError(f"the trace: {name} holds dates or durations; give it in seconds")
        numbers = pd.to_numeric(frame[name], errors="coerce").astype(float)
        if len(bad := frame[name][~numbers.between(0, limit)]):
            problem = f"{str(bad.iloc[0])[:40]!r} is not a number from 0 to {limit:,.0f}"
            raise InputError(f"the trace: row {bad.index[0]}: {name}: {problem}")
        columns[name] = (numbers if name == "time_s" else numbers.round().astype(int)).tolist()
    for name in ("model", "conversation"):
        given = frame[name].astype("string").fillna("").tolist() if name in frame else None
        columns[name] = given or [""] * len(frame)
    return zip(*(columns[name] for name in Arrival._fields), strict=True)


def measured_traits(trace: "pd.DataFrame", snapshot: Snapshot) -> dict[str, Traits]:
    """Each model's real speeds, for `simulate(traits=...)`. What was not seen stays assumed.

    Start, wake and park times and parked sizes are those of the snapshot's instances. Token speeds
    come from warm streams that overlapped no other request: the simulator adds contention itself.
    """
    trace = trace.sort_values("time_s")
    ends = trace["time_s"] + trace["total_s"]
    alone = ~(ends.cummax().shift(1) > trace["time_s"]) & ~(trace["time_s"].shift(-1) < ends)
    clean = trace[alone & trace["streamed"] & ~trace["cold"] & ~trace["estimated"]]
    figures = {
        str(model): _token_speeds(rows)
        for model, rows in clean.groupby("model")
        if len(rows) >= LEAST_SAMPLES
    }
    for resident in (resident for node in snapshot.nodes for resident in node.residents):
        placement = resident.placement
        times = {name: getattr(placement, name) for name in ("start_s", "wake_s", "park_s")}
        found = figures.setdefault(placement.model, {})
        found.update({name: seconds for name, seconds in times.items() if seconds})
        if resident.parked:
            on_gpus = [size for pool, size in resident.claims.items() if pool != RAM]
            found["parked_bytes"] = max(on_gpus, default=resident.claims.get(RAM))
    known = snapshot.config["models"]
    return {model: Traits(**found) for model, found in figures.items() if model in known}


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
