"""Runs simulations side by side, in local processes or on a Ray cluster, with a progress bar."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import ExitStack, contextmanager
from functools import partial

import loky  # type: ignore[import-untyped]
from tqdm import tqdm

from placement.errors import RoostError
from placement.sizing.runs import SizingJob, SizingRun, run
from placement.sizing.search import RunAll

Submit = Callable[[SizingJob], Future[SizingRun]]


@contextmanager
def workers(
    count: int | None, ray_address: str | None, progress: bool | None
) -> Iterator[tuple[RunAll, int]]:
    """A way to run jobs, and how many it runs at once. By default a terminal gets the bar."""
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
    """A process that has already joined a cluster stays on that one."""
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
