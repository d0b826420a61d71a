"""Asks nodes to read a model's files: a few nodes at first, then each node that a plan chooses."""

from collections.abc import Iterable, Iterator
from itertools import islice

from fit.engines import DESCRIPTIONS
from fit.launch import Engine
from fit.plan import Placement
from placement.protocol import orders
from placement.scheduler.model import ModelState
from placement.scheduler.state import SchedulerState

SURVEYED_NODES = 8
SURVEYED_MODELS = 64
"""A node reads this many models at startup. It is asked about the rest when they are wanted."""
REASK_S = 2.0
REREAD_S, REREAD_HUB_S = 10.0, 300.0


def survey(cluster: SchedulerState, model: ModelState) -> bool:
    """Ask a batch of the nodes that have not answered. Returns False if all have answered."""
    files = model.files
    unheard = (node for node in cluster.nodes if node not in files.answers)
    # Each round of failures doubles the next, so a model that only one node has is soon found.
    nodes = list(islice(unheard, max(SURVEYED_NODES, len(files.answers))))
    _ask(cluster, model, nodes)
    return bool(nodes)


def retry_barred_nodes(cluster: SchedulerState, model: ModelState) -> None:
    """Ask the barred nodes again, since the files may have been added or repaired meanwhile."""
    files = model.files
    if files.warning and cluster.now - files.answered_at >= REREAD_S:
        # Either of two differing copies may have been replaced, so ask every node that has one.
        _ask(cluster, model, sorted(files.answers.keys() - files.failures.keys()))
    if files.barred and cluster.now - files.failed_at >= REASK_S:
        files.forget(files.failures)


def models_to_reread(cluster: SchedulerState) -> Iterator[str]:
    """The models that no node has read, or that have a bad copy, once it is time to ask again."""
    for model in cluster.models.values():
        files = model.files
        pause_s = REREAD_HUB_S if model.on_hub else REREAD_S
        tried_at = max([files.failed_at, *files.asked_at.values()])
        tried_at = max(tried_at, files.answered_at) if files.warning else tried_at
        if (files.warning or not files.reading) and cluster.now >= tried_at + pause_s:
            yield model.name


def missing_files(cluster: SchedulerState, model: ModelState, placement: Placement) -> str | None:
    """Ask the placement's nodes for any files they lack. Returns what to wait for, or None."""
    files, engine = model.files, placement.launch.engine
    # Ranks each read the files. Otherwise later parts get their weights from the first.
    parts = placement.parts if DESCRIPTIONS[engine].ranks else placement.parts[:1]
    answers = {part.node: files.answers.get(part.node) for part in parts}
    if unheard := [node for node, answer in answers.items() if answer is None]:
        _ask(cluster, model, unheard)
        return f"{unheard[0]} to read its files"
    lacking = [
        n for n, a in answers.items() if a and (isinstance(a, str) or engine not in a.on_disk)
    ]
    if not lacking:
        return None
    others = (at for node, at in files.asked_at.items() if node not in answers)
    if all(cluster.now - at >= REASK_S for at in others):
        _ask(cluster, model, lacking, engine)
    return f"its files, which {lacking[0]} is fetching"


def _ask(
    cluster: SchedulerState, model: ModelState, nodes: Iterable[str], engine: Engine | None = None
) -> None:
    for node in nodes:
        asked_at = model.files.asked_at.get(node)
        if asked_at is None or cluster.now - asked_at >= REASK_S:
            model.files.asked_at[node] = cluster.now
            cluster.nodes[node].inspected.add(model.name)
            cluster.order(node, orders.Inspect(model=model.name, fetch_for=engine))
