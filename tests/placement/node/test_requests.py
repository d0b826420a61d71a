"""The node's admission of requests, and its deadlines: events in, commands out."""

from fit.plan import Victim
from placement.node import events as on
from placement.node.commands import (
    Abort,
    Admit,
    KillEngine,
    Redirect,
    Refuse,
    StartEngine,
)
from placement.protocol import orders
from tests.support.machines import only, placement

KILL = KillEngine(instance="a")
EVICT = orders.Evict(victims=(Victim(id="a", model="a", park=False),))


def test_only_a_ready_instance_takes_requests(rig):
    assert rig.arrive("a", 1) == [Redirect(request=1)]
    rig.start("a", 8)
    assert rig.arrive("a", 2) == [Redirect(request=2)]
    rig.loaded("a", 8)
    assert rig.arrive("a", 3) == [Admit(request=3)]
    assert rig.order(EVICT) == []
    assert rig.arrive("a", 4) == [Redirect(request=4)]


def test_a_drain_serves_the_queue_and_then_stops(rig):
    rig.running("a", 8)
    for request in (1, 2, 3):
        rig.arrive("a", request)
    rig.order(EVICT)
    assert rig.end("a", 1) == [Admit(request=3)]
    assert rig.end("a", 2) == []
    assert rig.end("a", 3) == [KILL]


def test_the_queue_is_bounded(rig):
    rig.running("a", 8)
    answers = [rig.arrive("a", request) for request in range(6)]
    assert answers[2:5] == [[], [], []]
    assert [(c.request, c.code) for c in only(Refuse, answers[5])] == [(5, "queue_full")]


def test_a_client_that_leaves_frees_its_place_once(rig):
    rig.running("a", 8)
    for request in range(5):
        rig.arrive("a", request)
    assert rig.end("a", 2) == []
    assert rig.end("a", 0) == [Admit(request=3)]
    assert rig.end("a", 0) == []


def progress(rig, seconds):
    commands = []
    for _ in range(seconds):
        rig.step(on.EngineProgressed(instance="a", stage="prefill", done_tokens=1))
        commands += rig.tick()
    return commands


def test_an_endless_stream_is_cut_at_the_drain_deadline(rig):
    rig.running("a", 8)
    rig.arrive("a", 1)
    rig.order(EVICT)
    assert progress(rig, 100) == []
    abort, kill = progress(rig, 1)
    assert (abort.request, abort.code, kill) == (1, "drain_timeout", KILL)


def test_an_engine_is_judged_by_its_progress(rig):
    rig.running("a", 8)
    for request in (1, 2, 3):
        rig.arrive("a", request)
    assert progress(rig, 60) == [] and rig.tick(50) == []
    commands = rig.tick(9)
    assert [(c.request, c.code) for c in only(Abort, commands)] == [
        (1, "engine_stalled"),
        (2, "engine_stalled"),
    ]
    assert commands[2:] == [Redirect(request=3), KILL]


def test_a_queue_that_stands_still_has_a_deadline_and_one_that_moves_has_not(rig):
    rig.running("a", 8)
    for request in range(5):
        rig.arrive("a", request)
    assert progress(rig, 100) == []
    assert rig.report.instances[0].waiting_for == "a slot"
    assert rig.end("a", 0) == [Admit(request=2)]
    assert progress(rig, 120) == []
    refused = [(command.request, command.code) for command in progress(rig, 1)]
    assert refused == [(3, "queue_timeout"), (4, "queue_timeout")]


def test_an_idle_engine_is_never_stalled(rig):
    rig.running("a", 8)
    assert rig.tick(1000) == []
    rig.arrive("a", 1)
    assert rig.tick() == []


def test_a_crash_ends_its_requests_and_is_reported(rig):
    rig.running("a", 8)
    rig.arrive("a", 1)
    assert [abort.code for abort in only(Abort, rig.exited("a"))] == ["engine_failed"]
    assert rig.phases() == {} and rig.report.endings[0].failure.message == "it ended"


def test_a_load_has_a_deadline(rig):
    rig.start("a", 8)
    assert rig.tick(1799) == [] and rig.tick(2) == [KILL]


def test_reports_carry_the_traffic_that_the_scheduler_never_sees(rig):
    rig.running("a", 8)
    rig.arrive("a", 1)
    rig.tick(3)
    rig.end("a", 1)
    rig.tick(2)
    [instance] = rig.report.instances
    assert (instance.arrived, round(instance.service_s), round(instance.idle_s)) == (1, 3, 2)


def test_a_withdrawn_start_lets_its_victim_serve_on(rig):
    rig.running("a", 20)
    rig.arrive("a", 1)
    rig.start("b", 20, stop=["a"])
    rig.order(orders.Withdraw(instance="b"))
    assert rig.phases() == {"a": "ready"} and rig.arrive("a", 2) == [Admit(request=2)]


def test_the_first_part_of_a_split_waits_until_the_others_can_be_reached(rig):
    assert rig.start("a", 8, nodes=("n", "other")) == []
    split = placement("a", 8, nodes=("n", "other"))
    assert rig.order(orders.Proceed(instance="a", peers=("other:1",))) == [
        StartEngine(instance="a", placement=split, peers=("other:1",))
    ]


def test_a_later_part_outlasts_the_first_parts_drain(rig):
    rig.start("a", 8, nodes=("other", "n"))
    assert rig.loaded("a", 0.3) == []
    assert rig.order(EVICT) == [] and rig.tick() == []
    assert rig.order(orders.Halt(instance="a")) == [KILL]
