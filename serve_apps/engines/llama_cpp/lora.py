"""LoRA adapters in llama.cpp: all are loaded, and each request gives each of them a scale."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from serve_apps import apis
from serve_apps.engines.interface import EngineOrder, Scales, Unsupported
from serve_apps.engines.lora import variant_of

TAKES_THE_DEFAULT = frozenset(api.path for api in (apis.MESSAGES, apis.EMBEDDINGS, apis.RERANK))
"""llama.cpp drops `lora` from these requests, and applies the scales that were last set for all."""


def lora_arguments(order: EngineOrder) -> list[str]:
    """The list is comma-separated values. `--lora-scaled` would split a path at a colon."""
    paths = (str(path.absolute()).replace('"', '""') for path in order.files.loras.values())
    return ["--lora", ",".join(f'"{path}"' for path in paths)] if order.files.loras else []


def as_field(scales: Scales) -> list[dict[str, float]]:
    """Every adapter is listed, because an empty list stands for the default."""
    return [{"id": number, "scale": scale} for number, scale in enumerate(scales)]


class Loras:
    def __init__(self, order: EngineOrder, post: Callable[[str, bytes], Awaitable[Any]]) -> None:
        """`post` gives None if the engine does not take the request."""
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
        self._turnstile = asyncio.Lock()
        self._relying = 0
        self._unused = asyncio.Event()
        self._unused.set()

    def adapt(self, route: str, request: dict[str, Any]) -> dict[str, Any]:
        scales = self._scales[variant_of(self._order, request)]
        if "lora" in request:
            raise Unsupported("`lora` cannot be given here: a model's name chooses its adapters.")
        return request if route in TAKES_THE_DEFAULT else request | {"lora": as_field(scales)}

    @asynccontextmanager
    async def as_default(self, request: Mapping[str, Any]) -> AsyncIterator[None]:
        """Holds the default at a request's scales. Those with other scales wait, in order."""
        scales = self._scales[variant_of(self._order, request)]
        async with self._turnstile:
            if scales != self._default:
                await self._unused.wait()
                await self._set_default(scales)
            self._relying += 1
            self._unused.clear()
        try:
            yield
        finally:
            self._relying -= 1
            if not self._relying:
                self._unused.set()

    def of_slot(self, slot: Mapping[str, Any]) -> Scales | None:
        """The scales that a slot's tokens were computed with; None if that is not certain."""
        if given := apis.at(slot, "params", "lora"):
            return tuple(each["scale"] for each in sorted(given, key=lambda each: each["id"]))
        return next(iter(self._defaults_used)) if len(self._defaults_used) == 1 else None

    async def _set_default(self, scales: Scales) -> None:
        """A change goes on though its request is cancelled, so that no later one overtakes it."""
        self._default = None
        if self._setting:
            await asyncio.wait([self._setting])
        self._defaults_used.add(scales)
        body = json.dumps(as_field(scales)).encode()
        self._setting = asyncio.ensure_future(self._post("/lora-adapters", body))
        if await asyncio.shield(self._setting) is None:
            raise TimeoutError
        self._default = scales
