"""Ollama's routes that run a model: each request is translated, and then takes the usual path."""

import time
from collections.abc import Callable
from functools import partial

import msgspec
from aiohttp import web

from placement.config.catalogue import Catalogue
from serve_apps.calls import ApiError
from serve_apps.gateway.access import REQUEST_INFO
from serve_apps.gateway.dialects.ollama import requests
from serve_apps.gateway.dialects.ollama.replies import Generated, embedded, empty_reply
from serve_apps.gateway.errors import json_response
from serve_apps.gateway.inference import Inference, job_for, may_evict, naming_model
from serve_apps.gateway.models import Models, model_behind
from serve_apps.gateway.requests.bodies import decode_object
from serve_apps.gateway.requests.fields import refuse
from serve_apps.gateway.routing import Router

NDJSON = "application/x-ndjson"
REQUEST_TYPES: dict[str, type[requests.OllamaRequest]] = {
    "/api/chat": requests.Chat,
    "/api/generate": requests.Generate,
    "/api/embed": requests.Embed,
    "/api/embeddings": requests.Embeddings,
}


class OllamaInference:
    def __init__(
        self,
        catalogue: Callable[[], Catalogue],
        inference: Inference,
        models: Models,
        router: Router,
    ) -> None:
        self._catalogue = catalogue
        self._inference = inference
        self._models = models
        self._router = router

    async def handle(self, request: web.Request) -> web.StreamResponse:
        arrived_at = time.monotonic()
        async with self._inference.bodies.read(request, request[REQUEST_INFO].key) as body:
            catalogue, decoded = self._catalogue(), decode_object(body)
            with naming_model(request, catalogue, decoded.get("model")):
                asked = _typed(decoded, REQUEST_TYPES[request.path])
                model = model_behind(catalogue, asked.model)
                translation, keep_alive_s = asked.translate(), asked.keep_alive_s
                if asked.empty:
                    return await self._load_or_unload(request, model, asked)
                translated = translation.request
                path, body = translation.api.path, msgspec.json.encode(translated)
                job = job_for(path, body, translated, catalogue)
                job.min_context, job.stream_type = await self._context_for(model, asked), NDJSON
            job.ignore(translation.ignored)
            if isinstance(asked, requests.Generation):
                job.mends.append(Generated(asked, arrived_at))
            else:
                job.mends.append(partial(embedded, asked, arrived_at))
            try:
                return await self._inference.run(request, job, catalogue, arrived_at)
            finally:
                if job.route:
                    self._router.keep_alive(model, keep_alive_s, job.route.instance)

    async def _load_or_unload(
        self, request: web.Request, model: str, asked: requests.OllamaRequest
    ) -> web.Response:
        """An unload is only an idle timeout of 0, so it ends nobody else's request or load."""
        keep_alive_s = asked.keep_alive_s
        if keep_alive_s != 0:
            await self._router.ask(
                model,
                min_context=await self._context_for(model, asked),
                may_evict=may_evict(request),
                will_call=False,
                key=request[REQUEST_INFO].key,
            )
        self._router.keep_alive(model, keep_alive_s)
        return json_response(empty_reply(asked, "unload" if keep_alive_s == 0 else "load"))

    async def _context_for(self, model: str, asked: requests.OllamaRequest) -> int:
        """The least context that will do, once what the model cannot do has been refused."""
        wanted = asked.num_ctx
        thinks = isinstance(asked, requests.Generation) and asked.think
        if not (wanted or thinks):
            return 0
        facts = await self._models.facts(model)
        if facts.context is None:  # It cannot be read, and its load will say why.
            return 0
        if thinks and "thinking" not in facts.abilities:
            refuse("think", f"`think` for {model}, whose chat template does not support thinking")
        # Ollama too gives no more than the model was trained for.
        if wanted > facts.context and not 0 < facts.trained_context <= facts.context:
            refuse(
                "options.num_ctx",
                f"`options.num_ctx` of {wanted:,} for {model}, whose context is {facts.context:,}. "
                "Ask for less, or raise its `context` in models.yaml",
            )
        return min(wanted, facts.context)


def _typed(decoded: requests.Json, kind: type[requests.OllamaRequest]) -> requests.OllamaRequest:
    try:
        return msgspec.convert(decoded, kind)
    except msgspec.ValidationError as error:
        raise ApiError("invalid_request", str(error)[:500]) from None
