"""Sending a trace to a running Roost, each request at its time whatever became of the others."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

from placement.errors import InputError
from placement.simulator import Arrival
from roost.client import Client, Refused

MAX_OPEN_REQUESTS = 1024
WORDS = ("red", "old", "tree", "water", "house", "light", "road", "bird", "hand", "night", "book")
"""Each is one token in common vocabularies."""


def replay(client: Client, trace: Sequence[Arrival]) -> None:
    """The first request goes at once. A refused one is recorded, so it raises nothing."""
    for model in {row.model for row in trace}:
        if not model:
            raise InputError("the trace has requests that name no model; add a `model` column")
        client.model(model)

    def send(row: Arrival) -> None:
        # Fresh words each time, so that no prompt cache flatters the result.
        prompt = " ".join(Random().choices(WORDS, k=max(1, row.input_tokens)))
        options = {"max_tokens": max(1, row.output_tokens), "ignore_eos": True, "stream": True}
        body = {"model": row.model, "prompt": prompt, "stream_options": {"include_usage": True}}
        with suppress(Refused):
            client.complete(body | options)

    began, sent = time.monotonic() - trace[0].time_s, []
    with ThreadPoolExecutor(MAX_OPEN_REQUESTS) as pool:
        for row in trace:
            time.sleep(max(0.0, began + row.time_s - time.monotonic()))
            sent.append(pool.submit(send, row))
    for request in sent:
        request.result()
