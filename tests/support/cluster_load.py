"""Steady traffic through some gateways, for tests that break a cluster meanwhile."""

import itertools
import threading
import time
from dataclasses import dataclass

import openai

from tests.support.running import eventually


@dataclass
class Result:
    began_at: float
    ended_at: float
    node: str | None
    """Known once the reply has begun."""
    error: str | None


class SteadyLoad:
    """While entered, sends each gateway one request after another, every second one streamed."""

    def __init__(self, model, gateways, pause_s=0.05):
        self.results = []
        self._model, self._pause_s = model, pause_s
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._send, args=(g,)) for g in gateways]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    @property
    def failures(self):
        return [result for result in self.results if result.error]

    def answered(self, count=5, after=None, not_on=None):
        """Wait for answers that end after a time, by default now. Returns the first."""
        after = after or time.monotonic()

        def found():
            fresh = (r for r in self.results if r.ended_at > after and not r.error)
            return [result for result in fresh if result.node != not_on]

        eventually(lambda: len(found()) >= count, 120)
        return found()[0]

    def _send(self, gateway):
        for stream in itertools.cycle((False, True)):
            began_at, node, error = time.monotonic(), None, None
            try:
                reply, placement = gateway.chat(self._model, stream=stream)
                node = placement["node"]
                if stream and not any(
                    c.choices and c.choices[0].finish_reason for c in list(reply)
                ):
                    error = "unfinished"
            except openai.APIError as raised:
                error = raised.code or repr(raised)
            self.results.append(Result(began_at, time.monotonic(), node, error))
            if self._stop.wait(self._pause_s):
                return


def endless_stream(gateway, model):
    """A stream that has begun and has thousands of tokens to go, and the node that it runs on."""
    options = {"stream": True, "max_tokens": 7000, "extra_body": {"ignore_eos": True}}
    stream, placement = gateway.chat(model, **options)
    next(stream)
    return stream, placement["node"]
