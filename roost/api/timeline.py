"""A simulation's timeline as a plot."""

from collections import defaultdict
from itertools import groupby

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from placement.simulator import Result
from roost.api.html import HUES

COLOURS = {"ready": HUES[0], "starting": HUES[1], "waking or parking": HUES[2], "parked": "#d5dbe5"}
LANE_INCHES = 0.27


def draw(result: Result, ax: Axes | None) -> Axes:
    several_nodes = len({stay.node for stay in result.timeline}) > 1
    lanes: dict[tuple[str, int, str], dict[str, list[tuple[float, float]]]] = {}
    for stay in result.timeline:
        state = stay.state if stay.state in COLOURS else "waking or parking"
        for gpu in stay.gpus or (-1,):
            spans = lanes.setdefault((stay.node, gpu, stay.model), defaultdict(list))[state]
            spans.append((stay.start_s / 60, stay.end_s / 60))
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
