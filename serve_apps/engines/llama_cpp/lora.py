"""LoRA in llama.cpp: all adapters are loaded at start, and each request sets a scale for each."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from serve_apps import apis
from serve_apps.engines.interface import EngineOrder, Scales, Unsupported
from serve_apps.engines.request_checks import variant_of

DEFAULT_SCALE_ROUTES = frozenset(api.path for api in (apis.MESSAGES, apis.EMBEDDINGS, apis.RERANK))
"""Routes on which llama.cpp ignores a request's `lora` and applies its server-wide default scales.
"""


def lora_arguments(order: EngineOrder) -> list[str]:
    """Load every adapter. The list is CSV; `--lora-scaled` would split a path at a colon."""
    paths = (str(path.absolute()).replace('"', '""') for path in order.files.loras.values())
    return ["--lora", ",".join(f'"{path}"' for path in paths)] if order.files.loras else []


def as_field(scales: Scales) -> list[dict[str, float]]:
    """A request's `lora` field. It lists every adapter, since an empty list means the default."""
    return [{"id": number, "scale": scale} for number, scale in enumerate(scales)]


class LoraScales:
    def __init__(self, order: EngineOrder, post: Callable[[str, bytes], Awaitable[Any]]) -> None:
        """`post` sends a request to the engine, and returns None if that fails."""
        self._order, self._post = order, post
        self._scales = {
            variant: tuple(
                sum(lora.scale for lora in loras if lora.source == source)
                for source in order.files.loras
            )
            for variant, loras in order.spec.loras.items()
        }
        self._default: Scales | None = None
        self._defaults_used: set[Scales] = set()
        self._setting: asyncio.Future[Any] | None = None
        self._lock = asyncio.Lock()
        self._default_users = 0
        self._unused = asyncio.Event()
        self._unused.set()

    def adapt(self, route: str, request: dict[str, Any]) -> dict[str, Any]:
        scales = self._scales[variant_of(self._order, request)]
        if "lora" in request:
            raise Unsupported("`lora` cannot be given here: a model's name chooses its adapters.")
        return request if route in DEFAULT_SCALE_ROUTES else request | {"lora": as_field(scales)}

    @asynccontextmanager
    async def as_default(self, request: Mapping[str, Any]) -> AsyncIterator[None]:
        """Hold the default at this request's scales. Requests with other scales wait in order."""
        scales = self._scales[variant_of(self._order, request)]
        async with self._lock:
            if scales != self._default:
                await self._unused.wait()
                await self._set_default(scales)
            self._default_users += 1
            self._unused.clear()
        try:
            yield
        finally:
            self._default_users -= 1
            if not self._default_users:
                self._unused.set()

    def of_slot(self, slot: Mapping[str, Any]) -> Scales | None:
        """The scales that a slot's tokens were computed with; None if that is not certain."""
        if given := apis.at(slot, "params", "lora"):
            return tuple(each["scale"] for each in sorted(given, key=lambda each: each["id"]))
        return next(iter(self._defaults_used)) if len(self._defaults_used) == 1 else None

    async def _set_default(self, scales: Scales) -> None:
        """Set the default. The call outlives a cancelled request, so changes stay in order."""
        self._default = None
        if self._setting:
            await asyncio.wait([self._setting])
        self._defaults_used.add(scales)
        body = json.dumps(as_field(scales)).encode()
        self._setting = asyncio.ensure_future(self._post("/lora-adapters", body))
        if await asyncio.shield(self._setting) is None:
            raise TimeoutError
        self._default = scales
