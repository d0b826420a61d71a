"""What each tick checks: every passing state's deadline, and memory that is running out."""

from fit.units import format_duration
from placement.config.catalogue import Policy
from placement.node import commands as do
from placement.node.lifecycle import RELEASE_POLL_S, Lifecycle
from placement.node.memory import CHANGING_GPU
from placement.protocol.failures import Cause, Failure
from placement.protocol.reports import (
    DRAINING,
    QUEUED,
    STOPPED,
    Phase,
)

PARK_TIMEOUT_S = 120.0
"""Beyond `PARK_TIMEOUT_FACTOR` times what the park was expected to take."""
PARK_TIMEOUT_FACTOR = 4


def expire(life: Lifecycle, policy: Policy, tick_s: float) -> None:
    # Progress is noticed, and its lack acted on, up to a tick late.
    stall_s = policy.stall_timeout - 2 * tick_s
    for instance in list(life.instances.values()):
        phase, requests = instance.phase, instance.requests
        limit_s = policy.load_timeout
        if phase is Phase.PARKING:
            limit_s = PARK_TIMEOUT_S + PARK_TIMEOUT_FACTOR * instance.placement.park_s
        silent_s = life.now - requests.progressed_at if requests.running else 0.0
        if silent_s >= stall_s:
            message = f"the engine made no progress for {format_duration(policy.stall_timeout)}"
            life.fail(instance, Failure(cause=Cause.STALLED, message=message))
        elif phase is Phase.DRAINING_TO_PARK and not requests.running:
            # It has drained, and waits for a neighbour's start, which has a deadline of its own.
            if life.age(instance) > policy.drain_timeout + limit_s:
                life.stop(instance, "its turn to park never came", planned=True)
        elif phase in DRAINING and life.age(instance) > policy.drain_timeout:
            message = "it had to give way, and its requests outlasted policy.drain_timeout"
            life.abort(instance, "drain_timeout", message)
            life.stop(instance, message)
        elif phase in CHANGING_GPU and life.age(instance) > limit_s:
            message = f"it was still {phase} after {format_duration(limit_s)}"
            life.fail(instance, Failure(cause=Cause.STALLED, message=message))
        elif phase in QUEUED and life.age(instance) > policy.drain_timeout + limit_s:
            life.withdraw(instance, "its room never came")
        for request in requests.overdue(life.now, policy.queue_timeout, policy.drain_timeout):
            if request in requests.waiting:  # Another's going may have let it in.
                message = (
                    f"A request to {instance.model} waited too long for {requests.waiting_for}."
                )
                life.out.append(do.Refuse(request=request, code="queue_timeout", message=message))
                life.out += requests.end(life.now, request, 0.0)


def shed(life: Lifecycle) -> None:
    """When a pool is running out, stop the idle instance that is missed least."""
    memory = life.memory
    for pool in (memory.sample.ram, *memory.sample.gpus):
        if memory.running_out(pool) and not life.in_phases(STOPPED | {Phase.PARKING}):
            for instance in memory.missed_least(pool.key):
                if not instance.in_use:
                    life.stop(instance, f"{pool.key} was running out", planned=True)
                    life.out.append(do.TickSoon(delay_s=RELEASE_POLL_S))
                    return
