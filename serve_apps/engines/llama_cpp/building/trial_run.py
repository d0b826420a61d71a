"""Tests a newly built llama-server on a tiny model, started the way Roost starts any engine."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from fit.launch import Engine
from fit.snapshot import Pool
from placement.config.catalogue import EngineSettings
from placement.hardware.standins import SHAPES
from placement.storage.home import roost_home
from serve_apps.engines.build_steps import say
from serve_apps.engines.host import EngineHost
from serve_apps.selftest.bench import Bench
from serve_apps.selftest.report import Report
from serve_apps.sockets import socket_folder

_SHAPE = SHAPES["tiny"]


def try_server(server: Path, gpus: Sequence[Pool]) -> str | None:
    """Run the server on the CPU and on each kind of card with room. Return any problem."""
    emptiest = {gpu.name: gpu for gpu in sorted(gpus, key=lambda gpu: gpu.free_bytes or 0)}
    with socket_folder() as folder:
        return asyncio.run(_answer(server, list(emptiest.values()), folder))


async def _answer(server: Path, gpus: list[Pool], folder: Path) -> str | None:
    engine = Engine.LLAMA_CPP
    host = EngineHost({engine: EngineSettings(binary=server)}, folder, roost_home() / "logs")
    bench = Bench(host, engine, folder, Report(engine=engine, build="", machine={}), say)
    model = bench.model("tiny", _SHAPE, fill=True)
    try:
        for cards in ([], *([gpu] for gpu in gpus)):
            layers = (_SHAPE.layers + 1,) * len(cards)
            trial = bench.trial(model, cards, context=2048, slots=1, gpu_layers=layers)
            async with bench.running(model, trial, cards) as running:
                if running:
                    await bench.time_a_round(running)
            where = f"GPU {cards[0].index}" if cards else "the CPU"
            if trial.failure:
                return f"On {where}, {trial.failure}."
            if trial.skipped:
                say(f"it is not tried on {where}: {trial.skipped}")
    finally:
        await host.close()
    return None
