"""Requests that wait for a placement: prefetching for them, and sharing a full queue among keys."""

from placement.config.catalogue import Policy
from placement.protocol import orders
from placement.scheduler import commands as do
from placement.scheduler import events as on
from placement.scheduler.wait_queue import serve_waiters
from tests.placement.scheduler.rig import Rig, lean
from tests.support.machines import only


def test_a_model_that_waits_for_a_busy_one_is_prefetched_once():
    rig = Rig({"busy": lean(), "next": lean()})
    rig.ask("busy")
    rig.ready(running=1, phase_s=600.0, drain_s=20.0, service_s=20.0)
    rig.tick(60)
    rig.out = []
    rig.step(on.WaiterArrived(waiter=("g", 9), model="next"))
    for _ in range(3):
        rig.tick(0.1)
        rig.cluster.out = []
        serve_waiters(rig.cluster, ["next"])
        rig.out += rig.cluster.out
    actions = [sent.order.action for sent in only(do.SendOrder, rig.out)]
    assert rig.cluster.models["next"].wait.reason == "a pause in the use of busy"
    assert [order.placement.model for order in only(orders.Prefetch, actions)] == ["next"]
    assert not only(orders.Start, actions)


def test_a_full_queue_is_shared_out_among_keys():
    rig = Rig({"a": lean(), "b": lean()})
    rig.cluster.policy = Policy(max_queue=4)
    arrivals = [("a", "flood")] * 5 + [("b", "other")] * 3
    for number, (model, key) in enumerate(arrivals):
        rig.step(on.WaiterArrived(waiter=("g", number), model=model, key=key))
    denied = [(deny.waiter[1], deny.denial.code) for deny in only(do.Deny, rig.out)]
    assert denied == [(number, "queue_full") for number in (4, 3, 2, 7)]
    assert [len(model.waiters) for model in rig.cluster.models.values()] == [2, 2]
