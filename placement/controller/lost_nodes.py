"""The nodes that were in service, and went without being drained or let go.

They are kept in Ray's store, so that a restarted controller notices those that do not return.
"""

import time
from collections.abc import Callable

import msgspec
from ray.experimental import internal_kv

from placement.protocol.status import LostNode
from placement.scheduler.state import SchedulerState

KEY = b"roost-known-nodes"
RETURN_S = 15.0
"""After the controller's start, the time that the nodes get to report to it."""
ELASTIC_MEMORY_S = 3600.0
"""An autoscaler replaces a lost node with one of another name, so there it is forgotten."""


class _Stored(msgspec.Struct):
    controller: str | None
    lost_at: dict[str, float | None] = {}
    """The Unix time for each node that is lost, and None for each that is in service."""


class LostNodes:
    def __init__(
        self, controller_id: str | None, cluster: SchedulerState, note: Callable[[str], None]
    ) -> None:
        self._id, self._cluster, self._note = controller_id, cluster, note
        self._judge_from = time.monotonic() + RETURN_S
        self._lost_at: dict[str, float | None] = {}
        if content := internal_kv._internal_kv_get(KEY):
            stored = msgspec.json.decode(content, type=_Stored)
            self._lost_at = stored.lost_at if stored.controller == controller_id else {}
        self._awaited = set(self._lost_at)
        """Known to an earlier controller, and not yet seen by this one."""

    def names(self) -> list[str]:
        self.review()
        return sorted(name for name, at in self._lost_at.items() if at is not None)

    def as_json(self) -> list[LostNode]:
        now = time.time()
        return [
            {"name": name, "lost_s": now - (self._lost_at[name] or now)} for name in self.names()
        ]

    def let_go(self, node: str) -> None:
        self._keep({name: at for name, at in self._lost_at.items() if name != node})

    def review(self) -> None:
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
                elif not (at and cluster.can_grow and now - at > ELASTIC_MEMORY_S):
                    known[name] = at
        self._keep(known)

    def _keep(self, lost_at: dict[str, float | None]) -> None:
        if lost_at != self._lost_at:
            self._lost_at = lost_at
            internal_kv._internal_kv_put(KEY, msgspec.json.encode(_Stored(self._id, lost_at)))
