"""What users do to six models. Each workload returns the results that count.

The stand-ins read one letter as one token, and never end an answer by themselves.
"""

import asyncio
import random
import string
import time

from benchmarks.replay import Result, send

MODELS = [f"m{number}" for number in range(6)]
EMBEDDER = "embed"
HISTORIES = (2000, 2000, 2200, 2400, 2800, 3600)


class Client:
    def __init__(self, session, seed):
        self.session, self.chance = session, random.Random(seed)

    def say(self, tokens, role="user"):
        return {
            "role": role,
            "content": "".join(self.chance.choices(string.ascii_letters, k=tokens)),
        }

    def chat(self, model, messages, tokens, due=None):
        body = {"model": model, "messages": messages, "max_tokens": tokens, "stream": True}
        return send(self.session, body, due or time.monotonic())

    def unbounded(self, model, messages, tokens, limit=None):
        """With no `max_tokens` or a huge one. Hanging up stands for the model's own ending."""
        body = {"model": model, "messages": messages, "stream": True}
        body |= {"max_tokens": limit} if limit else {}
        return send(self.session, body, time.monotonic(), hang_up_after=tokens)

    async def embed(self, text):
        began = time.monotonic()
        async with self.session.post(
            "/v1/embeddings", json={"model": EMBEDDER, "input": text}
        ) as r:
            await r.read()
        seconds = time.monotonic() - began
        return Result(seconds, seconds, error=None if r.status == 200 else f"http_{r.status}")


async def agents(client):
    """Six agents ask one after another, each on its own model. Only the turns that return count."""
    lengths = client.chance.sample(HISTORIES, len(MODELS))
    talks = {model: [client.say(length)] for model, length in zip(MODELS, lengths, strict=True)}
    results = []
    for model, talk in talks.items():
        results.append(await client.chat(model, talk, 1))
    results = [result for result in results if result.error]
    for model, talk in talks.items():
        talk += [client.say(10, "assistant"), client.say(40)]
        results.append(await client.chat(model, talk, 24))
    return results


async def team(client):
    """Three users of one model beside a runaway answer, with each kind of limit in turn."""
    results = []
    for limit in (None, 4096, 32000):
        runaway = asyncio.create_task(client.unbounded("m0", [client.say(40)], 10**6, limit))
        await asyncio.sleep(2)
        users = (client.unbounded("m0", [client.say(40)], 24, limit) for _ in range(3))
        results += await asyncio.gather(*users)
        runaway.cancel()
        await asyncio.sleep(0.2)
    return results


async def six_at_once(client):
    return await asyncio.gather(*(client.chat(model, [client.say(40)], 40) for model in MODELS))


async def rag(client):
    """Rewrite a question, embed it, answer from passages and check the answer: four models."""
    prompts = {model: client.say(300, "system") for model in ("m1", "m2", "m3")}
    results = []
    for _ in range(2):
        results.append(await client.chat("m1", [prompts["m1"], client.say(30)], 12))
        results.append(await client.embed("where does the river meet the sea"))
        results.append(await client.chat("m2", [prompts["m2"], client.say(300)], 40))
        results.append(await client.chat("m3", [prompts["m3"], client.say(60)], 4))
    return results


async def skewed(client):
    """Short requests at random times, one every 1.2 s, to models of Zipf's popularity."""
    chance, due, asks = client.chance, time.monotonic(), []
    for model in chance.choices(MODELS, [1 / rank for rank in range(1, 7)], k=14):
        due += chance.expovariate(1 / 1.2)
        asks.append(client.chat(model, [client.say(20)], 12, due))
    return await asyncio.gather(*asks)


WORKLOADS = {
    "agents": agents,
    "team": team,
    "six at once": six_at_once,
    "RAG loop": rag,
    "skewed": skewed,
}
