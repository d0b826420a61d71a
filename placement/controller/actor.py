"""The scheduler's shell: a Ray actor that gives it a clock and carries its mail.

Nodes call in and wait for their mail, so the controller holds no handle and can restart freely.
"""

import asyncio
import contextlib
import faulthandler
import pickle
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from math import inf
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.experimental import internal_kv

from fit import already_running
from fit.explain import as_json
from fit.snapshot import Snapshot
from placement.config.catalogue import Catalogue
from placement.config.catalogue.loading import changes
from placement.controller.applied_catalogue import AppliedCatalogue
from placement.controller.drains import Drains
from placement.controller.history import History
from placement.controller.key_service import KeyList, KeyService
from placement.controller.lost_nodes import LostNodes
from placement.errors import InputError, ModelError, RoostError
from placement.models.store.records import Inspection
from placement.protocol import orders
from placement.protocol.messages import (
    POLL_S,
    Address,
    ConsoleLine,
    DrainState,
    Loading,
    Peer,
    ResendRoutes,
    ToController,
    ToNode,
    VersionedCatalogue,
)
from placement.protocol.pickling import pickle_by_name
from placement.protocol.questions import Answer, Questions, ReadModels, Subject
from placement.protocol.reports import AT_REST, COMING, LOADING, NodeReport, Phase
from placement.protocol.status import ClusterStatus
from placement.scheduler import commands as do
from placement.scheduler import events as on
from placement.scheduler import model_checks
from placement.scheduler.fleet import ASK_EVERY_S, RELEASE_AFTER_S
from placement.scheduler.inspection import models_to_reread
from placement.scheduler.machine import TICK_S, Scheduler
from placement.scheduler.model import ModelState
from placement.scheduler.model_checks import review_room
from placement.scheduler.model_list import ListedModel, list_model
from placement.scheduler.plan_search import fit_request, plan_on
from placement.scheduler.status import status
from placement.storage.home import roost_state
from placement.storage.log_file import LogFile
from placement.storage.measurements import load_measurements, save_measurements
from placement.storage.named_keys import KeyStore, KeyUse

TAKEOVER_S = 2.0
"""Time for the nodes to report to a restarted controller, before it plans."""
GATHERING_S = 30.0
"""The longest that a new one waits for the nodes, so as not to put everything on the first."""
SAVE_TICKS = 5
HUNG_S = 45.0
"""If its loop stands still this long, the process logs where and exits, and Ray starts another."""
STDERR = 2
UNREAD_AT_ONCE = 16
MAILBOX_LIMIT = 100_000
CONSOLE_LIMIT = 1000
INSPECTION_WAIT_S = 30.0
ASK_LAPSES_S = 3 * ASK_EVERY_S
SETTLING_S = 15.0
"""After a node joins, the time for those that wait to be placed on it before another is asked."""
EDITION_KEY = b"roost-edition"
"""In Ray's own store, which lasts as long as the cluster: the catalogue that was last applied."""
PROCESS_KEY = b"roost-controller"


def controller_process() -> psutil.Process | None:
    """Call on the head. It asks nothing of the controller, which may be frozen."""
    if stored := internal_kv._internal_kv_get(PROCESS_KEY):
        pid, created = pickle.loads(stored)
        with contextlib.suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(pid)).create_time() == created:
                return process
    return None


@dataclass(frozen=True, slots=True, kw_only=True)
class ScalingRequest:
    """What the controller wants of whoever keeps the fleet."""

    nodes: frozenset[str]
    """Those that are in service."""
    asks: tuple[do.AskForNode, ...]
    empty: tuple[str, ...]
    """Nodes that may go."""
    refused: bool
    """A model was refused since the last call, which a node that is resting might have served."""
    residents: tuple[str, ...] = ()
    """Each instance that is ready or parked, in words."""


pickle_by_name(ToController, ToNode, Snapshot, ScalingRequest, Inspection, KeyUse)


class Mailbox:
    def __init__(self, limit: int = MAILBOX_LIMIT) -> None:
        self._letters: deque[Any] = deque(maxlen=limit)
        self._filled = asyncio.Event()

    def put(self, letter: Any) -> None:
        self._letters.append(letter)
        self._filled.set()

    async def take(self, timeout_s: float) -> list[Any]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._filled.wait()
        self._filled.clear()
        letters = list(self._letters)
        self._letters.clear()
        return letters


class Line:
    """The controller's end of one node's link."""

    def __init__(self, session: int, address: Address | None) -> None:
        self.session = session
        self.address = address
        self.mailbox = Mailbox()
        self.told: dict[str, Address] = {}
        """The addresses of other nodes that it has been given."""
        self.used_at = -inf
        """When its gateway last had a request."""
        self.standing = DrainState()
        self.dismissed = False
        """Its runner is being removed, and must not bring the node back meanwhile."""


class Controller:
    def __init__(
        self, catalogue: Catalogue, home: Path, nodes: int, stored_in: Path | None
    ) -> None:
        """`nodes` is how many there are when Roost starts. A cluster stores its catalogue."""
        process = psutil.Process()
        internal_kv._internal_kv_put(
            PROCESS_KEY, pickle.dumps((process.pid, process.create_time()))
        )
        context = ray.get_runtime_context()
        restarted, self._id = context.was_current_actor_reconstructed, context.get_actor_id()
        notes: list[str] = []
        self._note: Callable[[str], None] = notes.append
        self._applied = stored_in and AppliedCatalogue(stored_in, lambda text: self._note(text))
        stored = internal_kv._internal_kv_get(EDITION_KEY) if restarted else None
        author, edition = pickle.loads(stored) if stored else (None, None)
        if edition is None or author != self._id:
            edition = (
                self._applied.resume(catalogue)
                if self._applied
                else VersionedCatalogue(0, catalogue)
            )
        self._edition: VersionedCatalogue = edition
        self._awaited_nodes = nodes if nodes > 1 and not restarted else 0
        pause_s = GATHERING_S if self._awaited_nodes else TAKEOVER_S * restarted
        self._console = Mailbox(CONSOLE_LIMIT)
        self._decisions = LogFile(home / "logs" / "decisions.log")
        self._measurements_path = home / "measurements.json"
        now = time.monotonic()
        self._scheduler = Scheduler(
            self._edition.catalogue,
            epoch=time.time_ns(),
            measurements=load_measurements(self._measurements_path, self._console.put, now),
            plan_from=now + pause_s,
        )
        self._cluster = self._scheduler.cluster
        self._lines: dict[str, Line] = {}
        self._questions = Questions(self._post, self._cluster.nodes.keys)
        self._drains = Drains(str(self._id))
        self._fleet = on.FleetChanged(drains={})
        self._node_awaited = stored_in is not None
        self._asks: dict[str, tuple[float, do.AskForNode]] = {}
        self._empty: set[str] = set()
        self._refused = False
        self._joined_at = -inf
        self._alarm_at = float("inf")
        self._note = self._add_note
        for note in notes:
            self._note(note)
        self._history = History(self._cluster)
        self._lost = LostNodes(self._id, self._cluster, self._add_note)
        self._keys = KeyService(KeyStore(roost_state()), self._cluster.nodes.keys, self._add_note)
        self._storing: asyncio.Task[None] | None = None
        self._review_drains()
        self._beat = asyncio.get_event_loop().create_task(self._tick_forever())

    async def attach(self, node: str, address: Address | None) -> tuple[int, VersionedCatalogue]:
        """Open a node's mailbox. Returns its session number and the catalogue."""
        line = self._lines[node] = Line(self._cluster.unique_number(), address)
        self._follow(node, self._cluster.models)
        self._review_drains()
        return line.session, self._edition

    async def send(self, node: str, session: int, letters: list[ToController]) -> None:
        line = self._lines.get(node)
        if line is None or line.session != session or line.dismissed:
            return
        if node not in self._cluster.nodes:
            self._joined_at = time.monotonic()
        for letter in letters:
            if isinstance(letter, ResendRoutes):
                self._follow(node, letter.models)
                continue
            if isinstance(letter, Answer):
                self._questions.take(node, letter)
                continue
            if isinstance(letter, ConsoleLine):
                self._console.put(letter.line)
                continue
            if isinstance(letter, on.NodeReported) and self._cluster.waiting:
                self._tell_of_loads(letter.report)
            if isinstance(letter, on.NodeLeft):
                await self.forget(node)
                return
            self._step(letter)
        if 0 < self._awaited_nodes <= len(self._cluster.nodes) - len(self._cluster.unadopted):
            self._awaited_nodes, self._scheduler.plan_from = 0, time.monotonic()

    async def receive(self, node: str, session: int, idle_s: float) -> list[ToNode] | None:
        """Wait for a node's mail. None if the node must attach again.

        `idle_s` is how long its gateway has had no request.
        """
        line = self._lines.get(node)
        if line is None or line.session != session:
            return None
        line.used_at = time.monotonic() - idle_s
        return await line.mailbox.take(POLL_S)

    async def news(self, timeout_s: float) -> list[str]:
        """For whoever started Roost: the latest decisions."""
        return await self._console.take(timeout_s)

    async def wishes(
        self, can_grow: bool, timeout_s: float, drained_by_ray: Collection[str], node_awaited: bool
    ) -> ScalingRequest:
        """Answers after `timeout_s`."""
        self._drains.by_ray, self._node_awaited = drained_by_ray, node_awaited
        self._cluster.can_grow = can_grow
        await asyncio.sleep(timeout_s)
        now = time.monotonic()
        if now - self._joined_at < SETTLING_S:
            self._asks.clear()
        self._asks = {name: ask for name, ask in self._asks.items() if now - ask[0] < ASK_LAPSES_S}
        empty, self._empty = self._empty, set()
        refused, self._refused = self._refused, False
        return ScalingRequest(
            nodes=frozenset(self._cluster.nodes),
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

    async def note(self, message: str) -> None:
        """Add to the decisions that status and the console show."""
        self._add_note(message)

    def _add_note(self, message: str) -> None:
        self._cluster.now = time.monotonic()
        self._cluster.note("", message)
        self._announce(message)

    def _announce(self, decision: str) -> None:
        self._console.put(decision)
        self._decisions.write(decision)

    async def status(self) -> ClusterStatus:
        lost = self._lost.as_json()
        return status(self._cluster, time.monotonic(), lost)

    async def history(self) -> list[dict[str, Any]]:
        return self._history.as_json(time.monotonic())

    async def next_keys(self, node: str, number: int) -> KeyList:
        return await self._keys.next_list(node, number)

    async def count_key_use(self, use: dict[str, KeyUse]) -> None:
        self._keys.count(use)

    async def manage_keys(self, action: str, *args: str) -> dict[str, Any] | RoostError:
        answer = await self._keys.ask(action, *args)
        if isinstance(answer, dict):  # A node that is only cut off from the head still serves.
            answer["unreached"] = sorted({*answer["unreached"], *self._lost.names()})
        return answer

    async def listing(self, loaded_only: bool) -> dict[str, ListedModel]:
        cluster = self._cluster
        cluster.now = time.monotonic()
        if not loaded_only:
            review_room(cluster)
        models = (model for model in cluster.models.values() if model.routes or not loaded_only)
        return {model.name: list_model(cluster, model) for model in models}

    async def describe(self, name: str, timeout_s: float) -> ListedModel | None:
        """Waits this long for a node to read the model, if none has."""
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
        """What a request for the model would bring about. Changes nothing."""
        cluster, model = self._cluster, await self._inspected(name, INSPECTION_WAIT_S)
        snapshot = await self.snapshot()
        if model is None or (request := fit_request(cluster, model)) is None:
            return ModelError((model and model.files.error) or f"No node has read {name} yet.")
        policy = cluster.policy.fit
        outcome = already_running(snapshot, name) or plan_on(cluster, model, request, snapshot)
        return as_json(outcome, snapshot, policy) | {"ready_instances": len(model.routes)}

    async def unload(self, name: str, timeout_s: float, instance: str | None = None) -> bool:
        """All its instances, or one. False if the requests are still draining after `timeout_s`."""
        model, deadline = self._cluster.models[name], time.monotonic() + timeout_s
        going = {id for id in model.parts if instance in (None, id)}
        self._step(on.UnloadAsked(model=name, instance=instance))
        while (remain := going & model.parts.keys()) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return not remain

    async def apply(self, catalogue: Catalogue, from_file: bool = False) -> dict[str, list[str]]:
        old = self._edition.catalogue
        # Applying the same file twice must not lose the way back.
        previous = self._edition.previous if catalogue == old else old
        edition = VersionedCatalogue(self._edition.number + 1, catalogue, previous)
        internal_kv._internal_kv_put(EDITION_KEY, pickle.dumps((self._id, edition)))
        self._edition = edition
        if self._applied:
            self._applied.save(edition, from_file)
        for node in self._lines:
            self._post(node, edition)
        self._step(on.CatalogueChanged(catalogue=catalogue))
        return changes(old, catalogue)

    async def previous(self) -> Catalogue | None:
        return self._edition.previous

    async def objection(self, catalogue: Catalogue, force: bool) -> model_checks.Objection | None:
        """Call before `apply`. With `force`, the nodes are not asked about the models."""
        before = self._edition.catalogue
        if (restart := model_checks.needs_restart(before, catalogue)) or force:
            return restart
        if not (names := model_checks.models_to_check(self._cluster, before, catalogue)):
            return None
        subject = ReadModels(catalogue, names, model_checks.READING_S)
        readings = await self.ask_nodes(subject, model_checks.READING_S + 5)
        # What fits none of today's nodes may fit one that the autoscaler adds.
        snapshot = None if self._cluster.can_grow else await self.snapshot()
        labels = {node: each.labels for node, each in self._cluster.descriptions.items()}
        return await asyncio.to_thread(
            model_checks.unservable, catalogue, names, readings, snapshot, labels
        )

    async def ask_nodes(self, subject: Subject, timeout_s: float) -> dict[str, Any]:
        """Each node's answer, or None for a node that gave none in time."""
        return await self._questions.ask(subject, timeout_s)

    async def file_changed(self, file: Catalogue) -> bool:
        return not self._applied or self._applied.file_changed(file)

    async def drain(self, node: str, action: str) -> str | InputError:
        """`node` is a name or an address. Returns the name."""
        try:
            name = self._drains.change(self._cluster, node, action, self._lost.names())
        except InputError as error:
            return error
        self._review_drains()
        return name

    async def forget(self, node: str) -> None:
        if line := self._lines.get(node):
            line.dismissed = True
            asyncio.get_running_loop().call_later(6 * POLL_S, self._hang_up, node, line)
        self._step(on.NodeLeft(node=node))

    async def release(self, node: str) -> bool:
        """Forget a node, unless it has a use: an instance, or clients that come in by it."""
        line, ledger = self._lines.get(node), self._cluster.nodes.get(node)
        if line is None or ledger is None or ledger.instances or self._cluster.waiting:
            return False
        if time.monotonic() - line.used_at < RELEASE_AFTER_S:
            return False
        await self.forget(node)
        self._lost.let_go(node)
        return True

    async def save(self) -> None:
        await self._save_measurements()
        await self._keys.gather()

    async def _inspected(self, name: str, timeout_s: float) -> ModelState | None:
        """The model, once the nodes that were asked have read it. None if it is not listed."""
        cluster, deadline = self._cluster, time.monotonic() + timeout_s
        while (model := cluster.models.get(name)) and time.monotonic() < deadline:
            self._step(on.InspectionAsked(model=name))
            if cluster.nodes and not cluster.unadopted and not model.files.asked_at:
                break
            await asyncio.sleep(0.05)
        return model

    def _follow(self, node: str, models: Iterable[str]) -> None:
        """Every gateway holds every route, so that it can serve without the controller."""
        for name in models:
            # After a restart, a gateway's routes may lead to nodes that have yet to report.
            if (model := self._cluster.models.get(name)) and model.routes:
                letter = do.PublishRoutes(model=name, routes=model.routes)
                self._post(node, letter, (route.node for route in model.routes))

    def _tell_of_loads(self, report: NodeReport) -> None:
        """So that gateways can tell a request's wait for room from its model's load."""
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
                self._post(gateway, Loading(model.name, for_s))

    def _hang_up(self, node: str, line: Line) -> None:
        if self._lines.get(node) is line:
            del self._lines[node]

    def _review_drains(self) -> None:
        nodes = self._cluster.nodes
        fleet = on.FleetChanged(drains=self._drains.current(nodes), node_awaited=self._node_awaited)
        if fleet != self._fleet:
            self._fleet = fleet
            self._step(fleet)
            self._lost.review()  # Before a drained node can leave.
        for node, line in self._lines.items():
            if (standing := self._drains.standing(node, nodes.get(node))) != line.standing:
                line.standing = standing
                line.mailbox.put(standing)

    def _step(self, event: on.SchedulerEvent) -> None:
        now = time.monotonic()
        for command in self._scheduler.step(now, event):
            match command:
                case do.SendOrder():
                    action = command.order.action
                    parts = action.placement.parts if isinstance(action, orders.Start) else ()
                    self._post(command.node, command.order, (part.node for part in parts))
                case do.Grant():
                    self._post(command.waiter[0], command, (r.node for r in command.routes))
                case do.Deny():
                    self._refused |= command.denial.code in ("does_not_fit", "load_failed")
                    self._post(command.waiter[0], command)
                case do.PublishRoutes():
                    for node in self._lines:
                        self._post(node, command, (route.node for route in command.routes))
                case do.ForgetNode():
                    for line in self._lines.values():
                        if line.told.pop(command.node, None):
                            line.mailbox.put(Peer(command.node, None))
                case do.AskForNode():
                    self._asks[command.model] = (now, command)
                case do.ReleaseNode():
                    self._empty.add(command.node)
                case do.Decision():
                    self._announce(command.message)
                case do.SetAlarm() if command.at < self._alarm_at:
                    self._alarm_at = command.at
                    asyncio.get_running_loop().call_later(command.at - now + 0.001, self._ring)

    def _post(self, node: str, letter: ToNode, naming: Iterable[str] = ()) -> None:
        if (line := self._lines.get(node)) is None:
            return
        for name in naming:
            address = other.address if (other := self._lines.get(name)) else None
            if address and name != node and line.told.get(name) != address:
                line.told[name] = address
                line.mailbox.put(Peer(name, address))
        line.mailbox.put(letter)

    def _ring(self) -> None:
        self._alarm_at = float("inf")
        self._step(on.AlarmRang())

    async def _store(self) -> None:
        await self._keys.tend()
        await self._save_measurements()

    async def _save_measurements(self) -> None:
        if self._cluster.measurements.unsaved:
            await save_measurements(
                self._cluster.measurements, self._measurements_path, self._console.put
            )

    def _read_unread(self) -> None:
        """So that status knows each model's problem, and its end, without a request."""
        for name in list(islice(models_to_reread(self._cluster), UNREAD_AT_ONCE)):
            self._step(on.InspectionAsked(model=name))

    async def _tick_forever(self) -> None:
        """Each tick is its own callback, so that a fault in one does not end the beat."""
        loop = asyncio.get_running_loop()
        while True:
            faulthandler.dump_traceback_later(HUNG_S, exit=True, file=STDERR)
            for _ in range(SAVE_TICKS):
                await asyncio.sleep(TICK_S)
                loop.call_soon(self._review_drains)
                loop.call_soon(self._step, on.Ticked())
                loop.call_soon(self._lost.review)
                loop.call_soon(self._history.sample, time.monotonic())
            if self._storing is None or self._storing.done():
                self._storing = loop.create_task(self._store())
            loop.call_soon(self._read_unread)
