"""Generators of synthetic traces. The same arguments always give the same rows, in time order."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle, islice
from math import log
from random import Random
from typing import NamedTuple

from placement.simulator.requests import Arrival


class Lengths(NamedTuple):
    """Mean token counts. Each is log-normal, and cut off at four times its mean."""

    input_tokens: int = 256
    output_tokens: int = 200
    spread: float = 0.7

    def draw(self, random: Random) -> tuple[int, int]:
        def around(mean: int) -> int:
            drawn = random.lognormvariate(log(mean) - self.spread**2 / 2, self.spread)
            return max(1, min(round(drawn), 4 * mean))

        return around(self.input_tokens), around(self.output_tokens)


CHAT = Lengths()
SHORT = Lengths(17, 12, 0.25)
"""For small models on a CPU."""


def skewed(
    models: Sequence[str],
    requests: int,
    per_s: float,
    *,
    skew: float = 1.0,
    shift_every_s: float | None = None,
    lengths: Lengths = CHAT,
    seed: int = 0,
) -> list[Arrival]:
    """Poisson arrivals. The k-th model is asked for in proportion to 1 / k ** skew.

    With `shift_every_s` the models draw new ranks that often.
    """
    random, ranked = Random(seed), list(models)
    weights, rows, period = zipf(len(models), skew), [], 0.0
    for time_s in islice(_poisson(random, per_s), requests):
        if shift_every_s and time_s // shift_every_s > period:
            period = time_s // shift_every_s
            random.shuffle(ranked)
        [model] = random.choices(ranked, cum_weights=weights)
        rows.append(Arrival(time_s, model, *lengths.draw(random)))
    return rows


def agent_bursts(
    models: Sequence[str],
    requests: int,
    per_s: float,
    *,
    models_per_agent: tuple[int, int] = (3, 4),
    rounds: int = 3,
    gap_s: float = 0.03,
    lengths: Lengths = CHAT,
    seed: int = 0,
) -> list[Arrival]:
    """Agents arrive at random. Each calls a few models in order, `gap_s` apart, for some rounds."""
    random = Random(seed)
    rows: list[Arrival] = []
    least, most = (min(count, len(models)) for count in models_per_agent)
    for start_s in _poisson(random, per_s / (rounds * (least + most) / 2)):
        if len(rows) >= requests:
            break
        called = random.sample(list(models), random.randint(least, most)) * rounds
        rows += [
            Arrival(start_s + at * gap_s, model, *lengths.draw(random))
            for at, model in enumerate(called)
        ]
    return sorted(rows[:requests])


def hot_and_scan(
    models: Sequence[str],
    requests: int,
    per_s: float,
    *,
    hot_share: float = 2 / 3,
    lengths: Lengths = CHAT,
    seed: int = 0,
) -> list[Arrival]:
    """Poisson arrivals. The first model takes `hot_share`, and the others rotate."""
    random, scan = Random(seed), cycle(models[1:] or models)
    return [
        Arrival(at, models[0] if random.random() < hot_share else next(scan), *lengths.draw(random))
        for at in islice(_poisson(random, per_s), requests)
    ]


def conversations(
    models: Sequence[str],
    requests: int,
    per_s: float,
    *,
    turns: int = 5,
    prefix_tokens: int = 1000,
    think_s: float = 15.0,
    skew: float = 1.0,
    lengths: Lengths = CHAT,
    seed: int = 0,
) -> list[Arrival]:
    """Each conversation keeps to one model. A turn's prompt holds all that was said before it."""
    random, weights = Random(seed), zipf(len(models), skew)
    rows: list[Arrival] = []
    for number, time_s in enumerate(_poisson(random, per_s / turns)):
        if len(rows) >= requests:
            break
        [model] = random.choices(models, cum_weights=weights)
        said_tokens = prefix_tokens
        for _ in range(turns):
            asked, answered = lengths.draw(random)
            rows.append(Arrival(time_s, model, said_tokens + asked, answered, f"c{number}"))
            said_tokens += asked + answered
            time_s += think_s * random.uniform(0.5, 1.5)
    return sorted(rows[:requests])


def zipf(count: int, skew: float = 1.0) -> list[float]:
    """Cumulative weights, in which the k-th item has 1 / k ** skew."""
    return list(accumulate(1 / rank**skew for rank in range(1, count + 1)))


def _poisson(random: Random, per_s: float) -> Iterator[float]:
    time_s = 0.0
    while True:
        yield time_s
        time_s += random.expovariate(per_s)
