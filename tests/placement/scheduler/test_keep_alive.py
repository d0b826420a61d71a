"""Ollama's `keep_alive` replaces `idle_timeout` for the instances that a model has at the time."""

from math import inf

from placement.scheduler import events as on
from serve_apps.gateway.routing import Router
from tests.placement.scheduler.rig import Rig, lean


def idle_for(rig, idle_s):
    """Whether its instance is still there after it has been idle for this long."""
    rig.now += idle_s
    rig.ready(idle_s=idle_s, phase_s=rig.now)
    rig.tick(0)
    return bool(rig.reports["n"].instances)


def loaded(**keys):
    rig = Rig({"m": lean(**keys)})
    rig.ask("m")
    rig.ready()
    return rig


def test_it_may_be_longer_than_idle_timeout_and_ends_with_the_instance():
    rig = loaded(idle_timeout=10)
    rig.step(on.KeepAliveAsked(model="m", seconds=100))
    assert idle_for(rig, 50)
    assert not idle_for(rig, 100)
    rig.ask("m")
    rig.ready()
    assert not idle_for(rig, 50)


def test_idleness_from_before_the_request_does_not_count():
    rig = loaded()
    assert idle_for(rig, 1000)
    rig.step(on.KeepAliveAsked(model="m", seconds=300))
    rig.tick()
    assert rig.reports["n"].instances
    assert not idle_for(rig, 300)


def test_forever_outlasts_idle_timeout():
    rig = loaded(idle_timeout=10)
    rig.step(on.KeepAliveAsked(model="m", seconds=inf))
    assert idle_for(rig, 1e6)


def test_zero_spares_a_busy_model_and_a_pinned_one():
    rig = loaded()
    rig.ready(running=1)
    rig.step(on.KeepAliveAsked(model="m", seconds=0))
    assert idle_for(rig, 60)
    rig.ready(running=0)
    assert not idle_for(rig, 0)
    rig = Rig({"m": lean(pinned=True)})
    rig.tick()
    rig.ready()
    rig.step(on.KeepAliveAsked(model="m", seconds=0))
    assert idle_for(rig, 60)


def test_a_gateway_sends_only_changes_and_a_later_request_calls_off_an_unload():
    sent, catalogue = [], Rig({"m": lean(idle_timeout=10)}).catalogue
    router = Router("n", 0, sent.append, None, lambda: catalogue)
    for seconds in (None, 300, 300, None, 0, None, None):
        router.keep_alive("m", seconds, "m-1")
    assert [event.seconds for event in sent] == [300, 0, 10]
