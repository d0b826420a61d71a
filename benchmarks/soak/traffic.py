"""The soak's requests, and how each one ended. An ending that begins with WRONG fails the soak."""

import asyncio
import io
import json
import re
import time
from collections import Counter

import aiohttp

from benchmarks.soak.models import CHANGING, WEIGHTS
from fit.units import MiB
from tests.support.traffic import CHAT, PROMPT, chat_body

COMPLETIONS = "/v1/completions"
REQUEST_LIMIT_S = 180
"""A request that takes longer has hung."""
FRAME_EVENTS = 8
"""The most events in a stream that carry no token."""
CLOSING = {
    CHAT: b"data: [DONE]",
    COMPLETIONS: b"data: [DONE]",
    "/v1/responses": b'"usage":',
    "/v1/messages": b"event: message_stop",
}
FAULT_CODES = {"engine_failed", "engine_stalled", "load_failed"}
"""What a fault of an engine or a file may rightly cause."""
OUTAGE_CODES = {"node_lost", "controller_unavailable"}
TOO_LARGE = {"context_length_exceeded", "input_too_long", "request_too_large", "queue_full"}
COMPARED_TOKENS = 3
"""Rounding depends on what else is in a batch, so greedy answers may part later."""
WORDS = {str(token): 100 for token in range(300, 400)}
"""A bias that leaves the weights to choose among a hundred whole words."""


class Failed(Exception):
    """Its text is the request's ending."""


def body_for(path, model, tokens):
    common = {"model": model, "temperature": 0} | (
        {"logit_bias": WORDS} if model == CHANGING else {}
    )
    if path == COMPLETIONS:
        return common | {"prompt": PROMPT, "max_tokens": tokens}
    if path == "/v1/responses":
        return common | {"input": PROMPT, "max_output_tokens": tokens}
    return chat_body(model, max_tokens=tokens) | common


def text_of(content):
    """The answer in a reply or a stream of any dialect."""
    events = re.findall(rb"^data: (\{.*)", content, re.MULTILINE)
    pieces = []
    for event in map(json.loads, events or [content]):
        for choice in event.get("choices", ()):
            said = choice.get("delta") or choice.get("message") or {}
            pieces.append(choice.get("text") or said.get("content") or "")
        delta = event.get("delta", "")
        pieces.append(delta if isinstance(delta, str) else delta.get("text", ""))
        for item in event.get("output") or [event]:
            pieces += [part["text"] for part in item.get("content", ())]
    return "".join(pieces).strip()


class Traffic:
    def __init__(self, session, rng, versions, faults):
        self.session, self.rng, self.versions, self.faults = session, rng, versions, faults
        self.endings = Counter()
        self.sent = 0
        self.ok_s = []
        self._right = {}

    async def learn_answers(self):
        """Before any fault, and each version on an engine of its own."""
        for model in ("smol-a", "tiny-a"):
            for path in CLOSING:
                content = await self._post(path, body_for(path, model, COMPARED_TOKENS))
                self._right[model[:4], path] = text_of(content)
        for _ in range(2):
            content = await self._post(CHAT, body_for(CHAT, CHANGING, COMPARED_TOKENS))
            self._right[self.versions.present] = text_of(content)
            await self._post("/roost/unload", {"model": CHANGING})
            self.versions.change(in_place=False)
        assert all(self._right.values()) and self._right[0] != self._right[1], self._right

    async def request(self):
        kinds = {self.ordinary: 80, self.changing: 14, self.many_choices: 3, self.oversized: 3}
        (kind,) = self.rng.choices(list(kinds), list(kinds.values()))
        self.sent, began, leaves = self.sent + 1, time.monotonic(), self.rng.random() < 0.1
        try:
            async with asyncio.timeout(self.rng.uniform(0.02, 0.3) if leaves else REQUEST_LIMIT_S):
                ending = await kind()
        except Failed as failure:
            ending = str(failure)
        except TimeoutError:
            ending = "client left" if leaves else "WRONG: hung"
        except aiohttp.ClientError as error:
            outage = self.faults.outage_since(began)
            ending = "no connection, in an outage" if outage else f"WRONG: {type(error).__name__}"
        except ValueError:
            ending = "WRONG: not JSON"
        self.endings[f"{ending} ({kind.__name__})"] += 1

    async def ordinary(self):
        rng, began = self.rng, time.monotonic()
        (model,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
        path, stream = rng.choice(list(CLOSING)), rng.random() < 0.7
        tokens = rng.randint(4, 48) if model.startswith("smol") else rng.randint(16, 200)
        content = await self._post(path, body_for(path, model, tokens) | {"stream": stream})
        # A retry that repeated output, or an answer cut short, would change the count.
        written = re.findall(rb'"(?:predicted_n|output_tokens)":(\d+)', content)[-1:]
        if written != [b"%d" % tokens] or content.count(b"\n\n") > tokens + FRAME_EVENTS:
            return "WRONG: output of another length"
        if not text_of(content).startswith(self._right[model[:4], path]):
            return f"WRONG: {model} gave another text"
        self.ok_s.append(time.monotonic() - began)
        return "ok"

    async def changing(self):
        began = time.monotonic()
        text = text_of(await self._post(CHAT, body_for(CHAT, CHANGING, COMPARED_TOKENS)))
        right = [self._right[version] for version in self.versions.since(began)]
        return "ok" if text in right else "WRONG: not the answer of the file that was there"

    async def many_choices(self):
        """Each choice fits the context, and together they do not."""
        body = body_for(COMPLETIONS, "tiny-a", 300)
        body |= self.rng.choice([{"n": 4}, {"prompt": [PROMPT] * 4}])
        try:
            choices = json.loads(await self._post(COMPLETIONS, body))["choices"]
        except Failed as failure:
            if "context_length_exceeded" in str(failure):
                return "refused"
            raise
        whole = [choice["text"].split() for choice in choices] == [["w41"] * 300] * 4
        return "ok" if whole else "WRONG: not four whole choices"

    async def oversized(self):
        text = "word " * (self.rng.choice([1, 12, 30, 40]) * MiB // 5)
        try:
            await self._post(CHAT, chat_body(self.rng.choice(list(WEIGHTS)), text, max_tokens=1))
        except Failed as failure:
            if any(code in str(failure) for code in TOO_LARGE):
                return "refused"
            raise
        return "WRONG: answered"

    async def _post(self, path, body):
        """The content of a whole answer."""
        began, data = time.monotonic(), io.BytesIO(json.dumps(body).encode())
        async with self.session.post(path, data=data) as response:
            content = await response.read()
        errors = re.findall(rb'"error":\{.*"code":"(\w+)"', content)
        closings = content.count(CLOSING[path]) if body.get("stream") else int(not errors)
        if len(errors) + closings != 1:
            raise Failed(f"WRONG: {len(errors)} errors and {closings} closing events")
        if not errors:
            return content
        code, where = errors[0].decode(), "in its stream" if response.ok else "as its status"
        if code in FAULT_CODES or (code in OUTAGE_CODES and self.faults.outage_since(began)):
            raise Failed(f"{code} {where}")
        raise Failed(f"WRONG: {code}")
