"""Roost's GPU speeds against published results: `python -m benchmarks.published_speeds [--fit]`.

It prints the tables of docs/results/speeds.md. With `--fit` it prints new figures for
`fit.gpu_pace.FITTED` instead, from the two thirds of the results that are not kept out.
"""

import sys
from collections.abc import Iterator
from itertools import groupby, product
from statistics import median

from benchmarks.published_speeds.figures import TOLERANCES, Figure, split
from benchmarks.published_speeds.fitting import fitted_to
from fit.engines import DESCRIPTIONS
from fit.launch import Engine

ENGINES = (Engine.LLAMA_CPP, Engine.VLLM)


def totals() -> Iterator[str]:
    yield "| Engine | Measure | Kept out: met | Median error | Worst ratio | Fitted: met |"
    yield "| --- | --- | --- | --- | --- | --- |"
    for measure, engines in product(TOLERANCES, [*((e,) for e in ENGINES), ENGINES]):
        fitted, kept_out = (
            [f for f in part if f.measure == measure and f.launch.engine in engines]
            for part in split()
        )
        error = median(abs(figure.ratio - 1) for figure in kept_out)
        worst = max((figure.ratio for figure in kept_out), key=lambda r: max(r, 1 / r))
        yield (
            f"| {engines[0] if len(engines) == 1 else 'Both'} | {measure} | {_share(kept_out)} "
            f"| {error:.0%} | {worst:.2f} | {_share(fitted)} |"
        )


def kept_out() -> Iterator[str]:
    yield "| Engine | GPU | Model | Source | Prefill | Decode |"
    yield "| --- | --- | --- | --- | --- | --- |"
    figures = sorted(split()[1], key=lambda figure: figure.setup)
    for (engine, gpu, count, model, weights), group in groupby(figures, lambda f: f.setup):
        rows = list(group)
        cells = ["; ".join(_cell(f) for f in rows if f.measure == m) for m in ("prefill", "decode")]
        gpus = gpu if count == "1" else f"{count} x {gpu}"
        sources = ", ".join(dict.fromkeys(row.source for row in rows))
        yield f"| {' | '.join([engine, gpus, f'{model} {weights}'.strip(), sources, *cells])} |"


def _share(figures: list[Figure]) -> str:
    met = sum(figure.is_met for figure in figures)
    return f"{met} of {len(figures)} ({met / len(figures):.0%})"


def _cell(figure: Figure) -> str:
    settings = {
        "p": figure.tokens,
        "d": figure.depth * (figure.depth > 2048),
        "b": figure.batch * (figure.batch > 1),
        "moe": figure.launch.cpu_moe,
    }
    label = " ".join(f"{name}{value}" for name, value in settings.items() if value)
    ratio = f"{figure.ratio:.2f}" if figure.is_met else f"**{figure.ratio:.2f}**"
    return f"{label + ': ' if label else ''}{figure.tokens_per_s:,.0f} ({ratio})"


if __name__ == "__main__":
    if "--fit" in sys.argv:
        for engine in ENGINES:
            fitted = fitted_to([figure for figure in split()[0] if figure.launch.engine is engine])
            print(f'"{DESCRIPTIONS[engine].file_format}": {fitted},')
    else:
        print(*totals(), "", *kept_out(), sep="\n")
