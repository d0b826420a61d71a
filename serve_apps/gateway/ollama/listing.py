"""Ollama's routes that describe models."""

import json
import time
from hashlib import sha256

from aiohttp import web

from placement.scheduler.model_list import ListedModel
from serve_apps.apis import Json
from serve_apps.calls import ApiError
from serve_apps.gateway.errors import json_response
from serve_apps.gateway.models import Models, model_behind
from serve_apps.gateway.ollama.replies import timestamp
from serve_apps.gateway.requests.bodies import small_body

VERSION = "0.24.0"
"""The Ollama release whose API this follows. Clients compare it with their minimum version."""
NEVER_S = 100 * 365 * 86400
"""Ollama gives a date this far off for a model that stays loaded."""
_CAPABILITIES = {None: ["completion"], "generate": ["completion"], "embed": ["embedding"]}
"""Ollama's capabilities for each task that its API serves. None is a model not yet read."""


class OllamaListing:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._modified_at = timestamp(models.started_at)

    async def version(self, _: web.Request) -> web.Response:
        return json_response({"version": VERSION})

    async def tags(self, _: web.Request) -> web.Response:
        listed = await self._models.listed()
        entries = [
            _entry(name, model)
            | {"modified_at": self._modified_at, "capabilities": _capabilities(model)}
            for name, model in listed.items()
            if model.task in _CAPABILITIES
        ]
        return json_response({"models": entries})

    async def ps(self, _: web.Request) -> web.Response:
        listed, entries = await self._models.loaded(), []
        for name, model in listed.items():
            if loaded := model.loaded:
                figures = {
                    "size": loaded.claimed_bytes,
                    "size_vram": loaded.gpu_bytes,
                    "context_length": loaded.context,
                    "expires_at": timestamp(time.time() + min(loaded.expires_in_s, NEVER_S)),
                }
                entries.append(_entry(name, model) | figures)
        return json_response({"models": entries})

    async def show(self, request: web.Request) -> web.Response:
        """Reports the context that Roost gives, since clients size their prompts by it."""
        name = await self._named(request)
        spec, model = self._models.catalogue().models[name], await self._models.one(name)
        parameters = [f"num_ctx {model.context}"] if model.context else []
        parameters += (f"stop {json.dumps(text)}" for text in spec.stop)
        family = model.architecture
        info = {
            "general.architecture": family,
            "general.parameter_count": model.card.parameters,
            f"{family}.context_length": model.context,
            f"{family}.embedding_length": model.width,
        }
        return json_response(
            {
                "modelfile": "",
                "template": "",
                "system": spec.system,
                "parameters": "\n".join(parameters),
                "details": _details(model),
                "model_info": {key: value for key, value in info.items() if value},
                "capabilities": _capabilities(model),
                "modified_at": self._modified_at,
            }
        )

    async def pull(self, request: web.Request) -> web.Response:
        """Do nothing: clients pull before use, but Roost fetches a model on its first request."""
        await self._named(request)
        return json_response({"status": "success"})

    async def refuse_change(self, request: web.Request) -> web.Response:
        message = f"Roost does not support {request.path}. Edit models.yaml, and `roost apply` it."
        raise ApiError("unsupported", message)

    async def _named(self, request: web.Request) -> str:
        asked = await small_body(request)
        return model_behind(self._models.catalogue(), asked.get("model") or asked.get("name"))


def _entry(name: str, model: ListedModel) -> Json:
    """One list entry. Clients add `:latest` to an untagged name before they look for it."""
    tagged = name if ":" in name else f"{name}:latest"
    return {
        "name": tagged,
        "model": tagged,
        "size": model.weight_bytes,
        "digest": sha256(f"{name}\0{model.likeness}".encode()).hexdigest(),
        "details": _details(model),
    }


def _details(model: ListedModel) -> Json:
    count = model.card.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
    return {
        "parent_model": "",
        "format": model.card.file_format,
        "family": model.architecture,
        "families": [model.architecture] if model.architecture else [],
        "parameter_size": size if count else "",
        "quantization_level": model.card.quantization,
    }


def _capabilities(model: ListedModel) -> list[str]:
    return [*_CAPABILITIES.get(model.task, ()), *model.abilities]
