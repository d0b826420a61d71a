"""Nodes that are still starting, or still waiting for their GPUs."""

from fit.snapshot import Pool
from fit.units import GiB
from placement.scheduler import commands as do
from placement.scheduler import events as on
from tests.placement.scheduler.rig import Rig, lean
from tests.support.machines import only


def test_a_missing_file_is_refused_only_once_no_node_is_awaited():
    rig = Rig({"m": lean()})
    rig.step(on.FleetChanged(drains={}, node_awaited=True))
    revision = rig.cluster.models["m"].revision
    rig.step(on.ModelInspected(node="n", model="m", revision=revision, result="no such file"))
    rig.step(on.WaiterArrived(waiter=("g", 1), model="m"))
    assert not only(do.Deny, rig.out)
    assert rig.cluster.models["m"].wait.reason == "a node that is starting"

    rig.step(on.FleetChanged(drains={}))
    assert only(do.Deny, rig.out)[0].denial.message == "no such file"


def test_a_request_that_lacks_room_is_placed_on_the_node_that_was_awaited():
    rig = Rig({"m": lean()}, ram_gib=2)
    rig.step(on.FleetChanged(drains={}, node_awaited=True))
    rig.step(on.WaiterArrived(waiter=("g", 1), model="m"))
    rig.tick()
    rig.join("worker")
    rig.tick(3.0)
    assert not only(do.Deny, rig.out)
    assert [i.placement.parts[0].node for i in rig.cluster.models["m"].instances()] == ["worker"]


def test_a_node_that_gains_a_gpu_is_no_longer_taken_for_a_cpu_node():
    rig = Rig({"m": lean()}, nodes=("n", "other"))
    rig.report("n", gpus=(Pool(key="GPU-1", total_bytes=24 * GiB, free_bytes=24 * GiB),))
    assert sorted(map(list, rig.cluster.kinds.values())) == [["n"], ["other"]]
    rig.step(on.NodeLeft(node="n"))
    assert list(rig.cluster.nodes) == ["other"]
