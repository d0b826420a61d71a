"""One key cannot take the whole queue for placements."""

from placement.config.catalogue import Policy
from placement.scheduler import commands as do
from placement.scheduler import events as on
from tests.placement.scheduler.rig import Rig, lean
from tests.support.machines import only


def test_a_full_queue_is_shared_out_among_keys():
    rig = Rig({"a": lean(), "b": lean()})
    rig.cluster.policy = Policy(max_queue=4)
    arrivals = [("a", "flood")] * 5 + [("b", "other")] * 3
    for number, (model, key) in enumerate(arrivals):
        rig.step(on.WaiterArrived(waiter=("g", number), model=model, key=key))
    denied = [(deny.waiter[1], deny.denial.code) for deny in only(do.Deny, rig.out)]
    assert denied == [(number, "queue_full") for number in (4, 3, 2, 7)]
    assert [len(model.waiters) for model in rig.cluster.models.values()] == [2, 2]
