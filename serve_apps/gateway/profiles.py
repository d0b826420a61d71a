"""Requests to a profile: builds the chat request, and passes on only complete, valid output."""

import msgspec

from placement.config.catalogue import Catalogue
from placement.config.catalogue.profiles import validator_of
from serve_apps.apis import CHAT, Json
from serve_apps.calls import ApiError, Call
from serve_apps.engines.request_checks import VARIANT
from serve_apps.gateway.errors import invalid

LEAST_PIN_DIGITS = 12
_FREE_KEYS = ("model", "messages", "stream", "stream_options", "user", "metadata")


class ProfileUse:
    """One request to a profile."""

    def __init__(self, catalogue: Catalogue, name: str) -> None:
        self.name = name
        self.digest = catalogue.digests[name]
        self.streamed = False
        self._profile = catalogue.profiles[name]
        self._model = catalogue.model_of(name)
        self._entry = catalogue.resolve_listed(self._profile.model)

    @classmethod
    def named(cls, catalogue: Catalogue, asked: object) -> "ProfileUse | None":
        """Look up `NAME` or `NAME@DIGEST`. None if that is not a profile."""
        if not catalogue.profiles or not isinstance(asked, str) or catalogue.resolve(asked):
            return None
        if name := catalogue.resolve_profile(asked):
            return cls(catalogue, name)
        stem, _, pin = asked.rpartition("@")
        if (name := catalogue.resolve_profile(stem)) is None:
            return None
        use = cls(catalogue, name)
        if len(pin) < LEAST_PIN_DIGITS:
            message = f"Pin a profile with at least {LEAST_PIN_DIGITS} digits of its digest."
            invalid("model", message)
        if not use.digest.startswith(pin.lower()):
            message = f"The profile {name} is not the one pinned: its digest is {use.digest}."
            raise ApiError("profile_changed", message, {"param": "model", "digest": use.digest})
        return use

    def call(self, path: str, asked: Json) -> Call:
        profile = self._profile
        if path != CHAT.path:
            raise ApiError("unsupported", f"The profile {self.name} answers only {CHAT.path}.")
        request = profile.sampling.model_dump(exclude_none=True)
        request["max_tokens"] = profile.max_tokens
        for key, value in asked.items():
            if key not in _FREE_KEYS and value not in (None, request.get(key)):
                invalid(key[:80], f"The profile {self.name} is frozen. Leave out `{key[:80]}`.")
        system = [{"role": "system", "content": profile.system}] if profile.system else []
        user = {"role": "user", "content": self._input(asked.get("messages"))}
        request |= {"model": self._model, "messages": [*system, user]}
        if self._entry != self._model:
            request[VARIANT] = self._entry
        if profile.json_schema is not None:
            described = {"name": "output", "strict": True, "schema": profile.json_schema}
            request["response_format"] = {"type": "json_schema", "json_schema": described}
        self.streamed = asked.get("stream") is True
        return Call.of(path, self._model, request)

    def accept(self, body: bytes) -> bytes:
        """Validate the engine's reply, and return it whole or as a stream of one chunk."""
        reply = msgspec.json.decode(body)
        choice = reply["choices"][0]
        reason, text = choice["finish_reason"], choice["message"].get("content")
        details = {"finish_reason": reason, "usage": reply.get("usage")}
        if reason == "length":
            message = (
                f"The output of {self.name} was cut off, by its budget of "
                f"{self._profile.max_tokens} tokens or by the model's context."
            )
            raise ApiError("output_truncated", message, details)
        if problem := f"it ended with {reason}" if reason != "stop" else self._problem(text):
            message = f"The output of {self.name} is not valid: {problem}."
            raise ApiError("output_invalid", message, details)
        reply["model"] = self._entry
        if not self.streamed:
            return msgspec.json.encode(reply)
        choice["delta"], reply["object"] = choice.pop("message"), "chat.completion.chunk"
        return b"data: " + msgspec.json.encode(reply) + b"\n\ndata: [DONE]\n\n"

    def _input(self, messages: object) -> str:
        match messages:
            case [{"role": "user", "content": str(text) | [{"type": "text", "text": str(text)}]}]:
                limit = self._profile.max_input_chars
            case _:
                message = f"The profile {self.name} takes exactly one user message, of text."
                invalid("messages", message)
        if not text.strip():
            invalid("messages", "The input is empty.")
        if len(text) > limit:
            message = f"The input has {len(text):,} characters, and {self.name} takes {limit:,}."
            details = {"param": "messages", "input_chars": len(text), "max_input_chars": limit}
            raise ApiError("input_too_long", message, details)
        return text

    def _problem(self, text: str | None) -> str | None:
        """What is wrong with the output, if anything. It quotes no value: clients log errors."""
        if not text or not text.strip():
            return "it is empty"
        if self._profile.json_schema is None:
            return None
        try:
            errors = validator_of(self._profile.json_schema).iter_errors(msgspec.json.decode(text))
            error = next(errors, None)
        except (msgspec.DecodeError, RecursionError):
            return "it is not JSON"
        return f"{error.json_path} breaks the schema's `{error.validator}`" if error else None
