"""Published speeds of llama.cpp and vLLM, and what Roost's model predicts for each."""

import csv
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from fit import speed
from fit.cards import NAMED_GPUS, TFLOPS, Card
from fit.engines import DESCRIPTIONS
from fit.gpu_pace import Efficiency
from fit.launch import Engine, Launch
from fit.shape import ModelShape
from fit.units import GB, GiB
from placement.hardware.named_models import NAMED_MODELS, named_shapes
from placement.headers import shape_as_gguf

TOLERANCES = {"decode": 0.25, "prefill": 0.40}
CARDS = {
    **NAMED_GPUS,
    "Quadro RTX 5000": Card(16 * GiB, 448 * GB, 89 * TFLOPS, 11.2 * TFLOPS, pcie=3),
    "RTX 2080": Card(8 * GiB, 448 * GB, 40 * TFLOPS, 10.1 * TFLOPS, pcie=3),
}
LLAMA_2_7B = {
    **NAMED_MODELS["llama-3.1-8b"],
    "num_key_value_heads": 32,
    "intermediate_size": 11008,
    "vocab_size": 32000,
}


class Figure(NamedTuple):
    source: str
    setup: tuple[str, ...]
    """The engine, the card, how many of it, the model and its weights."""
    shape: ModelShape
    launch: Launch
    machine: speed.Machine
    measure: str
    tokens: int
    depth: int
    batch: int
    tokens_per_s: float

    def predicted(self, fitted: Efficiency | None = None) -> float:
        pace = speed.pace(self.shape, self.launch, self.machine, fitted)
        if self.measure == "prefill":
            return self.tokens / pace.prefill_s(self.tokens, self.depth)
        return self.batch / pace.decode_step_s(self.batch, self.batch * self.depth)

    @property
    def ratio(self) -> float:
        """The predicted speed over the published one."""
        return self.predicted() / self.tokens_per_s

    @property
    def is_met(self) -> bool:
        return abs(self.ratio - 1) <= TOLERANCES[self.measure]


@cache
def split() -> tuple[list[Figure], list[Figure]]:
    """The figures to fit to, and those kept out of the fit.

    All the figures of one setup stay together. The setups are ordered by the SHA-256 of their
    names, and the first third is kept out.
    """
    with Path(__file__).with_name("figures.csv").open(encoding="utf-8") as file:
        figures = [_figure(row) for row in csv.DictReader(file)]
    setups = sorted({f.setup for f in figures}, key=lambda s: sha256(" ".join(s).encode()).digest())
    kept_out = set(setups[: round(len(setups) / 3)])
    return (
        [figure for figure in figures if figure.setup not in kept_out],
        [figure for figure in figures if figure.setup in kept_out],
    )


def _figure(row: dict[str, str]) -> Figure:
    engine, gpus = Engine(row["engine"]), int(row["gpus"])
    if row["model"] == "llama-2-7b":
        shape = shape_as_gguf(LLAMA_2_7B, row["weights"])
    else:
        shape = named_shapes(row["model"], row["weights"])[engine]
    description = DESCRIPTIONS[engine]
    launch = Launch(
        engine=engine,
        context=4096,
        ubatch=int(row["ubatch"] or 512),
        gpu_layers=(description.all_layers(shape),),
        cpu_moe=int(row["cpu_moe"] or 0),
        tensor_parallel=gpus if description.tensor_parallel else 1,
    )
    ram_bytes_s = float(row["ram_gb_s"] or 0) * GB or speed.DEFAULT_RAM_BYTES_S
    tokens, batch, value = int(row["tokens"] or 0), int(row["batch"]), float(row["value"])
    return Figure(
        source=row["source"],
        setup=tuple(row[key] for key in ("engine", "gpu", "gpus", "model", "weights")),
        shape=shape,
        launch=launch,
        machine=speed.Machine(CARDS[row["gpu"]], ram_bytes_s, cores=16),
        measure=row["measure"],
        tokens=tokens,
        depth=int(row["depth"]),
        batch=batch,
        tokens_per_s=value if row["unit"] == "tok/s" else (tokens or batch) * 1000 / value,
    )
