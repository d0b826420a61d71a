"""Each model's facts and current state, for the model lists that clients fetch."""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from fit.planner.sizing import context_band
from fit.snapshot import RAM
from placement.models.records import ModelCard
from placement.protocol.reports import Phase
from placement.scheduler.model import ModelState
from placement.scheduler.model_checks import problem_of
from placement.scheduler.reconcile import idle_time_left_s
from placement.scheduler.state import SchedulerState
from placement.scheduler.status import state_of


class Loaded(NamedTuple):
    """Totals over a model's ready instances."""

    claimed_bytes: int
    gpu_bytes: int
    context: int
    expires_in_s: float


class ListedModel(NamedTuple):
    state: str = "unknown"
    problem: str | None = None
    loaded: Loaded | None = None
    task: str | None = None
    """This field and those below are empty until a node has read the model."""
    context: int | None = None
    """The most that one request may use."""
    trained_context: int = 0
    abilities: tuple[str, ...] = ()
    architecture: str = ""
    width: int = 0
    weight_bytes: int = 0
    likeness: str = ""
    card: ModelCard = ModelCard()
    lora_faults: Mapping[str | None, str] = {}

    def of_entry(self, variant: str | None) -> "ListedModel":
        """The listing for one LoRA entry that shares this model's instances; None for the base."""
        fault = self.lora_faults.get(variant)
        return self._replace(state="unavailable", problem=f"lora: {fault}") if fault else self


def list_model(cluster: SchedulerState, model: ModelState) -> ListedModel:
    problem, reading = problem_of(cluster, model), model.files.reading
    state = state_of(model)
    state = "unavailable" if problem and state == "unloaded" else state
    if reading is None:
        return ListedModel(state, problem, _loaded(cluster, model))
    shape = next(iter(reading.shapes.values()))
    task = model.spec.task_for(shape)
    sees = any(each.projector for each in reading.shapes.values())
    return ListedModel(
        state,
        problem,
        _loaded(cluster, model),
        task=task,
        context=context_band(shape, model.spec.rules)[1],
        trained_context=shape.train_context,
        abilities=reading.card.abilities + ("vision",) * sees if task == "generate" else (),
        architecture=shape.architecture,
        width=shape.dims.width,
        weight_bytes=shape.weight_bytes,
        likeness=reading.likeness,
        card=reading.card,
        lora_faults=reading.unservable_entries,
    )


def _loaded(cluster: SchedulerState, model: ModelState) -> Loaded | None:
    ready = [instance for instance in model.instances() if instance.phase is Phase.READY]
    if not ready:
        return None
    parts = [part for instance in ready for part in model.parts[instance.id].values()]
    claims = [claim for part in parts for claim in part.claims.items()]
    left_s = max(idle_time_left_s(cluster, model, instance) for instance in ready)
    return Loaded(
        claimed_bytes=sum(size for _, size in claims),
        gpu_bytes=sum(size for pool, size in claims if pool != RAM),
        context=max(instance.placement.launch.context for instance in ready),
        expires_in_s=inf if model.spec.floor else left_s,
    )
