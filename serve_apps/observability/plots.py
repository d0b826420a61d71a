"""The controller's history, arranged as the dashboard's plots."""

from collections.abc import Callable, Iterator
from typing import Any

from fit.units import format_duration, format_size
from serve_apps.observability.overview import format_age

Json = dict[str, Any]
LEAST_SPAN_S = 300.0
LEAST_WAIT_S = 1.0
"""The lowest top of the waits' plot, so that a short wait does not look like a long one."""


def plots(history: list[Json]) -> Iterator[Json]:
    """`history` is oldest first."""
    if not history:
        return
    span_s = max(LEAST_SPAN_S, history[0]["age_s"])

    def plot(title: str, figure: str, top: float, words: Callable[..., str]) -> Json:
        values = [step[figure] for step in history]
        top = max(top, *values)
        return {
            "title": title,
            "summary": f"{words(values[-1])} now, {words(max(values))} at most",
            "top": words(top),
            "since": f"{format_age(span_s)} ago",
            "steps": [
                (round(1 - step["age_s"] / span_s, 4), round(step[figure] / top, 4))
                for step in history
            ],
        }

    for pool, title in (("gpu", "GPU memory held by models"), ("ram", "RAM held by models")):
        if total := max(step[f"{pool}_total"] for step in history):
            yield plot(title, f"{pool}_claimed", total, format_size)
    yield plot("Longest wait", "longest_wait_s", LEAST_WAIT_S, format_duration)
