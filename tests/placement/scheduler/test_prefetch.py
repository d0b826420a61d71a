"""The next model's weights are read while its victim is still answering."""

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
