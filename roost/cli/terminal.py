"""Draws a cluster's status in a terminal, with rich."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from placement.protocol.status import ClusterStatus
from roost.cli.printing import printable
from roost.client import Client, NotRunning, Refused
from serve_apps.observability.overview import Bar, InstanceRow, Segment, overview

REFRESH_S = 0.5
BAR_CELLS = 60
PROGRESS_CELLS = 10
DECISIONS_SHOWN = 8
UNLOADED_SHOWN = 12
COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "red")
STATE_STYLES = {"ready": "green", "loading": "yellow", "parked": "blue", "paused": "red"}
MODEL_GLYPHS = "█▓"
"""Neighbouring models alternate between these, so that a bar can be read without colour."""
GLYPHS = {"parked": "▒", "other": "░", "headroom": "-", "free": "·", "unknown": "?"}
ASCII_GLYPHS = str.maketrans("█▓▒░·", "#=+:.")


def show(status: ClusterStatus) -> None:
    console = _console()
    console.print(render(status, console))


def show_table(rows: Sequence[Sequence[object]], heads: Sequence[str]) -> None:
    _console().print(_table(rows, heads))


def follow(client: Client) -> None:
    """Redraws until Ctrl-C. Only the first request may fail: later errors are shown and retried."""
    console = _console()
    view: RenderableType = render(client.status(), console)
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(console=console, auto_refresh=False, screen=True) as live,
    ):
        while True:
            if console.is_interactive:
                live.update(view, refresh=True)
            else:
                console.print(view, "")
            time.sleep(REFRESH_S)
            try:
                view = render(client.status(), console)
            except (NotRunning, Refused) as error:
                view = _text(error, "red")


def render(status: ClusterStatus, console: Console) -> Group:
    view = overview(status)
    names = dict.fromkeys(instance["model"] for instance in view["instances"])
    painter = _Painter(dict(zip(names, itertools.cycle(COLOURS))), console)
    problems = [(each["name"], each["problem"]) for each in view["problems"]]
    unloaded = [m["name"] for m in view["models"] if m["state"] == "unloaded" and not m["problem"]]
    queue = [(q["model"], q["count"], q["reason"]) for q in view["queue"]]
    decisions = [(d["age"], d["message"]) for d in view["decisions"][:DECISIONS_SHOWN]]
    more = len(unloaded) - UNLOADED_SHOWN
    listed = ", ".join(unloaded[:UNLOADED_SHOWN]) + (f" and {more} more" if more > 0 else "")
    bars = [line for bar in view["bars"] for line in painter.bar(bar)]
    instances = [painter.instance(instance) for instance in view["instances"]]
    heads = ("model", "node", "state", "memory", "context", "requests", "now")
    sections = {
        "Memory": Group(*bars) if bars else _text("No node has reported yet."),
        "Instances": _table(instances, heads) if instances else _text("No model is loaded."),
        "Queue": _table(queue) if queue else _text("No request waits for a model."),
        "Not loaded": _text(listed) if unloaded else None,
        "Problems": _table(problems) if problems else None,
        "Recent decisions": _table(decisions) if decisions else None,
    }
    parts: list[RenderableType] = []
    for title, body in sections.items():
        if body is not None:
            parts += [Text(title, "bold"), Padding(body, (0, 0, 1, 2), expand=False)]
    return Group(*parts)


class _Painter:
    def __init__(self, colours: dict[str, str], console: Console) -> None:
        self._colours = colours
        self._cells = max(PROGRESS_CELLS, min(BAR_CELLS, console.width - 4))
        self._glyphs = ASCII_GLYPHS if console.options.ascii_only else {}

    def bar(self, bar: Bar) -> Iterator[Text]:
        yield Text.assemble(_text(f"{bar['node']} {bar['device']}: "), _text(bar["summary"], "dim"))
        drawn, legend = Text(), []
        model_glyphs = itertools.cycle(MODEL_GLYPHS)
        for segment, cells in zip(bar["segments"], self._widths(bar["segments"]), strict=True):
            kind, name = segment["kind"], segment["name"]
            glyph = (GLYPHS.get(kind) or next(model_glyphs)).translate(self._glyphs)
            style = self._colours[name] if kind in ("model", "parked") else "dim"
            drawn.append(glyph * cells, style)
            label = f" {name}{' (parked)' if kind == 'parked' else ''} {segment['size']}"
            legend.append(Text.assemble((glyph, style), _text(label)))
        yield drawn
        yield Text("  ").join(legend)

    def instance(self, instance: InstanceRow) -> Sequence[object]:
        doing = _text(instance["doing"])
        if instance["progress"] is not None:
            done = round(instance["progress"] * PROGRESS_CELLS)
            meter = ("█" * done).ljust(PROGRESS_CELLS, "·").translate(self._glyphs)
            doing = Text.assemble((meter, "yellow"), " ", doing)
        context, pool = instance["context"], instance["pool"]
        return (
            _text(instance["model"], self._colours[instance["model"]]),
            instance["node"],
            _text(instance["state"], STATE_STYLES.get(instance["state"], "")),
            instance["memory"] + (" offloaded" if instance["offloaded"] else ""),
            f"{context} (pool {pool})" if pool > context else context,
            instance["requests"],
            doing,
        )

    def _widths(self, segments: list[Segment]) -> list[int]:
        """Cells for each segment. Any that is not empty gets at least one, from the largest."""
        total = sum(segment["bytes"] for segment in segments) or 1
        cells = [max(s["bytes"] > 0, round(s["bytes"] * self._cells / total)) for s in segments]
        largest = cells.index(max(cells))
        cells[largest] = max(1, cells[largest] + self._cells - sum(cells))
        return cells


def _console() -> Console:
    """Output to a pipe gets a wide console, so that its lines are not wrapped."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def _table(rows: Sequence[Sequence[object]], heads: Sequence[str] = ()) -> Table:
    table = Table(box=None, show_header=bool(heads), header_style="dim", pad_edge=False)
    for head in heads or [""] * len(rows[0]):
        table.add_column(head, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _text(cell) for cell in row))
    return table


def _text(value: object, style: str = "") -> Text:
    """Literal text: rich reads no markup in it, and control characters are escaped."""
    return Text(printable(str(value)), style)
