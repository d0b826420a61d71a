"""Handles an instance's failure: a failed load is retried once, and then pauses grow longer."""

from dataclasses import asdict
from math import inf

from fit.launch import Measured
from fit.plan import Placement
from fit.snapshot import RAM
from placement.protocol.failures import Cause
from placement.protocol.reports import Ending, InstanceReport, Phase
from placement.scheduler.commands import Denial
from placement.scheduler.model import ModelState
from placement.scheduler.plan_search import setup_of
from placement.scheduler.state import SchedulerState
from placement.storage.measurements import UNMEASURED

OUT_OF_MEMORY = {Cause.OUT_OF_MEMORY, Cause.OOM_KILLED}
WORTH_A_RETRY = OUT_OF_MEMORY | {Cause.CRASHED, Cause.STALLED}
RAISE_FACTOR = 1.15
LONGEST_PAUSE_S = 60.0
FREE_CRASHES = 3
HEALTHY_AFTER_S = 10.0
"""An instance that answers a request, or is ready this long, resets its model's crash count."""


def handle_ending(
    cluster: SchedulerState, model: ModelState, ending: Ending, last: InstanceReport
) -> None:
    """Record an instance's unordered end, and decide when its model may be started again."""
    failure, node = ending.failure, last.placement.parts[0].node
    if failure is None:
        cluster.note(model.name, f"{model.name} was dropped while {ending.phase}: {ending.reason}.")
        return
    loading = ending.phase is Phase.STARTING
    verb = "did not load" if loading else f"failed while {ending.phase}"
    model.failure = f"{model.name} {verb}: {failure.message.rstrip('.')}. {failure.advice}".strip()
    cluster.note(model.name, model.failure)
    cluster.evicted.pop(model.name, None)
    if failure.learned and (ledger := cluster.nodes.get(node)):
        launch = last.placement.launch
        setup = setup_of(model, last.fingerprint, ledger, launch.engine)
        cluster.measurements.learn(setup, launch, failure.learned, UNMEASURED, bloated=False)
    if not loading:
        model.crashes += 1
        if model.crashes > FREE_CRASHES:
            model.not_before = cluster.now + _pause_s(model.crashes - FREE_CRASHES)
        model.failure_until = model.not_before
        return
    model.failed_loads += 1
    if (failure.learned or failure.cause in WORTH_A_RETRY) and model.failed_loads == 1:
        if failure.cause in OUT_OF_MEMORY and not failure.learned:
            model.raised[last.placement.launch] = _raised(last.placement)
    else:
        model.raised.clear()
        model.not_before = cluster.now + _pause_s(model.failed_loads)
        details = {"load_failure": {k: v for k, v in asdict(failure).items() if k != "learned"}}
        model.denial = Denial(code="load_failed", message=model.failure, details=details)
    # A lack of memory may pass. Other faults stay the model's problem until a start succeeds.
    model.failure_until = model.not_before if failure.cause in OUT_OF_MEMORY else inf


def _pause_s(failures: int) -> float:
    return min(2.0 ** min(failures - 1, 10), LONGEST_PAUSE_S)


def _raised(placement: Placement) -> Measured:
    """The footprint to assume when retrying a load that ran out of memory."""
    gpus = [part.claims[key] for part in placement.parts for key in part.gpus if key in part.claims]
    return Measured(
        gpu_bytes=tuple(int(claim * RAISE_FACTOR) for claim in gpus) or None,
        host_bytes=int(placement.parts[0].claims.get(RAM, 0) * RAISE_FACTOR),
    )
