"""Says why a model cannot be served: now, for status, or under a catalogue that is to be applied.

A model's problem is derived each time it is asked for, so it disappears with its cause.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from heapq import nsmallest

from fit import FitRequest, Refusal, Snapshot, describe, plan_fit
from fit.room import room_bytes
from placement.config.catalogue import Catalogue
from placement.models.records import Inspection
from placement.scheduler.ledger import NOTABLE_BYTES
from placement.scheduler.model import ModelState, NodeReadings, RoomCheck, revision_of
from placement.scheduler.plan_search import describe_missing_labels, fit_request, plan_on
from placement.scheduler.state import SchedulerState

PLANNED_NODES = 256
"""One `review_room` makes at most this many plans, divided by the number of nodes."""
READING_S = 30.0
"""The time that each node gets to read the headers of the models being checked."""
PROBLEMS_SHOWN = 10

Labels = Mapping[str, Mapping[str, str]]
"""By node."""
Readings = Mapping[str, Mapping[str, Inspection | str] | None]
"""By node and then by model. None for a node that did not answer."""


def problem_of(cluster: SchedulerState, model: ModelState) -> str | None:
    """Why the model cannot be served now, or None. Room is as of the last `review_room`."""
    if not model.routes:
        if model.files.error:
            return model.files.error
        if model.failure and cluster.now < model.failure_until:
            return model.failure
    return None if _placed(model) else model.room_check.refusal


def review_room(cluster: SchedulerState, among: Iterable[ModelState] | None = None) -> None:
    """Dry-run a plan for the models whose room may have changed, least recently checked first."""
    if not cluster.nodes or cluster.unadopted:
        return
    room = _lasting_room(cluster)
    stale = (
        model
        for model in among or cluster.models.values()
        if model.files.reading and not _placed(model)
        if model.room_check.basis != (room, model.spec, model.files.version)
    )
    count = max(1, PLANNED_NODES // len(cluster.nodes))
    for model in nsmallest(count, stale, key=lambda model: model.room_check.at):
        request = fit_request(cluster, model, runners_up=0)
        assert request
        outcome = plan_on(cluster, model, request, cluster.snapshot())
        lasting = isinstance(outcome, Refusal) and not outcome.transient
        basis = room, model.spec, model.files.version
        model.room_check = RoomCheck(describe(outcome) if lasting else None, basis, cluster.now)


def _placed(model: ModelState) -> bool:
    return len(model.serving()) >= max(model.spec.floor, 1)


def _lasting_room(cluster: SchedulerState) -> Hashable:
    """A hash that changes with the instances, and with large changes in each pool's room."""
    found: list[Hashable] = [cluster.policy.fit, frozenset(cluster.drains)]
    for node in cluster.snapshot().nodes:
        found += [node.name, *((r.id, r.parked, r.pinned, r.priority) for r in node.residents)]
        for pool in (node.ram, *node.gpus):
            held = ((r.claims.get(pool.key, 0), r.seen.get(pool.key, 0)) for r in node.residents)
            room = room_bytes(pool, held, cluster.policy.fit)
            found.append(room and room // NOTABLE_BYTES)
    return hash(tuple(found))


@dataclass(frozen=True, slots=True)
class Objection:
    """Why a catalogue may not replace the one in use."""

    message: str
    problems: Mapping[str, str] = field(default_factory=dict)
    """By model. Empty if the catalogue is refused because it takes a restart."""


def needs_restart(before: Catalogue, after: Catalogue) -> Objection | None:
    if after.engines != before.engines:
        return Objection("engines: this section changes only with a restart.")
    if after.policy.trusted_network != before.policy.trusted_network:
        return Objection("policy.trusted_network changes only with a restart.")
    return None


def models_to_check(
    cluster: SchedulerState, before: Catalogue, after: Catalogue
) -> tuple[str, ...]:
    """The models that a new catalogue could break. One already broken and unchanged is left out."""
    names = restarted(before, after)
    if after.policy.fit != before.policy.fit:
        kept = (model for model in cluster.models.values() if model.name in after.models)
        names += [model.name for model in kept if not problem_of(cluster, model)]
    return tuple(dict.fromkeys(names))


def restarted(before: Catalogue, after: Catalogue) -> list[str]:
    """The models of `after` that are new, or whose engines would be started differently."""
    return [
        name
        for name, spec in after.models.items()
        if (old := before.models.get(name)) != spec
        if old is None or revision_of(old) != revision_of(spec)
    ]


def unservable(
    catalogue: Catalogue,
    names: Collection[str],
    readings: Readings,
    snapshot: Snapshot | None,
    labels: Labels,
) -> Objection | None:
    """Object to the models that could not be served. Without `snapshot`, room is ignored."""
    if snapshot:
        # A parked instance has the old settings, so the planner must not offer to wake it.
        nodes = (
            replace(node, residents=tuple(replace(r, parked=False) for r in node.residents))
            for node in snapshot.nodes
        )
        snapshot = replace(snapshot, nodes=tuple(nodes))
    problems = {name: _problem(catalogue, name, readings, snapshot, labels) for name in names}
    found = {name: why for name, why in problems.items() if why}
    lines = ["Nothing was changed, because these models could not be served:"]
    lines += list(found.values())[:PROBLEMS_SHOWN]
    if len(found) > PROBLEMS_SHOWN:
        lines.append(f"and {len(found) - PROBLEMS_SHOWN} more")
    return Objection("\n".join(lines), found) if found else None


def _problem(
    catalogue: Catalogue, name: str, readings: Readings, snapshot: Snapshot | None, labels: Labels
) -> str | None:
    files = NodeReadings()
    for node, read in readings.items():
        if read and name in read:
            files.take(node, read[name], 0.0)
    if files.reading is None:
        if files.error and len(files.answers) == len(readings):
            return files.error
        return f"{name}: not every node has read it in time. What was read is kept, so try again."
    if faults := files.reading.unservable_entries:
        return "\n".join(f"{entry or name}: lora: {why}" for entry, why in faults.items())
    if snapshot is None:
        return None
    spec = catalogue.models[name]
    if spec.nodes:
        nodes = tuple(node for node in snapshot.nodes if spec.runs_on(labels.get(node.name, {})))
        if not nodes:
            return f"{name}: {describe_missing_labels(spec)}."
        snapshot = replace(snapshot, nodes=nodes)
    request = FitRequest(
        model=name,
        shapes=files.reading.shapes,
        rules=spec.rules,
        runners_up=0,
        nodes=frozenset(readings.keys() - files.barred),
    )
    outcome = plan_fit(snapshot, request, catalogue.policy.fit)
    never = isinstance(outcome, Refusal) and outcome.kind == "never" and not outcome.foreign
    return describe(outcome) if never else None
