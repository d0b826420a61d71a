"""A driver whose calls stop returning."""

import asyncio
import threading

from placement.probes import Prober
from serve_apps.runner import node_runner


async def test_free_memory_is_unknown_while_a_probe_hangs_and_known_again_after(monkeypatch):
    prober, answering = Prober(), threading.Event()
    sampler, real = node_runner.Sampler(prober), prober.sample
    monkeypatch.setattr(prober, "sample", lambda groups: answering.wait() and real(groups))
    with monkeypatch.context() as impatient:
        impatient.setattr(node_runner, "SAMPLE_TIMEOUT_S", 0.01)
        try:
            hung = [await sampler.sample({}) for _ in range(3)]
        finally:
            answering.set()
    assert [sample.ram.free_bytes for sample in hung] == [None] * 3
    while (await sampler.sample({})).ram.free_bytes is None:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert sampler.latest.ram.free_bytes > 0
