"""Replies in OpenAI's shapes."""

import base64
import time
import uuid
from array import array
from typing import Any

from serve_apps.engines.llama_cpp_python.model import GenerationState


class ReplyBuilder:
    """One completion or chat completion, whole or in chunks."""

    def __init__(self, model: str, chat: bool) -> None:
        self._chat = chat
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
            "object": "chat.completion.chunk" if chat else "text_completion",
        }
        self._role = {"role": "assistant"}

    def chunk(self, text: str, reason: str | None = None) -> dict[str, Any]:
        delta, self._role = self._role | ({"content": text} if text else {}), {}
        return self._head | _choice({"delta": delta} if self._chat else {"text": text}, reason)

    def usage(self, prompt_tokens: int, job: GenerationState) -> dict[str, Any]:
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": job.written_tokens,
            "total_tokens": prompt_tokens + job.written_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
        }
        return self._head | {"choices": [], "usage": usage}

    def whole(
        self, text: str, reason: str, prompt_tokens: int, job: GenerationState
    ) -> dict[str, Any]:
        reply = self.usage(prompt_tokens, job)
        if not self._chat:
            return reply | _choice({"text": text}, reason)
        message = {"role": "assistant", "content": text}
        return reply | {"object": "chat.completion"} | _choice({"message": message}, reason)


def embeddings(
    model: str, vectors: list[list[float]], packed: bool, job: GenerationState
) -> dict[str, Any]:
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(array("f", vector)).decode() if packed else vector,
        }
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": job.read_tokens, "total_tokens": job.read_tokens}
    return {"object": "list", "model": model, "data": data, "usage": usage}


def _choice(content: dict[str, Any], reason: str | None) -> dict[str, Any]:
    return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]}
