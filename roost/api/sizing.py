"""`roost.size`: checks its options, and runs the search in local processes or on a Ray cluster."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import loky  # type: ignore[import-untyped]
from tqdm import tqdm

import fit
from placement.config.catalogue import Catalogue
from placement.config.quantities import parse_duration
from placement.config.yaml_file import label_of, load_record
from placement.errors import InputError, RoostError
from placement.simulator import workloads
from placement.simulator.experiment import setting_of
from placement.simulator.results import assumptions
from placement.simulator.traces.trace import Trace, TraceLike, load_trace
from placement.sizing import report
from placement.sizing.candidates import LISTED, Machines, candidates_of, catalogues_of
from placement.sizing.runs import LatencyTarget, SizingJob, SizingRun, run
from placement.sizing.search import RunAll, search
from placement.sizing.traffic import per_second, resampled, usual_repeats
from roost.api import html
from roost.api.snapshots import Config, Snapshot

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


WARM_UP_S = 600.0
MAX_REPEATS = 100
MAX_REQUESTS = 1_000_000

Submit = Callable[[SizingJob], Future[SizingRun]]


@dataclass(frozen=True, repr=False)
class Sizing:
    """True in a condition if a candidate meets the target."""

    json: dict[str, Any]
    """As `roost size --json` prints it."""
    understood: Sequence[str]
    """The traffic, in sentences."""

    @property
    def winner(self) -> dict[str, Any] | None:
        return dict(self.json["winner"]) if self.json["winner"] else None

    @property
    def message(self) -> str:
        return report.headline(self.json)

    def __bool__(self) -> bool:
        return self.winner is not None

    def to_frame(self) -> "pd.DataFrame":
        """A row for each candidate, cheapest first."""
        import pandas as pd

        return pd.DataFrame(self.json["candidates"]).set_index("label")

    def models(self) -> "pd.DataFrame":
        """A row for each model on the winner, or else on the nearest candidate."""
        import pandas as pd

        return pd.DataFrame(self.json["models"]).set_index("model")

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Each candidate's latency against its price."""
        from roost.api.plots import draw_costs

        return draw_costs(self.json, ax)

    def __repr__(self) -> str:
        return f"<Sizing: {self.message}>"

    def _repr_html_(self) -> str:
        answer = self.json
        return html.card(
            html.headline("Simulated", self.message),
            html.note(" ".join(report.limits(answer))),
            html.table(*report.changes_table(answer)),
            html.folded("Every candidate", html.table(*report.candidates_table(answer))),
            html.folded("Each model", html.table(*report.models_table(answer))),
            html.folded("The traffic", *map(html.note, self.understood)),
            html.folded("Assumed", *map(html.note, answer["assumptions"])),
        )


def size(
    config: Config,
    machines: Mapping[str, Any] | Sequence[Mapping[str, Any]] | Path | str,
    trace: "TraceLike | None" = None,
    *,
    target: str | float,
    rate: str | float | None = None,
    requests: int = 3000,
    tokens: tuple[int, int] = (workloads.CHAT.input_tokens, workloads.CHAT.output_tokens),
    percentile: float = 95,
    whole_answer: bool = False,
    weights: Sequence[str] = (LISTED,),
    repeats: int | None = None,
    thorough: bool = False,
    seed: int = 0,
    by_rank: bool = False,
    measured: Snapshot | fit.Snapshot | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    progress: bool | None = None,
) -> Sizing:
    """The cheapest of `machines` that keeps the percentile within `target` in every repeat.

    The traffic is a `trace`, or else `requests` at a `rate` with mean `tokens` in and out.
    """
    for name, value, least, most in (
        ("percentile", percentile, 1, 100),
        ("repeats", 1 if repeats is None else repeats, 1, MAX_REPEATS),
        ("requests", requests, 10, MAX_REQUESTS),
        ("workers", 1 if workers is None else workers, 1, 1000),
        *(("tokens", count, 1, 10_000_000) for count in tokens),
    ):
        if not least <= value <= most:
            raise InputError(f"{name}: {value} is out of range; give {least} to {most:,}")
    try:
        target_s = parse_duration(target)
    except ValueError as error:
        raise InputError(f"target: {error}") from None
    if not target_s:
        raise InputError("target: no request takes no time; give one like 5s")
    if (trace is None) == (rate is None):
        raise InputError("give the traffic as either a trace or a rate, such as 400/h")

    catalogue = load_record(config, Catalogue)
    weights = weights.split(",") if isinstance(weights, str) else weights or [LISTED]
    catalogues = catalogues_of(catalogue, [each.strip() for each in weights])
    if not isinstance(machines, Path | str | Mapping):
        machines = {"machines": machines}
    offers = load_record(machines, Machines)
    real = fit.Snapshot(nodes=measured.nodes) if measured else None
    candidates = candidates_of(offers, list(catalogues), label_of(machines, "machines"), real)
    any_nodes = fit.Snapshot(nodes=candidates[0].nodes)
    settings = {name: setting_of(each, any_nodes) for name, each in catalogues.items()}

    given = None if trace is None else load_trace(trace).for_models(catalogue, seed, by_rank)
    repeats = repeats or usual_repeats(len(given.rows) if given else requests)
    if given is None:
        names, per_s = list(catalogue.models), per_second(rate or 0)
        lengths = workloads.Lengths(*tokens)
        variations = [
            workloads.skewed(names, requests, per_s, lengths=lengths, seed=seed + repeat)
            for repeat in range(repeats)
        ]
        made_up = "Arrivals are random, and the k-th model is asked for in proportion to 1/k."
        traffic = Trace(variations[0], notes=(made_up,))
    else:
        traffic = given
        variations = [list(traffic.rows)]
        variations += [resampled(traffic.rows, seed + repeat) for repeat in range(1, repeats)]
    goal = LatencyTarget(target_s, percentile, whole_answer, min(WARM_UP_S, traffic.span_s / 5))

    with _workers(workers, ray_address, progress) as (run_all, at_once):
        found = search(candidates, settings, variations, goal, run_all, at_once, thorough)
    answer = report.as_json(found, goal, repeats)
    answer |= {"trace": traffic.summary(), "assumptions": assumptions()}
    return Sizing(answer, traffic.describe())


@contextmanager
def _workers(
    count: int | None, ray_address: str | None, progress: bool | None
) -> Iterator[tuple[RunAll, int]]:
    """Yields a function that runs jobs, and how many it runs at once."""
    with ExitStack() as stack:
        if ray_address:
            submit, cores = stack.enter_context(_on_ray(ray_address))
        else:
            cores = count or loky.cpu_count()
            pool = loky.ProcessPoolExecutor(cores)
            stack.callback(pool.shutdown, kill_workers=True)
            submit = partial(pool.submit, run)
        hidden = None if progress is None else not progress
        bar = stack.enter_context(tqdm(desc="Simulating", unit="run", total=0, disable=hidden))

        def run_all(jobs: Sequence[SizingJob]) -> list[SizingRun]:
            bar.total = bar.n + len(jobs)
            futures = list(map(submit, jobs))
            for _ in as_completed(futures):
                bar.update()
            return [future.result() for future in futures]

        yield run_all, count or cores


@contextmanager
def _on_ray(address: str) -> Iterator[tuple[Submit, int]]:
    """Run jobs as Ray tasks. If this process has already joined a cluster, that one is used."""
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            if address == "local":
                raise RoostError("name a running Ray cluster, as HOST:PORT or auto")
            try:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                raise RoostError(f"cannot join the Ray cluster at {address}: {error}") from None
            stack.callback(ray.shutdown)
        if not (cores := int(ray.available_resources().get("CPU", 0))):
            raise RoostError(f"the Ray cluster at {address} has no CPU free")
        remote = ray.remote(run)
        yield (lambda job: remote.remote(job).future()), cores
