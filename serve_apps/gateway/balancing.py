"""Choosing among a model's replicas: the least loaded, unless one holds the conversation."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

import msgspec

from placement.scheduler.commands import Route
from serve_apps.calls import Call

REMEMBERED_CONVERSATIONS = 20_000
PREFIX_LENGTH = 512
"""How much of a bare prompt names its conversation, in characters or tokens."""
WORTH_A_PREFILL = 2
"""A conversation leaves a replica that has no free slot for one with this many requests fewer."""
PREAMBLE_ROLES = ("system", "developer")


class Balancer:
    """Remembers where each conversation went, as a digest of its opening.

    For one that it has not seen it ranks the replicas by that digest, as every gateway does.
    """

    def __init__(self, load: Callable[[Route], int]) -> None:
        self._load = load
        self._homes: OrderedDict[bytes, str] = OrderedDict()

    def choose(self, routes: Sequence[Route], call: Call) -> Route:
        opening, continued = _opening(call.request)
        loads = {route.instance: self._load(route) for route in routes}
        if opening is None:
            return min(routes, key=lambda route: loads[route.instance])
        key = _digest(msgspec.json.encode((call.model, opening)))
        ranked = sorted(routes, key=lambda route: _digest(key + route.instance.encode()))
        chosen = min(ranked, key=lambda route: loads[route.instance])
        known = self._homes.pop(key, None)
        home = next((r for r in routes if r.instance == known), ranked[0])
        if continued or (home.instance == known and "prompt" in call.request):
            load = loads[home.instance]
            if (
                load < home.placement.launch.slots
                or load - loads[chosen.instance] < WORTH_A_PREFILL
            ):
                chosen = home
        self._homes[key] = chosen.instance
        if len(self._homes) > REMEMBERED_CONVERSATIONS:
            self._homes.popitem(last=False)
        return chosen


def _opening(request: dict[str, Any]) -> tuple[object, bool]:
    """What every turn of a conversation begins with, and whether this is a later turn."""
    if key := request.get("prompt_cache_key"):
        return key, True
    if isinstance(prompt := request.get("prompt"), str | list):
        return prompt[:PREFIX_LENGTH], False
    turns = request.get("messages") or request.get("input")
    if not isinstance(turns, list):
        return None, False
    for index, turn in enumerate(turns):
        if not isinstance(turn, dict):
            break
        if turn.get("role") not in PREAMBLE_ROLES:
            preamble = request.get("system") or request.get("instructions")
            return (preamble, turns[: index + 1]), index + 1 < len(turns)
    return None, False


def _digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=12).digest()
