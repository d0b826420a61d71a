"""Ollama's inference routes. Each request is translated, and then handled like any other."""

import time
from dataclasses import dataclass
from functools import partial

import msgspec
from aiohttp import web

from serve_apps.apis import Json
from serve_apps.calls import ApiError
from serve_apps.gateway.access import REQUEST_INFO
from serve_apps.gateway.errors import json_response, refuse
from serve_apps.gateway.inference import Inference, check_request, log_refused_model, may_evict
from serve_apps.gateway.models import Models, model_behind
from serve_apps.gateway.ollama import requests
from serve_apps.gateway.ollama.replies import (
    GenerationTranslator,
    empty_reply,
    translate_embeddings,
)
from serve_apps.gateway.requests.bodies import decode_object
from serve_apps.gateway.routing import Router

NDJSON = "application/x-ndjson"
REQUEST_TYPES: dict[str, type[requests.OllamaRequest]] = {
    "/api/chat": requests.Chat,
    "/api/generate": requests.Generate,
    "/api/embed": requests.Embed,
    "/api/embeddings": requests.Embeddings,
}


@dataclass
class OllamaInference:
    inference: Inference
    models: Models
    router: Router

    async def handle(self, request: web.Request) -> web.StreamResponse:
        arrived_at = time.monotonic()
        async with self.inference.bodies.read(request, request[REQUEST_INFO].key) as body:
            catalogue, decoded = self.models.catalogue(), decode_object(body)
            with log_refused_model(request, catalogue, decoded.get("model")):
                asked = _typed(decoded, REQUEST_TYPES[request.path])
                model = model_behind(catalogue, asked.model)
                translation, keep_alive_s = asked.translate(), asked.keep_alive_s
                if asked.empty:
                    return await self._load_or_unload(request, model, asked)
                translated = translation.request
                path, body = translation.api.path, msgspec.json.encode(translated)
                checked = check_request(path, body, translated, catalogue)
                checked.min_context = await self._context_for(model, asked)
            checked.stream_type = NDJSON
            checked.ignore(translation.ignored)
            if isinstance(asked, requests.Generation):
                checked.edits.append(GenerationTranslator(asked, arrived_at))
            else:
                checked.edits.append(partial(translate_embeddings, asked, arrived_at))
            try:
                return await self.inference.run(request, checked, catalogue, arrived_at)
            finally:
                if checked.route:
                    self.router.keep_alive(model, keep_alive_s, checked.route.instance)

    async def _load_or_unload(
        self, request: web.Request, model: str, asked: requests.OllamaRequest
    ) -> web.Response:
        """An unload only sets an idle timeout of 0, so it never ends another client's request."""
        keep_alive_s = asked.keep_alive_s
        if keep_alive_s != 0:
            await self.router.ask(
                model,
                min_context=await self._context_for(model, asked),
                may_evict=may_evict(request),
                will_call=False,
                key=request[REQUEST_INFO].key,
            )
        self.router.keep_alive(model, keep_alive_s)
        return json_response(empty_reply(asked, "unload" if keep_alive_s == 0 else "load"))

    async def _context_for(self, model: str, asked: requests.OllamaRequest) -> int:
        """The minimum context for the request. Refuses a `think` or `num_ctx` beyond the model."""
        wanted = asked.num_ctx
        thinks = isinstance(asked, requests.Generation) and asked.think
        if not (wanted or thinks):
            return 0
        facts = await self.models.facts(model)
        if facts.context is None:  # The model cannot be read, and loading it will say why.
            return 0
        if thinks and "thinking" not in facts.abilities:
            refuse("think", f"`think` for {model}, whose chat template does not support thinking")
        # As in Ollama, a `num_ctx` above the trained context is capped, and not refused.
        if wanted > facts.context and not 0 < facts.trained_context <= facts.context:
            refuse(
                "options.num_ctx",
                f"`options.num_ctx` of {wanted:,} for {model}, whose context is {facts.context:,}. "
                "Ask for less, or raise its `context` in models.yaml",
            )
        return min(wanted, facts.context)


def _typed(decoded: Json, kind: type[requests.OllamaRequest]) -> requests.OllamaRequest:
    try:
        return msgspec.convert(decoded, kind)
    except msgspec.ValidationError as error:
        raise ApiError("invalid_request", str(error)[:500]) from None
