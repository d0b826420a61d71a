"""The controller: a Ray actor that feeds the scheduler events and performs its commands.

Nodes call in and wait for their messages. The controller holds no handle to any other actor, so
it can restart at any moment. Gateways call its methods by name (`Operations.ask`).
"""

import asyncio
import faulthandler
import time
from collections.abc import Collection, Iterable
from itertools import islice
from math import inf
from pathlib import Path
from typing import Any

import ray

from fit.explain import as_json
from fit.planner import already_running
from fit.snapshot import Snapshot
from placement.config.catalogue import Catalogue
from placement.config.catalogue.loading import changes
from placement.controller import messages
from placement.controller.absent_nodes import Drains, LostNodes
from placement.controller.catalogues import AppliedCatalogue, CurrentCatalogue
from placement.controller.connections import Console, NodeConnection, NodeConnections
from placement.controller.history import History
from placement.controller.key_service import KeyList, KeyService
from placement.controller.messages import POLL_S, Address, ToController, ToNode, VersionedCatalogue
from placement.controller.ray_store import save_controller_process
from placement.errors import InputError, ModelError, RoostError
from placement.models.records import Inspection
from placement.protocol import orders
from placement.protocol.pickling import pickle_by_name
from placement.protocol.questions import Answer, Subject
from placement.protocol.reports import AT_REST, COMING, LOADING, NodeReport, Phase
from placement.protocol.status import ClusterStatus
from placement.scheduler import commands as do
from placement.scheduler import events as on
from placement.scheduler.fleet import ASK_EVERY_S, RELEASE_AFTER_S
from placement.scheduler.inspection import models_to_reread
from placement.scheduler.machine import TICK_S, Scheduler
from placement.scheduler.model import ModelState
from placement.scheduler.model_checks import Objection, review_room
from placement.scheduler.model_list import ListedModel, list_model
from placement.scheduler.plan_search import fit_request, plan_on
from placement.scheduler.status import status
from placement.storage.home import roost_state
from placement.storage.measurements import load_measurements, save_measurements
from placement.storage.named_keys import KeyStore, KeyUse

TAKEOVER_S = 2.0
"""How long a restarted controller waits for the nodes' reports before it plans."""
GATHERING_S = 30.0
"""The longest that a new controller waits for all nodes, so as not to overload the first one."""
SAVE_TICKS = 5
HUNG_S = 45.0
"""If the event loop is stuck this long, the process logs its stack and exits. Ray restarts it."""
STDERR = 2
UNREAD_AT_ONCE = 16
INSPECTION_WAIT_S = 30.0
ASK_EXPIRES_S = 3 * ASK_EVERY_S
SETTLING_S = 15.0
"""After a node joins, no further node is requested for this long: waiters may fit the new one."""

pickle_by_name(ToController, ToNode, Snapshot, messages.ScalingRequest, Inspection, KeyUse)


class Controller:
    def __init__(
        self, catalogue: Catalogue, home: Path, node_count: int, stored_in: Path | None
    ) -> None:
        """`stored_in` is where a cluster stores its catalogue. It is None on one machine."""
        save_controller_process()
        context, loop = ray.get_runtime_context(), asyncio.get_event_loop()
        restarted, actor_id = context.was_current_actor_reconstructed, str(context.get_actor_id())

        def note(text: str) -> None:  # Deferred: a note needs the scheduler, which is made below.
            loop.call_soon(self._note, text)

        applied = AppliedCatalogue(stored_in, note) if stored_in else None
        self._catalogue = CurrentCatalogue(actor_id, catalogue, applied)
        self._awaited_nodes = node_count if node_count > 1 and not restarted else 0
        pause_s = GATHERING_S if self._awaited_nodes else TAKEOVER_S * restarted
        self._console = Console(home / "logs" / "decisions.log")
        self._measurements_path = home / "measurements.json"
        now = time.monotonic()
        self._scheduler = Scheduler(
            self._catalogue.versioned.catalogue,
            epoch=time.time_ns(),
            measurements=load_measurements(self._measurements_path, self._console.put, now),
            plan_from=now + pause_s,
        )
        self._cluster = self._scheduler.cluster
        self._connections = NodeConnections()
        self._drains = Drains(actor_id)
        self._fleet = on.FleetChanged(drains={})
        self._node_awaited = stored_in is not None
        self._asks: dict[str, tuple[float, do.AskForNode]] = {}
        self._empty: set[str] = set()
        self._refused = False
        self._joined_at = -inf
        self._alarm_at = inf
        self._history = History(self._cluster)
        self._lost = LostNodes(actor_id, self._cluster, self._note)
        self._keys = KeyService(KeyStore(roost_state()), self._cluster.nodes.keys, self._note)
        self._review_drains()
        self._ticking = loop.create_task(self._tick_forever())

    # Called by each node's `ControllerClient`.

    async def attach(self, node: str, address: Address | None) -> tuple[int, VersionedCatalogue]:
        """Opens a new connection. Returns its session number and the catalogue."""
        session = self._cluster.unique_number()
        self._connections[node] = NodeConnection(session, address)
        self._send_routes(node, self._cluster.models)
        self._review_drains()
        return session, self._catalogue.versioned

    async def send(self, node: str, session: int, batch: list[ToController]) -> None:
        connection = self._connections.get(node)
        if connection is None or connection.session != session or connection.dismissed:
            return
        if node not in self._cluster.nodes:
            self._joined_at = time.monotonic()
        for message in batch:
            match message:
                case messages.ResendRoutes():
                    self._send_routes(node, message.models)
                case Answer():
                    self._connections.record_answer(node, message)
                case messages.ConsoleLine():
                    self._console.put(message.line)
                case on.NodeLeft():
                    await self.forget(node)
                    return
                case _:
                    if isinstance(message, on.NodeReported) and self._cluster.waiting:
                        self._announce_loads(message.report)
                    self._step(message)
        if self._drains.is_restarting(node):
            self._review_drains()  # Now, so that a node that is back never shows as drained.
        if 0 < self._awaited_nodes <= len(self._cluster.nodes) - len(self._cluster.unadopted):
            self._awaited_nodes, self._scheduler.plan_from = 0, time.monotonic()

    async def receive(self, node: str, session: int, idle_s: float) -> list[ToNode] | None:
        """Waits for a node's messages. Returns None if the node must attach again.

        `idle_s` is how long the node's gateway has had no request.
        """
        connection = self._connections.get(node)
        if connection is None or connection.session != session:
            return None
        connection.last_request_at = time.monotonic() - idle_s
        return await connection.queue.take(POLL_S)

    # Called by gateways, for status, listings and plans. These move no model.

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

    # Called by gateways, for keys and for operators' commands.

    async def next_keys(self, node: str, number: int) -> KeyList:
        return await self._keys.next_list(node, number)

    async def count_key_use(self, use: dict[str, KeyUse]) -> None:
        self._keys.count(use)

    async def manage_keys(self, action: str, *args: str) -> dict[str, Any] | RoostError:
        answer = await self._keys.ask(action, *args)
        if isinstance(answer, dict):  # A lost node may still be serving, with the old keys.
            answer["unreached"] = sorted({*answer["unreached"], *self._lost.names()})
        return answer

    async def unload(self, name: str, timeout_s: float, instance: str | None = None) -> bool:
        """Stops one instance, or all. False if requests are still draining after `timeout_s`."""
        model, deadline = self._cluster.models[name], time.monotonic() + timeout_s
        going = {id for id in model.parts if instance in (None, id)}
        self._step(on.UnloadAsked(model=name, instance=instance))
        while (remain := going & model.parts.keys()) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return not remain

    async def objection(self, catalogue: Catalogue, force: bool) -> Objection | None:
        return await self._catalogue.objection(catalogue, force, self._cluster, self._connections)

    async def apply(self, catalogue: Catalogue, from_file: bool = False) -> dict[str, list[str]]:
        """Changes the catalogue without checking it, so call `objection` first."""
        old = self._catalogue.versioned.catalogue
        self._catalogue.replace(catalogue, from_file)
        for node in self._connections:
            self._connections.post(node, self._catalogue.versioned)
        self._step(on.CatalogueChanged(catalogue=catalogue))
        return changes(old, catalogue)

    async def previous(self) -> Catalogue | None:
        return self._catalogue.versioned.previous

    async def ask_nodes(self, subject: Subject, timeout_s: float) -> dict[str, Any]:
        return await self._connections.ask(self._cluster.nodes, subject, timeout_s)

    async def drain(self, node: str, action: str) -> str | InputError:
        """`node` is a name or an address. Returns the name."""
        try:
            name = self._drains.change(self._cluster, node, action, self._lost.names())
        except InputError as error:
            return error
        self._review_drains()
        return name

    # Called by `roost serve`, the fleet and the reconciler.

    async def console_lines(self, timeout_s: float) -> list[str]:
        return await self._console.take(timeout_s)

    async def note(self, message: str) -> None:
        """Adds a line to the decisions that status and the console show."""
        self._note(message)

    async def file_changed(self, file: Catalogue) -> bool:
        """Whether models.yaml differs from the one last deployed, and so should be applied."""
        return not self._catalogue.applied or self._catalogue.applied.file_changed(file)

    async def scaling_request(
        self, can_grow: bool, round_s: float, drained_by_ray: Collection[str], node_awaited: bool
    ) -> messages.ScalingRequest:
        """Takes the reconciler's view of the cluster, and answers `round_s` later."""
        self._drains.by_ray, self._node_awaited = drained_by_ray, node_awaited
        self._cluster.can_grow = can_grow
        await asyncio.sleep(round_s)
        now = time.monotonic()
        if now - self._joined_at < SETTLING_S:
            self._asks.clear()
        self._asks = {name: ask for name, ask in self._asks.items() if now - ask[0] < ASK_EXPIRES_S}
        empty, self._empty = self._empty, set()
        refused, self._refused = self._refused, False
        return messages.ScalingRequest(
            in_service=frozenset(self._cluster.nodes),
            asks=tuple(ask for _, ask in self._asks.values()),
            empty=tuple(sorted(empty)),
            refused=refused,
            residents=tuple(
                f"{instance.placement.model} is {instance.phase} on {node}"
                for node, ledger in self._cluster.nodes.items()
                for instance in ledger.report.instances
                if instance.phase in AT_REST
            ),
        )

    async def forget(self, node: str) -> None:
        self._connections.dismiss(node)
        self._step(on.NodeLeft(node=node))

    async def release(self, node: str) -> bool:
        """Forgets a node, unless it has an instance or recent clients, or a request is waiting."""
        connection, ledger = self._connections.get(node), self._cluster.nodes.get(node)
        if connection is None or ledger is None or ledger.instances or self._cluster.waiting:
            return False
        if time.monotonic() - connection.last_request_at < RELEASE_AFTER_S:
            return False
        await self.forget(node)
        self._lost.forget(node)
        return True

    async def save(self) -> None:
        await self._save_measurements()
        await self._keys.gather()

    def _step(self, event: on.SchedulerEvent) -> None:
        now, post = time.monotonic(), self._connections.post
        for command in self._scheduler.step(now, event):
            match command:
                case do.SendOrder():
                    action = command.order.action
                    parts = action.placement.parts if isinstance(action, orders.Start) else ()
                    post(command.node, command.order, (part.node for part in parts))
                case do.Grant():
                    post(command.waiter[0], command, (r.node for r in command.routes))
                case do.Deny():
                    self._refused |= command.denial.code in ("does_not_fit", "load_failed")
                    post(command.waiter[0], command)
                case do.PublishRoutes():
                    for node in self._connections:
                        post(node, command, (route.node for route in command.routes))
                case do.ForgetNode():
                    self._connections.announce_lost(command.node)
                case do.AskForNode():
                    self._asks[command.model] = (now, command)
                case do.ReleaseNode():
                    self._empty.add(command.node)
                case do.Decision():
                    self._console.put_decision(command.message)
                case do.SetAlarm() if command.at < self._alarm_at:
                    self._alarm_at = command.at
                    asyncio.get_running_loop().call_later(command.at - now + 0.001, self._ring)

    def _ring(self) -> None:
        self._alarm_at = inf
        self._step(on.AlarmRang())

    def _note(self, message: str) -> None:
        self._cluster.now = time.monotonic()
        self._cluster.note("", message)
        self._console.put_decision(message)

    async def _inspected(self, name: str, timeout_s: float) -> ModelState | None:
        """The model, once the nodes have read its files. None if it is not in the catalogue."""
        cluster, deadline = self._cluster, time.monotonic() + timeout_s
        while (model := cluster.models.get(name)) and time.monotonic() < deadline:
            self._step(on.InspectionAsked(model=name))
            if cluster.nodes and not cluster.unadopted and not model.files.asked_at:
                break
            await asyncio.sleep(0.05)
        return model

    def _send_routes(self, node: str, models: Iterable[str]) -> None:
        """Every gateway holds every route, so that it can serve without the controller."""
        for name in models:
            # An empty list is not sent: after a restart of the controller, the gateway may hold
            # good routes to nodes that have not reported yet.
            if (model := self._cluster.models.get(name)) and model.routes:
                message = do.PublishRoutes(model=name, routes=model.routes)
                self._connections.post(node, message, (route.node for route in model.routes))

    def _announce_loads(self, report: NodeReport) -> None:
        """Tells gateways when a load began, so they can report waiting and loading separately."""
        ledger = self._cluster.nodes.get(report.node)
        for instance in report.instances:
            placement, before = instance.placement, ledger and ledger.instances.get(instance.id)
            if not (before and (model := self._cluster.waiting.get(placement.model))):
                continue
            if instance.phase in LOADING:
                for_s = instance.phase_s
            elif instance.phase is Phase.READY and before.phase in COMING:
                woke = before.phase in (Phase.WAKE_QUEUED, Phase.WAKING)
                for_s = instance.phase_s + (placement.wake_s if woke else placement.start_s)
            else:
                continue
            self._history.note_wait(time.monotonic() - model.waiters.since)
            for gateway in {gateway for gateway, _ in model.waiters.by_id}:
                self._connections.post(gateway, messages.Loading(model.name, for_s))

    def _review_drains(self) -> None:
        nodes = self._cluster.nodes
        fleet = on.FleetChanged(drains=self._drains.current(nodes), node_awaited=self._node_awaited)
        if fleet != self._fleet:
            self._fleet = fleet
            self._step(fleet)
            self._lost.review()  # Now, so that a drained node that leaves is not taken for lost.
        for node, connection in self._connections.items():
            if (state := self._drains.state_of(node, nodes.get(node))) != connection.drain_state:
                connection.drain_state = state
                connection.queue.put(state)

    async def _save_periodically(self) -> None:
        await self._keys.sync_files()
        await self._save_measurements()

    async def _save_measurements(self) -> None:
        if self._cluster.measurements.unsaved:
            await save_measurements(
                self._cluster.measurements, self._measurements_path, self._console.put
            )

    def _inspect_unread(self) -> None:
        """Has nodes read models' files, so that status shows a problem before any request does."""
        for name in list(islice(models_to_reread(self._cluster), UNREAD_AT_ONCE)):
            self._step(on.InspectionAsked(model=name))

    async def _tick_forever(self) -> None:
        """Each job runs as its own callback, so that an exception in one does not end the loop."""
        loop = asyncio.get_running_loop()
        saving: asyncio.Task[None] | None = None
        while True:
            faulthandler.dump_traceback_later(HUNG_S, exit=True, file=STDERR)
            for _ in range(SAVE_TICKS):
                await asyncio.sleep(TICK_S)
                loop.call_soon(self._review_drains)
                loop.call_soon(self._step, on.Ticked())
                loop.call_soon(self._lost.review)
                loop.call_soon(self._history.sample, time.monotonic())
            if saving is None or saving.done():
                saving = loop.create_task(self._save_periodically())
            loop.call_soon(self._inspect_unread)
