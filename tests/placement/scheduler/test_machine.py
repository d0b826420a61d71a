"""The scheduler alone: events in, commands out."""

from dataclasses import replace

import pytest

from placement.config.catalogue import Catalogue
from placement.hardware.named_models import hypothetical_inspection
from placement.protocol import orders
from placement.protocol.failures import Cause, Failure
from placement.protocol.reports import Ending, InstanceReport, NodeReport, Phase
from placement.scheduler import commands as do
from placement.scheduler import events as on
from placement.scheduler.machine import Scheduler
from placement.scheduler.model import revision_of
from placement.scheduler.status import status
from placement.scheduler.tuning import Tuning
from tests.support.hypothetical import large, small
from tests.support.machines import ENGINES, gib, gpu, only, placement, ram

CATALOGUE = Catalogue.model_validate(
    {"models": {"a": large(), "b": large(), "c": large(), "s": small(), "t": small()}}
)


def instance(model, size=21, phase=Phase.READY, **keys):
    return InstanceReport(
        id=model,
        placement=placement(model, size),
        phase=phase,
        revision=revision_of(CATALOGUE.models[model]),
        claims=gib(gpu=size),
        seen=gib(gpu=size),
        **{"phase_s": 1000.0} | keys,
    )


class Rig:
    """One node with a 24 GiB card, whose reports the test writes."""

    def __init__(self, *instances, inspected=True, **options):
        self.scheduler = Scheduler(CATALOGUE, epoch=100, **options)
        self.now = 0.0
        self.orders = []
        self.reports = self.waiters = 0
        self.instances = instances
        self.report()
        self.report()
        for model in CATALOGUE.models if inspected else ():
            self.inspected(model)

    def step(self, event):
        commands = self.scheduler.step(self.now, event)
        self.orders += [command.order for command in only(do.SendOrder, commands)]
        return commands

    def report(self, *instances, **changes):
        """It acknowledges every order so far, and repeats the last instances if given none."""
        self.instances = instances or self.instances
        self.reports += 1
        taken = sum(sum(i.seen.values()) for i in self.instances) / 2**30
        self.last = NodeReport(
            node="n",
            boot=1,
            number=self.reports,
            epoch=self.orders[-1].epoch if self.orders else 0,
            acknowledged=self.orders[-1].number if self.orders else 0,
            ram=ram(),
            gpus=(gpu(24 - taken),),
            engines=ENGINES,
            instances=self.instances,
        )
        return self.step(on.NodeReported(report=replace(self.last, **changes)))

    def inspected(self, model, result=None):
        spec = CATALOGUE.models[model]
        result = result or hypothetical_inspection(spec)
        return self.step(
            on.ModelInspected(node="n", model=model, revision=revision_of(spec), result=result)
        )

    def ask(self, model, **keys):
        self.waiters += 1
        return self.step(on.WaiterArrived(waiter=("g", self.waiters), model=model, **keys))

    def tick(self, after_s=1.0):
        self.now += after_s
        return self.step(on.Ticked())


def actions(commands, kind=object):
    return only(kind, [command.order.action for command in only(do.SendOrder, commands)])


def victims(commands):
    return [victim.id for start in actions(commands, orders.Start) for victim in start.victims]


def test_many_waiters_bring_one_start_and_are_granted_together():
    rig = Rig()
    [start] = actions(rig.ask("a"))
    assert rig.ask("a") == []
    commands = rig.report(replace(instance("a"), id=start.instance))
    assert [grant.waiter for grant in only(do.Grant, commands)] == [("g", 1), ("g", 2)]
    assert only(do.PublishRoutes, commands)[0].routes[0].instance == start.instance


def test_two_plans_cannot_spend_the_same_bytes_or_victim():
    rig = Rig(instance("a"))
    assert victims(rig.ask("b")) == ["a"]
    assert actions(rig.ask("c"), orders.Start) == []


def test_a_victims_route_is_withdrawn_in_the_step_that_chooses_it():
    rig = Rig(instance("a"))
    assert do.PublishRoutes(model="a", routes=()) in rig.ask("b")
    assert only(do.Grant, rig.ask("a")) == []


def test_nothing_is_evicted_on_a_stale_report():
    rig = Rig(instance("a"))
    rig.now = 0.9
    assert actions(rig.ask("b")) == [orders.Probe()]
    assert victims(rig.report()) == ["a"]


def test_a_model_is_not_evicted_before_its_waiters_arrive():
    rig = Rig(instance("a", phase=Phase.STARTING))
    rig.ask("a")
    rig.ask("b")
    commands = rig.report(instance("a", phase_s=0.0))
    assert only(do.Grant, commands) and victims(commands) == []
    assert victims(rig.report(instance("a", arrived=1))) == ["a"]


def test_a_lease_ends_even_if_its_waiter_never_comes():
    rig = Rig(instance("a"))
    rig.ask("a")
    assert victims(rig.ask("b")) == []
    rig.now = 2.0
    assert victims(rig.report()) == ["a"]


def test_a_busy_model_keeps_its_time_slice_and_an_alarm_marks_its_end():
    rig = Rig(instance("a", running=1, phase_s=0.5, drain_s=1.0), tuning=Tuning(patience=0))
    commands = rig.ask("b")
    assert victims(commands) == []
    [alarm] = only(do.SetAlarm, commands)
    rig.now = alarm.at
    rig.report(instance("a", running=1, phase_s=0.5 + alarm.at, drain_s=1.0))
    assert victims(rig.step(on.AlarmRang())) == ["a"]


def test_a_few_waiters_let_a_busy_model_finish_and_many_drain_it():
    busy = instance("a", running=1, drain_s=3.0)
    rig = Rig(busy)
    assert victims(rig.ask("b")) == []
    assert victims(rig.report(instance("a"))) == ["a"]
    rig = Rig(busy)
    assert victims([command for _ in range(30) for command in rig.ask("b")]) == ["a"]


def test_a_model_with_more_waiters_goes_first_until_another_has_waited_long():
    for waited_s, first in ((1.0, "c"), (61.0, "b")):
        rig = Rig(instance("a", phase=Phase.STARTING))
        rig.scheduler.cluster.start_s = 5.0
        rig.ask("b", waited_s=waited_s)
        for _ in range(9):
            rig.ask("c")
        [start] = actions(rig.report(instance("a")), orders.Start)
        assert start.placement.model == first


def test_traffic_that_bypasses_the_scheduler_still_makes_a_model_hot():
    rig = Rig(instance("s", 10), instance("t", 10))
    rig.report(instance("s", 10, arrived=500, idle_s=2.0), instance("t", 10, arrived=1))
    rig.scheduler.cluster.models["a"].spec = CATALOGUE.models["s"]
    inspection = hypothetical_inspection(CATALOGUE.models["s"])
    rig.inspected("a", inspection)
    assert victims(rig.ask("a")) == ["t"]


def test_an_instance_that_turned_a_request_away_is_doubted_until_the_node_answers():
    rig = Rig(instance("a"))
    commands = rig.ask("a", missed="a")
    assert actions(commands) == [orders.Probe()] and not only(do.Grant, commands)
    assert only(do.Grant, rig.report())


def test_nothing_is_evicted_for_a_download():
    rig = Rig(instance("a"))
    inspection = hypothetical_inspection(CATALOGUE.models["b"])
    rig.inspected("b", replace(inspection, on_disk=frozenset()))
    assert actions(rig.ask("b")) == [orders.Inspect(model="b", fetch_for="llama.cpp")]
    assert "fetching" in status(rig.scheduler.cluster, 0.0)["queue"][0]["waiting_for"]
    assert victims(rig.inspected("b")) == ["a"]


def test_a_model_is_inspected_when_first_wanted_and_again_after_a_failure():
    rig = Rig(inspected=False)
    assert actions(rig.ask("a")) == [orders.Inspect(model="a")]
    [deny] = only(do.Deny, rig.inspected("a", "a: no such file"))
    assert (deny.denial.code, deny.denial.message) == ("load_failed", "a: no such file")
    assert only(do.Deny, rig.ask("a"))
    rig.tick(3)
    assert actions(rig.ask("a")) == [orders.Inspect(model="a")]


def fail(rig, start, cause):
    failure = Failure(cause=cause, message="it failed")
    ending = Ending(
        instance=start.instance, model="s", phase=Phase.STARTING, reason="", failure=failure
    )
    return rig.report(endings=(ending,))


def test_a_load_that_runs_out_of_memory_is_tried_once_more_with_a_higher_claim():
    rig = Rig()
    [first] = actions(rig.ask("s"))
    commands = fail(rig, first, Cause.OUT_OF_MEMORY) + rig.inspected("s")
    [second] = actions(commands, orders.Start)
    claims = [sum(start.placement.parts[0].claims.values()) for start in (first, second)]
    assert claims[1] > 1.1 * claims[0]
    [deny] = only(do.Deny, fail(rig, second, Cause.OUT_OF_MEMORY))
    assert deny.denial.code == "load_failed" and deny.denial.retry_after_s > 0
    assert actions(rig.ask("s")) == []


def test_an_order_is_repeated_until_it_is_acknowledged():
    rig = Rig()
    [sent] = only(do.SendOrder, rig.ask("a"))
    assert only(do.SendOrder, rig.tick()) == [sent]
    rig.report(replace(instance("a", phase=Phase.STARTING), id=sent.order.action.instance))
    assert only(do.SendOrder, rig.tick()) == []


def test_a_silent_node_is_forgotten_and_a_late_report_does_not_bring_it_back():
    rig = Rig(instance("a"))
    commands = [command for _ in range(7) for command in rig.tick()]
    assert do.PublishRoutes(model="a", routes=()) in commands
    assert do.ForgetNode(node="n") in commands
    assert rig.step(on.NodeReported(report=rig.last)) == []
    assert only(do.PublishRoutes, rig.report())[0].routes


def test_a_scheduler_that_takes_over_routes_at_once_and_plans_only_later():
    rig = Rig(instance("s", 6), plan_from=2.0)
    assert only(do.Grant, rig.ask("s"))
    assert actions(rig.ask("t")) == []
    rig.now = 2.0
    assert actions(rig.report() + rig.tick(0), orders.Start)


@pytest.mark.parametrize(("phase", "denied"), [(Phase.START_QUEUED, True), (Phase.STARTING, False)])
def test_a_waiter_times_out_unless_its_load_is_under_way(phase, denied):
    rig = Rig(instance("a", phase=phase))
    rig.ask("a", waited_s=119.5)
    assert [deny.denial.code for deny in only(do.Deny, rig.tick())] == ["queue_timeout"] * denied


def test_a_waiter_that_leaves_is_not_answered():
    rig = Rig(instance("a", phase=Phase.STARTING))
    rig.ask("a")
    rig.step(on.WaiterLeft(waiter=("g", 1), model="a"))
    assert only(do.Grant, rig.report(instance("a"))) == []
    assert status(rig.scheduler.cluster, 0.0)["queue"] == []
