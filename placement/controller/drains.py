"""Which nodes are to be emptied, and why. It is kept in Ray's store, to outlive the controller."""

from collections.abc import Collection, Mapping

import msgspec
from ray.experimental import internal_kv

from placement.config.yaml_file import suggest
from placement.errors import InputError
from placement.protocol.messages import DrainState
from placement.scheduler.events import Drain
from placement.scheduler.ledger import Ledger
from placement.scheduler.state import SchedulerState

KEY = b"roost-drains"


class _Stored(msgspec.Struct):
    controller: str
    asked: dict[str, Drain] = {}
    restarting: dict[str, int] = {}
    """The boot of each runner that is to be replaced."""


class Drains:
    def __init__(self, controller_id: str) -> None:
        self.by_ray: Collection[str] = ()
        """The nodes that Ray is draining. They will not come back."""
        self._stored = _Stored(controller_id)
        if content := internal_kv._internal_kv_get(KEY):
            stored = msgspec.json.decode(content, type=_Stored)
            if stored.controller == controller_id:
                self._stored = stored

    def current(self, nodes: Mapping[str, Ledger]) -> dict[str, Drain]:
        """A restart is over once the node's new runner has reported."""
        restarting = self._stored.restarting
        for node, boot in list(restarting.items()):
            if node in nodes and nodes[node].report.boot != boot:
                del restarting[node]
                self._save()
        by_ray = dict.fromkeys(self.by_ray, Drain.FORCED)
        return self._stored.asked | by_ray | dict.fromkeys(restarting, Drain.RESTART)

    def standing(self, node: str, ledger: Ledger | None) -> DrainState:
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
        internal_kv._internal_kv_put(KEY, msgspec.json.encode(self._stored))
