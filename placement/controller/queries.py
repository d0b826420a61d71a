"""The controller's read-only methods, which the gateways call for status, listings and plans."""

import asyncio
import time
from typing import Any

from fit import already_running
from fit.explain import as_json
from fit.snapshot import Snapshot
from placement.controller.absent_nodes import LostNodes
from placement.controller.history import History
from placement.errors import ModelError
from placement.protocol.status import ClusterStatus
from placement.scheduler.events import InspectionAsked, SchedulerEvent
from placement.scheduler.model import ModelState
from placement.scheduler.model_checks import review_room
from placement.scheduler.model_list import ListedModel, list_model
from placement.scheduler.plan_search import fit_request, plan_on
from placement.scheduler.state import SchedulerState
from placement.scheduler.status import status

INSPECTION_WAIT_S = 30.0


class Queries:
    """A base of `Controller`. A query may have nodes read a model's files, but moves no model."""

    _cluster: SchedulerState
    _history: History
    _lost: LostNodes

    def _step(self, event: SchedulerEvent) -> None:
        raise NotImplementedError

    async def status(self) -> ClusterStatus:
        lost = self._lost.as_json()
        return status(self._cluster, time.monotonic(), lost)

    async def history(self) -> list[dict[str, Any]]:
        return self._history.as_json(time.monotonic())

    async def listing(self, loaded_only: bool) -> dict[str, ListedModel]:
        cluster = self._cluster
        cluster.now = time.monotonic()
        if not loaded_only:
            review_room(cluster)
        models = (model for model in cluster.models.values() if model.routes or not loaded_only)
        return {model.name: list_model(cluster, model) for model in models}

    async def describe(self, name: str, timeout_s: float) -> ListedModel | None:
        """If no node has read the model's files yet, waits up to `timeout_s` for one to."""
        model = self._cluster.models.get(name)
        if model and not model.files.reading:
            model = await self._inspected(name, timeout_s)
        if model is None:
            return None
        self._cluster.now = time.monotonic()
        review_room(self._cluster, [model])
        return list_model(self._cluster, model)

    async def snapshot(self) -> Snapshot:
        self._cluster.now = time.monotonic()
        return self._cluster.snapshot()

    async def plan(self, name: str) -> dict[str, Any] | ModelError:
        """The plan or refusal that a request for the model would get now."""
        cluster, model = self._cluster, await self._inspected(name, INSPECTION_WAIT_S)
        snapshot = await self.snapshot()
        if model is None or (request := fit_request(cluster, model)) is None:
            return ModelError((model and model.files.error) or f"No node has read {name} yet.")
        policy = cluster.policy.fit
        outcome = already_running(snapshot, name) or plan_on(cluster, model, request, snapshot)
        return as_json(outcome, snapshot, policy) | {"ready_instances": len(model.routes)}

    async def _inspected(self, name: str, timeout_s: float) -> ModelState | None:
        """The model, once the nodes have read its files. None if it is not in the catalogue."""
        cluster, deadline = self._cluster, time.monotonic() + timeout_s
        while (model := cluster.models.get(name)) and time.monotonic() < deadline:
            self._step(InspectionAsked(model=name))
            if cluster.nodes and not cluster.unadopted and not model.files.asked_at:
                break
            await asyncio.sleep(0.05)
        return model
