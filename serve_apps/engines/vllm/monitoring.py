"""Inspects a running vLLM: its progress, the integrity of its weights, and its shared memory."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from math import isclose
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fit.engines.vllm import LEAST_BATCH_TOKENS
from placement.config.catalogue.schema import Task
from serve_apps.engines.interface import Progress
from serve_apps.engines.process.guarded import GuardedProcess

_METRICS = re.compile(
    r"^vllm:(generation_tokens_total|prompt_tokens_total|kv_cache_usage_perc"
    r"|num_requests_running|num_requests_waiting)"
    r"(?:\{.*\})? (\S+)$",
    re.MULTILINE,
)
_SLOWEST_CPU_STEP_S = 0.5 * LEAST_BATCH_TOKENS
"""On the CPU, a step that takes longer counts as hung, however busy the CPU is."""
_IDLE_S = 30.0
"""Only busy engines are polled, so a gap this long between polls means that it was idle."""
# The prompt of `known_answer`. Its start is hard to predict, so the log-probabilities depend on all
# the weights. Its end is easy, so rounding does not change which tokens follow.
_TEXT = "Seven herons audit the lighthouse in June. 1, 2, 3, 4, 5, 6,"
_COMPLETION = {"prompt": _TEXT, "max_tokens": 4, "temperature": 0, "echo": True, "logprobs": 0}
_RELATIVE_TOLERANCE = 0.05
_LOGPROB_TOLERANCE = 0.1
_POOLED_TOLERANCE = 0.005
"""Kernels that sum in no fixed order round differently from run to run."""
_SHM = Path("/dev/shm")


class ProgressReader:
    """Derives progress from /metrics. No counter moves during prefill, but the KV pool fills."""

    def __init__(self, pool_tokens: int) -> None:
        self._pool_tokens = pool_tokens
        self._work = self._generated = 0.0
        self._changed_at = self._read_at = 0.0
        self._cpu_s = 0

    def read(self, metrics: str, cpu_s: float | None) -> Progress:
        """`cpu_s` is the workers' CPU time, given only for a CPU engine, whose steps are long."""
        values = {name: float(value) for name, value in _METRICS.findall(metrics)}
        generated = values.get("generation_tokens_total", 0.0)
        filled = values.get("kv_cache_usage_perc", 0.0)
        running = values.get("num_requests_running", 0.0)
        work = generated + values.get("prompt_tokens_total", 0.0) + filled
        now = time.monotonic()
        if work != self._work or now - self._read_at > _IDLE_S:
            self._changed_at = now
        self._read_at = now
        if cpu_s is not None and now - self._changed_at < _SLOWEST_CPU_STEP_S:
            self._cpu_s = int(cpu_s)
        decoding, self._generated, self._work = generated != self._generated, generated, work
        counter = work + self._cpu_s
        if not running:
            return Progress(counter=counter)
        if decoding:
            # Roost never sends more requests than slots, so any that wait are waiting for KV room.
            short = bool(values.get("num_requests_waiting"))
            return Progress(counter=counter, stage="decode", pool_is_short=short)
        return Progress(
            counter=counter, stage="prefill", done_tokens=round(filled * self._pool_tokens)
        )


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
    """The answer to a fixed prompt, to compare before and after the weights are reloaded.

    Returns None if the engine gives no usable answer, as when its numbers are not finite.
    """

    async def ask(path: str, body: dict[str, Any]) -> Any:
        return await engine.ask(path, msgspec.json.encode(body), timeout_s=120.0)

    try:
        if task == "generate":
            choice = (await ask("/v1/completions", _COMPLETION))["choices"][0]
            # The first token has no probability.
            text, numbers = choice["text"], choice["logprobs"]["token_logprobs"][1:]
        elif task == "embed":
            reply = await ask("/v1/embeddings", {"input": _TEXT})
            text, numbers = "", reply["data"][0]["embedding"]
        else:
            reply = await ask("/v1/rerank", {"query": _TEXT, "documents": [_TEXT[:27], _TEXT[27:]]})
            text, numbers = "", sorted(each["relevance_score"] for each in reply["results"])
        tolerance = _LOGPROB_TOLERANCE if task == "generate" else _POOLED_TOLERANCE
        return KnownAnswer(text, [float(number) for number in numbers], tolerance)
    except (LookupError, TypeError):
        return None


def shared_segments(pids: Iterable[int]) -> set[Path]:
    """The multiprocessing files in /dev/shm that these processes map; a killed vLLM leaks them."""
    inodes = set()
    for pid in pids:
        with suppress(OSError):
            lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            inodes |= {int(line.split()[4]) for line in lines if b" /dev/shm/" in line}
    found = set()
    # Match by inode, because a semaphore is mapped under the temporary name it was created with.
    for path in (*_SHM.glob("psm_*"), *_SHM.glob("sem.mp-*")):
        with suppress(OSError):
            if path.stat().st_ino in inodes:
                found.add(path)
    return found
