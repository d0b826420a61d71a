"""The node as the authority on its memory: events in, commands out."""

from dataclasses import replace

from fit.plan import Victim
from fit.units import GiB
from placement.config.catalogue import Catalogue, ModelSpec, Policy
from placement.node import events as on
from placement.node.commands import KillEngine, ParkEngine, StartEngine, WakeEngine
from placement.protocol import orders
from placement.protocol.failures import Cause
from tests.support.machines import GPU, gib, placement

PARKED = gib(gpu=1, ram=15)


def start_of(id, size, **keys):
    return StartEngine(instance=id, placement=placement(id, size, **keys))


def room(rig):
    return rig.node.memory.room(rig.node.memory.sample.gpus[0]) / GiB


def test_room_is_free_memory_less_what_claims_have_yet_to_take(rig):
    rig.foreign = 6
    assert rig.start("a", 10) == [start_of("a", 10)]
    rig.held["a"] = 4
    rig.tick()
    assert room(rig) == 8


def test_without_figures_for_processes_a_load_is_credited_the_rise_up_to_its_claim(rig):
    rig.attributes, rig.foreign = False, 6
    rig.start("a", 10)
    rig.held["a"] = 4
    rig.tick()
    assert room(rig) == 8
    rig.foreign = 9
    rig.loaded("a", 10)
    assert rig.report.instances[0].seen == gib(gpu=10) and room(rig) == 5


def test_a_start_that_a_fresh_sample_has_no_room_for_is_turned_down(rig):
    rig.foreign = 15
    assert rig.start("a", 10) == []
    assert rig.phases() == {} and "room for 9.00 GiB" in rig.report.endings[0].reason


def test_nothing_starts_on_unknown_memory(rig):
    rig.foreign = None
    assert rig.start("a", 1) == []
    assert "unknown" in rig.report.endings[0].reason


def test_two_starts_cannot_spend_the_same_bytes(rig):
    rig.start("a", 14)
    assert rig.start("b", 14) == [] and list(rig.phases()) == ["a"]


def test_a_gpu_takes_one_start_at_a_time(rig):
    rig.start("a", 8)
    assert rig.start("b", 8) == []
    assert rig.loaded("a", 8) == [start_of("b", 8)]


def test_an_objection_comes_before_any_eviction(rig):
    rig.running("a", 20)
    victims = (Victim(id="a", model="a", park=False),)
    start = orders.Start(instance="b", placement=placement("b", 20), victims=victims)
    assert rig.order(start, objection="its files changed") == []
    assert rig.phases() == {"a": "ready"}


def test_exit_is_not_release(rig):
    rig.running("a", 20)
    assert rig.start("b", 20, stop=["a"]) == [KillEngine(instance="a")]
    rig.foreign = 20
    assert rig.exited("a") == [] and rig.tick() == []
    assert rig.report.instances[0].claims == gib(gpu=20)
    rig.foreign = 0
    assert rig.tick() == [start_of("b", 20)]


def test_a_neighbours_load_does_not_hide_a_release(rig):
    rig.running("a", 10)
    rig.start("b", 12)
    rig.order(orders.Evict(victims=(Victim(id="a", model="a", park=False),)))
    rig.held["b"] = 11
    rig.exited("a")
    assert rig.phases() == {"b": "starting"}


def test_memory_that_never_comes_back_counts_as_another_programs(rig):
    rig.running("a", 20)
    rig.start("b", 20, stop=["a"])
    rig.foreign = 20
    rig.exited("a")
    assert rig.tick(6) == [] and rig.phases() == {}


def test_a_small_model_cannot_take_the_room_cleared_for_a_large_one(rig):
    for id in "abc":
        rig.running(id, 8)
    rig.arrive("b", 1)
    rig.arrive("c", 2)
    rig.start("large", 16, stop=["a", "b"])
    rig.exited("a")
    assert rig.start("small", 8, stop=["c"]) == []
    rig.end("b", 1)
    assert rig.exited("b") == [start_of("large", 16)]


def test_a_later_model_passes_if_it_leaves_the_held_room_alone(rig):
    rig.running("busy", 16)
    rig.running("idle", 8)
    rig.arrive("busy", 1)
    rig.start("large", 16, stop=["busy"])
    rig.start("small", 8, stop=["idle"])
    assert rig.exited("idle") == [start_of("small", 8)]


def parked(rig, id, leaves):
    rig.held[id] = leaves
    return rig.step(on.EngineParked(instance=id, sample=rig.sample()))


def test_a_parked_instance_claims_what_it_was_measured_to_keep(rig):
    rig.running("a", 20, parked=PARKED)
    assert rig.start("b", 20, park=["a"]) == [ParkEngine(instance="a")]
    assert parked(rig, "a", 2) == [start_of("b", 20)]
    assert 2 * GiB <= rig.report.instances[0].claims[GPU] < 2.01 * GiB


def test_parking_that_frees_too_little_is_followed_by_a_stop(rig):
    rig.running("a", 20, parked=PARKED)
    rig.start("b", 20, park=["a"])
    assert parked(rig, "a", 16) == [KillEngine(instance="a")]
    assert rig.exited("a") == [start_of("b", 20)]


def test_an_instance_with_no_ram_to_park_in_is_stopped(rig):
    rig.running("a", 20, parked=gib(gpu=1, ram=61))
    assert rig.start("b", 20, park=["a"]) == [KillEngine(instance="a")]


def test_a_wake_overlaps_a_start_only_if_the_driver_tells_their_bytes_apart(rig):
    rig.running("a", 10, parked=PARKED)
    rig.start("b", 10, park=["a"])
    parked(rig, "a", 1)
    rig.attributes = False
    assert rig.order(orders.Wake(instance="a")) == []
    rig.attributes = True
    assert rig.tick() == [WakeEngine(instance="a")]


def test_a_park_waits_out_a_neighbours_long_start_and_is_timed_without_it(rig):
    rig.running("a", 10, parked=PARKED)
    rig.start("slow", 10)
    rig.attributes = False  # Otherwise the two could overlap.
    assert rig.start("b", 10, park=["a"]) == []
    assert rig.tick(300) == []
    assert rig.loaded("slow", 10) == [ParkEngine(instance="a")]
    rig.tick(8)
    rig.attributes = True
    assert parked(rig, "a", 1) == [start_of("b", 10)]
    assert rig.report.instances[0].measured.park_s < 9


def test_on_unified_memory_what_it_holds_on_the_gpu_is_not_claimed_twice(rig):
    rig.running("a", 10)
    instance, held = rig.node.instances["a"], {"a": gib(gpu=30, ram=0)}
    instance.observe(replace(rig.sample(), unified=True, seen=held, held=held))
    assert not instance.bloated


def test_a_claim_rises_with_what_is_held(rig):
    rig.running("a", 2)
    rig.held["a"] = 10
    rig.tick()
    assert rig.report.instances[0].claims == gib(gpu=10) and rig.report.instances[0].bloated


def test_a_load_that_holds_almost_nothing_on_its_gpu_fails(rig):
    rig.start("a", 10)
    assert rig.loaded("a", 0.3) == [KillEngine(instance="a")]
    assert rig.report.endings[0].failure.cause is Cause.MISPLACED


def test_old_repeated_and_early_orders_change_nothing(rig):
    rig.running("a", 8)
    evict = orders.Evict(victims=(Victim(id="a", model="a", park=False),))
    for numbers in (
        {"number": 1},
        {"number": 3},
        {"epoch": 4, "number": 1},
        {"boot": 0, "number": 2},
    ):
        assert rig.order(evict, **numbers) == []
    assert rig.order(evict, epoch=6, number=1) == [KillEngine(instance="a")]


def test_a_pin_that_is_applied_later_spares_its_instance_from_shedding(rig):
    rig.running("older", 8)
    rig.tick()
    rig.running("newer", 8)
    models = {"older": ModelSpec(source="older.gguf", pinned=True)}
    policy = Policy(gpu_headroom=2**30, ram_headroom=0)
    rig.step(on.CatalogueReceived(catalogue=Catalogue(models=models, policy=policy)))
    rig.foreign = 8
    assert rig.tick() == [KillEngine(instance="newer")]
