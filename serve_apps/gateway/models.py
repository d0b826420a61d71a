"""Each model's task, context and state, for /v1/models and Ollama's lists."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from placement.config.catalogue import Catalogue, ModelSpec
from placement.scheduler.model_list import ListedModel
from serve_apps.calls import ApiError
from serve_apps.gateway.errors import json_response
from serve_apps.gateway.inference import resolve
from serve_apps.gateway.profiles import ProfileUse

ANSWER_S = 3.0
"""Clients list the models before they call one, so a hung controller must not stop them."""
READING_S = 5.0
"""How long a request about one model waits for a node to read its files."""
FACTS_FRESH_S = 60.0


def model_behind(catalogue: Catalogue, asked: object) -> str:
    """The model that a name means, or that a profile of that name uses."""
    use = ProfileUse.named(catalogue, asked)
    return catalogue.model_of(use.name) if use else resolve(catalogue, asked)


def _for_variant(listed: ListedModel, name: str, model: str) -> ListedModel:
    return listed.of_entry(None if name == model else name)


class Models:
    def __init__(
        self, catalogue: Callable[[], Catalogue], ask: Callable[..., Awaitable[Any]]
    ) -> None:
        """`ask` calls a method of the controller."""
        self.catalogue = catalogue
        self.started_at = int(time.time())
        self._ask = ask
        self._facts: dict[str, tuple[ModelSpec, float, ListedModel]] = {}

    async def serve_all(self, _: web.Request) -> web.Response:
        listed, catalogue = await self.listed(), self.catalogue()
        data = [self._json(name, model, catalogue) for name, model in listed.items()]
        return json_response({"object": "list", "data": data})

    async def serve_one(self, request: web.Request) -> web.Response:
        catalogue, asked = self.catalogue(), request.match_info["name"]
        use, model = ProfileUse.named(catalogue, asked), model_behind(catalogue, asked)
        name = use.name if use else catalogue.resolve_listed(asked) or model
        listed = _for_variant(await self.one(model), name, model)
        return json_response(self._json(name, listed, catalogue))

    async def loaded(self) -> dict[str, ListedModel]:
        """Raises `ApiError` if the controller does not answer, as an empty list would be untrue."""
        return dict(await self._ask("listing", True))

    async def listed(self) -> dict[str, ListedModel]:
        """Every model, and then every profile."""
        known = await self._try_ask("listing", False) or {}
        catalogue, unknown = self.catalogue(), ListedModel()
        listed = {
            name: _for_variant(known.get(model, unknown), name, model)
            for model, spec in catalogue.models.items()
            for name in (model, *spec.variants)
        }
        return listed | {name: listed[catalogue.model_of(name)] for name in catalogue.profiles}

    async def one(self, model: str) -> ListedModel:
        return await self._try_ask("describe", model, READING_S, wait_s=READING_S) or ListedModel()

    async def facts(self, model: str) -> ListedModel:
        """Like `one`, but cached so that requests seldom wait. Its `state` may be out of date."""
        spec, now = self.catalogue().models[model], time.monotonic()
        kept = self._facts.get(model)
        if kept is None or kept[0] is not spec or now - kept[1] > FACTS_FRESH_S:
            kept = self._facts[model] = (spec, now, await self.one(model))
        return kept[2]

    async def _try_ask(self, method: str, *args: object, wait_s: float = 0.0) -> Any:
        """Call the controller, and return None if it does not answer in time."""
        try:
            async with asyncio.timeout(ANSWER_S + wait_s):
                return await self._ask(method, *args)
        except (ApiError, TimeoutError):
            return None

    def _json(self, name: str, model: ListedModel, catalogue: Catalogue) -> dict[str, object]:
        entry = {
            "id": name,
            "object": "model",
            "created": self.started_at,
            "owned_by": "roost",
            "task": model.task,
            "context_length": model.context,
            "abilities": model.abilities,
            "state": model.state,
            "problem": model.problem,
        }
        if name in catalogue.profiles:
            return entry | {
                "model": catalogue.resolve_listed(catalogue.profiles[name].model),
                "digest": catalogue.digests[name],
                "structured": catalogue.profiles[name].json_schema is not None,
            }
        return entry | {"aliases": catalogue.listed[name].aliases}
