"""A fixed prompt whose answer shows whether an engine still has the weights that it began with."""

from math import isclose
from typing import Any, NamedTuple

import msgspec

from placement.config.catalogue.schema import Task
from serve_apps.engines.process.guarded import GuardedProcess

# Its first part is hard to predict, so the log-probabilities depend on all the weights. Its end is
# easy, so rounding does not change which tokens follow.
_TEXT = "Seven herons audit the lighthouse in June. 1, 2, 3, 4, 5, 6,"
_COMPLETION = {"prompt": _TEXT, "max_tokens": 4, "temperature": 0, "echo": True, "logprobs": 0}
_RELATIVE_TOLERANCE = 0.05
_LOGPROB_TOLERANCE = 0.1
_POOLED_TOLERANCE = 0.005
"""Kernels that sum in no fixed order round differently from run to run."""


class KnownAnswer(NamedTuple):
    text: str
    numbers: list[float]
    tolerance: float

    def matches(self, other: "KnownAnswer") -> bool:
        if self.text != other.text or len(self.numbers) != len(other.numbers):
            return False
        return all(
            isclose(first, second, rel_tol=_RELATIVE_TOLERANCE, abs_tol=self.tolerance)
            for first, second in zip(self.numbers, other.numbers, strict=True)
        )


async def known_answer(engine: GuardedProcess, task: Task) -> KnownAnswer | None:
    """None if the engine gives none, as when its numbers are not finite."""

    async def ask(path: str, body: dict[str, Any]) -> Any:
        return await engine.ask(path, msgspec.json.encode(body), timeout_s=120.0)

    try:
        if task == "generate":
            choice = (await ask("/v1/completions", _COMPLETION))["choices"][0]
            # The first token has no probability.
            text, numbers = choice["text"], choice["logprobs"]["token_logprobs"][1:]
        elif task == "embed":
            text, numbers = (
                "",
                (await ask("/v1/embeddings", {"input": _TEXT}))["data"][0]["embedding"],
            )
        else:
            reply = await ask("/v1/rerank", {"query": _TEXT, "documents": [_TEXT[:27], _TEXT[27:]]})
            text, numbers = "", sorted(each["relevance_score"] for each in reply["results"])
        tolerance = _LOGPROB_TOLERANCE if task == "generate" else _POOLED_TOLERANCE
        return KnownAnswer(text, [float(number) for number in numbers], tolerance)
    except (LookupError, TypeError):
        return None
