"""Cuts a text to embed down to the context, for a request that asks for that."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from serve_apps.apis import TOKENIZE
from serve_apps.calls import ApiError, Call

Ask = Callable[[Call], Awaitable[bytes]]
FIELDS = ("truncate", "truncate_prompt_tokens", "truncation_side")
_LIKELY_BYTES_PER_TOKEN = 4
"""Most prose has more, so a text within this many bytes for each token seldom needs cutting."""
_FRAME_TOKENS = 8
"""More than any tokenizer puts around a text."""


def asks_for_truncation(request: dict[str, Any]) -> bool:
    return bool(request.get("truncate") or request.get("truncate_prompt_tokens"))


class Truncation:
    def __init__(self, call: Call, context: int, ask: Ask) -> None:
        asked = call.request.get("truncate_prompt_tokens", -1)
        self._limit = min(asked, context) if asked > 0 else context
        self._hopeful = self._limit == context
        """The engine itself refuses what is over the limit, and has refused nothing so far."""
        self._from_left = call.request.get("truncation_side") == "left"
        self._model = call.model
        self._ask = ask
        self._frame: list[int] | None = None

    async def answer(
        self, inputs: list[Any], embed: Callable[[list[Any]], Awaitable[bytes]]
    ) -> bytes:
        """Cutting costs a call to the engine for each text, so likely fits go uncut first."""
        most_bytes = _LIKELY_BYTES_PER_TOKEN * self._limit
        if self._hopeful and all(type(x) is str and len(x.encode()) <= most_bytes for x in inputs):
            try:
                return await embed(inputs)
            except ApiError as error:
                if error.code != "context_length_exceeded":
                    raise
                self._hopeful = False
        try:
            return await embed([await self._cut(each) for each in inputs])
        except ApiError as error:
            if error.code != "context_length_exceeded" or error.details.get("n_ctx") != self._limit:
                raise
        # An embedder with a cache keeps one place of its context free, and says so only now.
        self._limit -= 1
        return await embed([await self._cut(each) for each in inputs])

    async def _cut(self, given: Any) -> Any:
        """The special tokens at its ends stay, since the vector may be read from one of them."""
        if type(given) is str and len(given.encode()) + _FRAME_TOKENS > self._limit:
            tokens = await self._tokenize(given)
        else:
            tokens = given if type(given) is list else []
        if (excess := len(tokens) - self._limit) <= 0:
            return given
        if self._frame is None:
            self._frame = await self._tokenize("")
        head = int(tokens[:1] == self._frame[:1])
        tail = int(len(self._frame) > head and tokens[-1] == self._frame[-1])
        start = head if self._from_left else max(0, len(tokens) - tail - excess)
        return tokens[:start] + tokens[start + excess :]

    async def _tokenize(self, text: str) -> list[int]:
        request = {"content": text, "add_special": True}
        reply = await self._ask(
            Call(TOKENIZE.path, self._model, msgspec.json.encode(request), request)
        )
        return list(msgspec.json.decode(reply)["tokens"])
