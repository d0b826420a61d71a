"""The Matplotlib plots: a simulation's timeline, and sizing candidates' latency against price."""

from collections import defaultdict
from itertools import cycle, groupby
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from placement.simulator.results import Result
from placement.sizing.candidates import LISTED
from placement.sizing.report import measure
from roost.api.html import HUES, hues

COLOURS = {"ready": HUES[0], "starting": HUES[1], "waking or parking": HUES[2], "parked": "#d5dbe5"}
LANE_INCHES = 0.27
MARKERS = "os^Dv"


def draw_timeline(result: Result, ax: Axes | None) -> Axes:
    several_nodes = len({span.node for span in result.timeline}) > 1
    lanes: dict[tuple[str, int, str], dict[str, list[tuple[float, float]]]] = {}
    for span in result.timeline:
        state = span.state if span.state in COLOURS else "waking or parking"
        for gpu in span.gpus or (-1,):
            spans = lanes.setdefault((span.node, gpu, span.model), defaultdict(list))[state]
            spans.append((span.start_s / 60, span.end_s / 60))
    if ax is None:
        ax = pyplot.subplots(figsize=(10, 1.3 + LANE_INCHES * len(lanes)), layout="constrained")[1]
    labels: list[str] = []
    boxes: dict[str, list[list[tuple[float, float]]]] = defaultdict(list)
    for (node, gpu), keys in groupby(sorted(lanes), key=lambda key: key[:2]):
        if labels:
            ax.axhline(len(labels) - 0.5, color="grey", linewidth=0.8)
        device = (f"{node} " if several_nodes else "") + ("CPU" if gpu < 0 else f"GPU {gpu}")
        for key in keys:
            top, low = len(labels) - 0.4, len(labels) + 0.4
            for state, spans in lanes[key].items():
                boxes[state] += [[(a, top), (b, top), (b, low), (a, low)] for a, b in spans]
            labels.append(f"{key[2]} · {device}")
    for state, corners in boxes.items():
        ax.add_collection(PolyCollection(corners, color=COLOURS[state], linewidth=0))
    ax.set_yticks(range(len(labels)), labels, parse_math=False)
    ax.set(xlabel="minutes (simulated)", ylim=(max(1, len(labels)) - 0.5, -0.5))
    ax.set_title(result.policy, loc="left")
    ax.margins(x=0)
    ax.grid(False)
    ax.legend(
        handles=[Patch(color=colour, label=state) for state, colour in COLOURS.items()],
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=len(COLOURS),
        frameon=False,
        borderpad=0,
        fontsize="small",
    )
    return ax


def draw_costs(answer: dict[str, Any], ax: Axes | None) -> Axes:
    if ax is None:
        ax = pyplot.subplots(figsize=(10, 4.8), layout="constrained")[1]
    candidates, winner = answer["candidates"], answer["winner"]
    target_s = answer["target"]["seconds"]
    colours = hues(c["gpu"] or "CPU" for c in candidates)
    markers = dict(zip(dict.fromkeys(c["weights"] for c in candidates), cycle(MARKERS)))
    finite_s = [c[key] or 0 for c in candidates for key in ("latency_s", "most_s")]
    never_s = 3 * max(target_s, *finite_s)
    for c in candidates:
        colour, fits = colours[c["gpu"] or "CPU"], not c["verdict"].startswith("no room")
        spread = c["least_s"], c["latency_s"], c["most_s"]
        least, middle, most = ((fits and seconds) or never_s for seconds in spread)
        ax.errorbar(
            c["price"],
            middle,
            [[middle - least], [most - middle]],
            color=colour,
            marker=markers[c["weights"]],
            markersize=7,
            markerfacecolor="none" if c["partial"] else colour,
        )
    ax.set(xlabel="price", ylabel=f"simulated {measure(answer)}, s", yscale="log")
    ax.yaxis.set_major_formatter("{x:g}")
    levels = {target_s: "target"}
    if any(c["most_s"] is None or c["verdict"].startswith("no room") for c in candidates):
        levels[never_s] = "requests fail"
    for level, text in levels.items():
        ax.axhline(level, color="grey", linestyle="--" if level == target_s else ":", linewidth=1)
        ax.text(1, level, text, transform=ax.get_yaxis_transform(), ha="right", va="bottom")
    if winner:
        at = (winner["price"], winner["latency_s"])
        ax.scatter(*at, s=260, facecolors="none", edgecolors="black")
        ax.set_title(f"Cheapest that meets the target: {winner['label']}", parse_math=False)
    keys: list[tuple[str, dict[str, Any]]] = [(gpu, {"color": hue}) for gpu, hue in colours.items()]
    if markers.keys() != {LISTED}:
        keys += [(name, {"marker": mark}) for name, mark in markers.items()]
    if any(c["partial"] for c in candidates):
        keys.append(("part of the traffic", {"markerfacecolor": "none"}))
    plain: dict[str, Any] = {"color": "grey", "marker": "o", "linestyle": ""}
    handles = [Line2D([], [], label=label, **plain | style) for label, style in keys]
    legend = ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text_item in legend.get_texts():
        text_item.set_parse_math(False)
    return ax
