"""The nodes that are out of service: drained on purpose, or lost.

Both lists are kept in Ray's store, so a restarted controller keeps the drains and notices the
nodes that do not report to it again. A new run of Roost starts with empty lists.
"""

import time
from collections.abc import Callable, Collection, Mapping

import msgspec

from placement.config.yaml_file import suggest
from placement.controller import ray_store
from placement.controller.messages import DrainState
from placement.errors import InputError
from placement.protocol.pickling import PROTOCOL
from placement.protocol.status import LostNode
from placement.scheduler.events import Drain
from placement.scheduler.ledger import Ledger
from placement.scheduler.state import SchedulerState

RETURN_S = 15.0
"""How long after the controller's start a known node may stay silent before it counts as lost."""
FORGET_LOST_S = 3600.0
"""With autoscaling, a lost node is replaced under another name, so it is listed only this long."""


class _StoredDrains(msgspec.Struct):
    controller: str
    protocol: int = 0
    asked: dict[str, Drain] = {}
    restarting: dict[str, int] = {}
    """For each node that is to restart, the boot number of the runner to be replaced."""


class _KnownNodes(msgspec.Struct):
    controller: str | None
    lost_at: dict[str, float | None] = {}
    """The Unix time for each node that is lost, and None for each that is in service."""


class Drains:
    def __init__(self, controller_id: str) -> None:
        self.by_ray: Collection[str] = ()
        """The nodes that Ray is draining. They will not come back."""
        self._stored = _StoredDrains(controller_id, PROTOCOL)
        stored = ray_store.load(ray_store.DRAINS, _StoredDrains)
        if stored and stored.controller == controller_id:
            self._stored = stored
        elif stored and stored.protocol != PROTOCOL:
            # An upgrade forced this new run, so it keeps the drains of the run just before it.
            last_run = ray_store.load(ray_store.KNOWN_NODES, _KnownNodes)
            if last_run and last_run.controller == stored.controller:
                self._stored.asked = stored.asked
                self._save()

    def current(self, nodes: Mapping[str, Ledger]) -> dict[str, Drain]:
        """Every drain in force. A restart's drain ends once the node's new runner has reported."""
        restarting = self._stored.restarting
        for node, boot in list(restarting.items()):
            if node in nodes and nodes[node].report.boot != boot:
                del restarting[node]
                self._save()
        by_ray = dict.fromkeys(self.by_ray, Drain.FORCED)
        return self._stored.asked | by_ray | dict.fromkeys(restarting, Drain.RESTART)

    def is_restarting(self, node: str) -> bool:
        return node in self._stored.restarting

    def state_of(self, node: str, ledger: Ledger | None) -> DrainState:
        going = node in self.by_ray or node in self._stored.restarting
        return DrainState(
            drained=going or node in self._stored.asked,
            leave=going and ledger is not None and not ledger.instances,
        )

    def change(self, cluster: SchedulerState, node: str, action: str, lost: Collection[str]) -> str:
        """`node` is a name or an address. Returns the name, or raises `InputError`."""
        asked, restarting = self._stored.asked, self._stored.restarting
        known = {*cluster.nodes, *cluster.descriptions, *asked, *restarting, *lost}
        at_address = [d.node for d in cluster.descriptions.values() if d.address == node]
        name = at_address[0] if len(at_address) == 1 and node not in known else node
        if name not in known:
            raise InputError(f"No node is named {node!r}; {suggest(node, sorted(known))}")
        if action == "undo":
            if name in self.by_ray:
                raise InputError(f"Ray is draining {name}, which cannot be undone.")
            asked.pop(name, None)
            restarting.pop(name, None)
        elif action != "restart":
            asked[name] = Drain.FORCED if action == "force" else Drain.GENTLE
        elif name in cluster.nodes:
            restarting[name] = cluster.nodes[name].report.boot
        else:
            raise InputError(f"{name} is not in service, so it cannot be restarted.")
        self._save()
        return name

    def _save(self) -> None:
        ray_store.save(ray_store.DRAINS, self._stored)


class LostNodes:
    """The nodes that stopped reporting although nobody drained or released them."""

    def __init__(
        self, controller_id: str, cluster: SchedulerState, note: Callable[[str], None]
    ) -> None:
        self._id, self._cluster, self._note = controller_id, cluster, note
        self._judge_from = time.monotonic() + RETURN_S
        stored = ray_store.load(ray_store.KNOWN_NODES, _KnownNodes)
        self._lost_at = stored.lost_at if stored and stored.controller == controller_id else {}
        self._awaited = set(self._lost_at)
        """Nodes that were known before the controller restarted, and have not reported since."""

    def names(self) -> list[str]:
        self.review()
        return sorted(name for name, at in self._lost_at.items() if at is not None)

    def as_json(self) -> list[LostNode]:
        now = time.time()
        return [
            {"name": name, "lost_s": now - (self._lost_at[name] or now)} for name in self.names()
        ]

    def forget(self, node: str) -> None:
        self._update({name: at for name, at in self._lost_at.items() if name != node})

    def review(self) -> None:
        """Compares the list with the nodes that report now, and notes each loss and return."""
        cluster, now = self._cluster, time.time()
        early = time.monotonic() < self._judge_from
        self._awaited = self._awaited - cluster.nodes.keys() if early else set()
        known: dict[str, float | None] = dict.fromkeys(cluster.nodes.keys() - cluster.drains.keys())
        for name, at in self._lost_at.items():
            if name in cluster.nodes and at is not None:
                self._note(f"{name} is back.")
            elif name not in cluster.nodes and name not in cluster.drains:
                if at is None and name not in self._awaited:
                    self._note(f"{name} is lost: it no longer reports.")
                    known[name] = now
                elif not (at and cluster.can_grow and now - at > FORGET_LOST_S):
                    known[name] = at
        self._update(known)

    def _update(self, lost_at: dict[str, float | None]) -> None:
        if lost_at != self._lost_at:
            self._lost_at = lost_at
            ray_store.save(ray_store.KNOWN_NODES, _KnownNodes(self._id, lost_at))
