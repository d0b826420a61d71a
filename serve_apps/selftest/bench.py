"""Runs stand-in models on real engines, and measures each launch's memory and speed."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from fit.engines import DESCRIPTIONS
from fit.launch import Engine, Launch
from fit.plan import Part, Placement
from fit.planner.costs import TYPICAL_INPUT_TOKENS
from fit.request import FitPolicy
from fit.room import room_bytes
from fit.shape import ModelShape
from fit.snapshot import RAM, Pool
from placement.config.catalogue import ModelSpec
from placement.hardware import standins
from placement.headers import read_gguf
from placement.models.records import ModelFiles
from placement.probes import Prober
from serve_apps.engines.host import EngineHost
from serve_apps.engines.interface import EngineFailed, EngineOrder, EngineProcess
from serve_apps.selftest.report import MemoryCheck, Report, Trial

STEP_TIMEOUT_S = 150.0
"""The limit on one start or request. It is long because a GPU may compile kernels on first use."""
DECODED_TOKENS = 32
_FIRST_WORD = 259
"""The first ordinary token of a stand-in model; lower ids are bytes and control tokens."""


class BenchModel(NamedTuple):
    name: str
    path: Path
    shape: ModelShape


@dataclass(slots=True)
class Running:
    model: BenchModel
    trial: Trial
    pools: Sequence[Pool]
    """The engine's GPUs followed by RAM, as sampled before it started."""
    process: EngineProcess


@dataclass
class Bench:
    """Runs trials. An engine's failure is recorded in `Trial.failure`, never raised."""

    host: EngineHost
    engine: Engine
    folder: Path
    report: Report
    say: Callable[[str], None]
    prober: Prober = field(default_factory=Prober)
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def model(self, name: str, shape: standins.StandinSpec, *, fill: bool) -> BenchModel:
        path = self.folder / f"{name}.gguf"
        if not path.exists():
            standins.write(shape, path, fill)
        with path.open("rb") as file:
            return BenchModel(name, path, read_gguf([file]))

    def trial(self, model: BenchModel, gpus: Sequence[Pool] = (), **settings: Any) -> Trial:
        launch = DESCRIPTIONS[self.engine].adjusted(
            model.shape, Launch(engine=self.engine, **settings)
        )
        return Trial(model=model.name, launch=launch, gpus=tuple(gpu.name for gpu in gpus))

    @asynccontextmanager
    async def running(
        self, model: BenchModel, trial: Trial, gpus: Sequence[Pool] = ()
    ) -> AsyncIterator[Running | None]:
        """Keep the trial's engine running. Yields None if it does not fit or fails to load."""
        sample = self.prober.sample({})
        now = {pool.key: pool for pool in sample.gpus}
        pools = [*(now[gpu.key] for gpu in gpus), sample.ram]
        footprint = DESCRIPTIONS[self.engine].footprint(model.shape, trial.launch)
        needs = [usage.total for usage in (*footprint.gpus, footprint.host)]
        trial.memory = [
            MemoryCheck(pool="RAM" if pool.key == RAM else f"GPU {pool.index}", estimate_bytes=need)
            for pool, need in zip(pools, needs, strict=True)
        ]
        taken = [sum(needs)] * len(needs) if sample.unified else needs
        rooms = [room_bytes(pool, (), FitPolicy()) or 0 for pool in pools]
        if any(need > room for need, room in zip(taken, rooms, strict=True)):
            trial.skipped = "too little memory is free"
            yield None
            return
        process = None
        try:
            with self._recording_failures(trial):
                began = time.perf_counter()
                process = await self.host.start(_order(model, trial.launch, gpus))
                await asyncio.wait_for(process.loaded(), STEP_TIMEOUT_S)
                trial.start_s = time.perf_counter() - began
            yield Running(model, trial, pools, process) if process and not trial.failure else None
        finally:
            if process:
                process.kill()
                await process.exited()

    async def time_a_round(self, run: Running) -> None:
        """Time prefill with a typical prompt, then decoding after a one-token prompt."""
        trial = run.trial
        with self._recording_failures(trial):
            seconds, _ = await self._complete(run, TYPICAL_INPUT_TOKENS, 1)
            trial.prefill_tokens_s = max(trial.prefill_tokens_s, TYPICAL_INPUT_TOKENS / seconds)
            seconds, tokens = await self._complete(run, 1, DECODED_TOKENS)
            trial.decode_tokens_s = max(trial.decode_tokens_s, tokens / seconds)

    def measure_memory(self, run: Running) -> None:
        """Record the engine's memory: per process or, if NVML hides that, as lost free bytes."""
        sample = self.prober.sample({"it": run.process.pid})
        free = {gpu.key: gpu.free_bytes for gpu in sample.gpus}
        for pool, memory in zip(run.pools, run.trial.memory, strict=True):
            size = sample.held["it"].get(pool.key)
            if not size and pool.free_bytes and (left := free.get(pool.key)) is not None:
                size = pool.free_bytes - left
            if pool.key == RAM and sample.unified and size:
                size -= sum(sample.held["it"].get(key, 0) for key in free)
            memory.measured_bytes = size

    async def time_a_swap(self, model: BenchModel, like: Trial, gpus: Sequence[Pool] = ()) -> None:
        """Time a swap between two instances of the model, with its file in the page cache."""
        old, new = (replace(like, memory=[]) for _ in range(2))
        async with self.running(model, old, gpus):
            began = time.perf_counter()
        async with self.running(model, new, gpus) as run:
            with self._recording_failures(new):
                if run:
                    await self._complete(run, 1, 1)
                    self.report.swap_s["gpu" if gpus else "cpu"] = time.perf_counter() - began
        like.failure = old.failure or new.failure

    async def _complete(self, run: Running, prompt: int, answer: int) -> tuple[float, int]:
        """Return (seconds, tokens generated). Prompts are random, to defeat the prompt cache."""
        tokens = self._random.choices(range(_FIRST_WORD, run.model.shape.dims.vocab), k=prompt)
        body = {"prompt": tokens, "max_tokens": answer, "temperature": 0, "ignore_eos": True}
        connector = aiohttp.UnixConnector(str(run.process.socket))
        async with (
            asyncio.timeout(STEP_TIMEOUT_S),
            aiohttp.ClientSession(connector=connector, raise_for_status=True) as session,
        ):
            began = time.perf_counter()
            async with session.post("http://engine/v1/completions", json=body) as reply:
                usage = (await reply.json())["usage"]
            return time.perf_counter() - began, usage["completion_tokens"]

    @contextmanager
    def _recording_failures(self, trial: Trial) -> Iterator[None]:
        """Record a failure in the trial. The engine's message may hold paths, so only print it."""
        try:
            yield
        except EngineFailed as error:
            trial.failure = f"it did not load ({error.failure.cause.value})"
            self.say(f"{error.failure.message} {error.failure.advice}")
        except TimeoutError:
            trial.failure = f"it did not answer within {STEP_TIMEOUT_S:.0f} s"
        except aiohttp.ClientError as error:
            trial.failure = f"a request failed ({type(error).__name__})"


def _order(model: BenchModel, launch: Launch, gpus: Sequence[Pool]) -> EngineOrder:
    part = Part(node="here", gpus=tuple(gpu.key for gpu in gpus), claims={})
    return EngineOrder(
        instance=f"selftest-{model.name}-{time.time_ns()}",
        spec=ModelSpec(source=str(model.path)),
        placement=Placement(model=model.name, launch=launch, parts=(part,)),
        files=ModelFiles(path=model.path, weights=(model.path,), shape=model.shape),
    )
