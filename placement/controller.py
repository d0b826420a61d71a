"""The scheduler's shell: a Ray actor that gives it a clock and carries its mail.

Nodes call in and wait for their mail, so the controller holds no handle and can restart freely.
"""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import ray

from fit import plan_fit
from fit.explain import as_json
from fit.snapshot import Snapshot
from placement.catalogue import Catalogue
from placement.errors import ModelError
from placement.mail import POLL_S, Edition, Follow, ToController, ToNode
from placement.measurements import load_measurements, save_measurements
from placement.scheduler import commands as do
from placement.scheduler import events as on
from placement.scheduler.inspecting import fit_request
from placement.scheduler.machine import TICK_S, Scheduler
from placement.scheduler.status import status

TAKEOVER_S = 2.0
"""Time for the nodes to report to a restarted controller, before it plans."""
SAVE_TICKS = 5
MAILBOX_LIMIT = 100_000
INSPECTION_WAIT_S = 30.0


class Mailbox:
    def __init__(self, session: int) -> None:
        self.session = session
        self._letters: deque[Any] = deque(maxlen=MAILBOX_LIMIT)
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


class Controller:
    def __init__(self, catalogue: Catalogue, home: Path) -> None:
        restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._edition = Edition(0, catalogue)
        self._measurements_path = home / "measurements.json"
        self._scheduler = Scheduler(
            catalogue,
            epoch=time.time_ns(),
            measurements=load_measurements(self._measurements_path),
            plan_from=time.monotonic() + TAKEOVER_S * restarted,
        )
        self._cluster = self._scheduler.cluster
        self._mailboxes: dict[str, Mailbox] = {}
        self._followers: defaultdict[str, set[str]] = defaultdict(set)
        self._console = Mailbox(0)
        self._alarm_at = float("inf")
        self._stopping = False
        self._beat = asyncio.get_event_loop().create_task(self._tick_forever())

    async def attach(self, node: str, edition: Edition | None) -> tuple[int, Edition]:
        """Open a node's mailbox. Returns its session number and the catalogue."""
        if edition and edition.number > self._edition.number:
            self._issue(edition)
        mailbox = self._mailboxes[node] = Mailbox(self._cluster.unique_number())
        return mailbox.session, self._edition

    async def send(self, node: str, letters: list[ToController]) -> None:
        if node not in self._mailboxes:
            return
        for letter in letters:
            if isinstance(letter, Follow):
                self._follow(node, letter.models)
                continue
            if isinstance(letter, on.WaiterArrived) and node not in self._followers[letter.model]:
                self._follow(node, (letter.model,))
            self._step(letter)

    async def receive(self, node: str, session: int) -> list[ToNode] | None:
        """Wait for a node's mail. None if the node must attach again."""
        mailbox = self._mailboxes.get(node)
        return await mailbox.take(POLL_S) if mailbox and mailbox.session == session else None

    async def news(self, timeout_s: float) -> tuple[list[str], bool]:
        """For whoever started Roost: the latest decisions, and whether to stop."""
        return [line for line in await self._console.take(timeout_s) if line], self._stopping

    async def status(self) -> dict[str, Any]:
        return status(self._cluster, time.monotonic())

    async def snapshot(self) -> Snapshot:
        self._cluster.now = time.monotonic()
        return self._cluster.snapshot()

    async def plan(self, name: str) -> dict[str, Any] | ModelError:
        """What a request for the model would bring about. Changes nothing."""
        cluster, deadline = self._cluster, time.monotonic() + INSPECTION_WAIT_S
        while (model := cluster.models.get(name)) and time.monotonic() < deadline:
            self._step(on.InspectionAsked(model=name))
            if cluster.nodes and not cluster.unadopted and not model.files.asked_at:
                break
            await asyncio.sleep(0.05)
        snapshot = await self.snapshot()
        if model is None or (request := fit_request(cluster, model)) is None:
            return ModelError((model and model.problem) or f"No node has read {name} yet.")
        outcome = as_json(
            plan_fit(snapshot, request, cluster.policy.fit), snapshot, cluster.policy.fit
        )
        return outcome | {"ready_instances": len(model.routes)}

    async def unload(self, name: str, timeout_s: float) -> bool:
        """False if its requests are still draining after `timeout_s`."""
        model, deadline = self._cluster.models[name], time.monotonic() + timeout_s
        going = set(model.parts)
        self._step(on.UnloadAsked(model=name))
        while (remain := going & model.parts.keys()) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return not remain

    async def apply(self, catalogue: Catalogue) -> dict[str, list[str]]:
        old, new = self._edition.catalogue.models, catalogue.models
        self._issue(Edition(self._edition.number + 1, catalogue))
        return {
            "added": sorted(new.keys() - old.keys()),
            "removed": sorted(old.keys() - new.keys()),
            "changed": sorted(name for name in new.keys() & old.keys() if new[name] != old[name]),
        }

    async def forget(self, node: str) -> None:
        self._mailboxes.pop(node, None)
        self._step(on.NodeLeft(node=node))

    async def stop(self) -> None:
        self._stopping = True
        self._save()
        self._console.put("")

    def _follow(self, node: str, models: tuple[str, ...]) -> None:
        for name in models:
            self._followers[name].add(node)
            model = self._cluster.models.get(name)
            self._post(node, do.PublishRoutes(model=name, routes=model.routes if model else ()))

    def _issue(self, edition: Edition) -> None:
        self._edition = edition
        for mailbox in self._mailboxes.values():
            mailbox.put(edition)
        self._step(on.CatalogueChanged(catalogue=edition.catalogue))

    def _step(self, event: on.SchedulerEvent) -> None:
        now = time.monotonic()
        for command in self._scheduler.step(now, event):
            match command:
                case do.SendOrder():
                    self._post(command.node, command.order)
                case do.Grant() | do.Deny():
                    self._post(command.waiter[0], command)
                case do.PublishRoutes():
                    for node in self._followers.get(command.model, ()):
                        self._post(node, command)
                case do.Decision():
                    self._console.put(command.message)
                case do.SetAlarm() if command.at < self._alarm_at:
                    self._alarm_at = command.at
                    asyncio.get_running_loop().call_later(command.at - now + 0.001, self._ring)

    def _post(self, node: str, letter: ToNode) -> None:
        if mailbox := self._mailboxes.get(node):
            mailbox.put(letter)

    def _ring(self) -> None:
        self._alarm_at = float("inf")
        self._step(on.AlarmRang())

    def _save(self) -> None:
        if self._cluster.measurements.unsaved:
            save_measurements(self._cluster.measurements, self._measurements_path)

    async def _tick_forever(self) -> None:
        """Each tick is its own callback, so that a fault in one does not end the beat."""
        loop = asyncio.get_running_loop()
        while True:
            for _ in range(SAVE_TICKS):
                await asyncio.sleep(TICK_S)
                loop.call_soon(self._step, on.Ticked())
            loop.call_soon(self._save)
