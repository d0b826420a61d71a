"""Which replica takes a request."""

import asyncio
from collections import Counter

import pytest

from fit.launch import Launch
from fit.plan import Part, Placement
from placement.controller.messages import ResendRoutes
from placement.scheduler.commands import PublishRoutes, Route
from serve_apps.calls import Call
from serve_apps.gateway.routing import Balancer, Router

LAUNCH = Launch(context=8, slots=4)
ROUTES = [
    Route(
        instance=name,
        placement=Placement(model="m", launch=LAUNCH, parts=(Part(node=name, claims={}),)),
    )
    for name in "abc"
]


class Gateway:
    def __init__(self, **load):
        self.load = Counter(load)
        self._balancer = Balancer(lambda route: self.load[route.instance])

    def send(self, request, routes=ROUTES):
        return self._balancer.choose(routes, Call("", "m", b"", request)).instance


def turns(topic, count):
    return [
        {"role": "user", "content": topic},
        *[{"role": "user", "content": "More"}] * (count - 1),
    ]


SYSTEM = {"role": "system", "content": "Be brief. " * 200}
SHAPES = {
    "chat": lambda topic, count: {"messages": [SYSTEM, *turns(topic, count)]},
    "anthropic": lambda topic, count: {"system": "Be brief.", "messages": turns(topic, count)},
    "responses": lambda topic, count: {"input": turns(topic, count)},
    "completions": lambda topic, count: {"prompt": topic + " and so on" * 100 * count},
}
chat = SHAPES["chat"]


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_conversation_begins_on_the_least_loaded_and_stays(shape):
    gateway = Gateway(a=2, b=1, c=2)
    assert {gateway.send(shape(f"{n}", 1)) for n in range(20)} == {"b"}
    gateway.load = Counter(b=3)
    assert {gateway.send(shape(f"{n}", 2)) for n in range(20)} == {"b"}


def test_it_moves_for_good_when_its_replica_is_full_and_another_is_not():
    gateway = Gateway(b=1, c=1)
    assert gateway.send(chat("x", 1)) == "a"
    gateway.load = Counter(a=9, b=8, c=8)
    assert gateway.send(chat("x", 2)) == "a"
    gateway.load = Counter(a=4, b=1, c=0)
    assert gateway.send(chat("x", 3)) == "c"
    gateway.load = Counter(c=2)
    assert gateway.send(chat("x", 4)) == "c"


def test_a_new_replica_takes_no_conversation_away():
    gateway = Gateway()
    for n in range(20):
        gateway.send(chat(f"{n}", 1), ROUTES[:1])
    assert {gateway.send(chat(f"{n}", 2)) for n in range(20)} == {"a"}


def test_gateways_agree_without_talking_and_a_shared_system_prompt_spreads():
    first = [Gateway().send(chat(f"{n}", 1)) for n in range(60)]
    assert first == [Gateway(a=2).send(chat(f"{n}", 2), ROUTES[::-1]) for n in range(60)]
    assert min(Counter(first)[name] for name in "abc") >= 10


@pytest.mark.parametrize(
    "request_", [{}, {"input": ["a", "b"]}, {"messages": 3}, {"messages": [None]}, {"prompt": 1}]
)
def test_anything_else_goes_by_load(request_):
    assert Gateway(a=1, b=1).send(request_) == "c"


async def test_a_replica_that_missed_one_request_is_asked_for_again(monkeypatch):
    monkeypatch.setattr("serve_apps.gateway.routing.RECHECK_S", 0, raising=False)
    sent = asyncio.Queue()
    router = Router("a", 0, sent.put_nowait, report=None, catalogue=None)
    router.deliver(PublishRoutes(model="m", routes=tuple(ROUTES)))
    router.drop("m", ROUTES[0])
    assert router.cached("m", 0) == ROUTES[1:]
    assert await asyncio.wait_for(sent.get(), 5) == ResendRoutes(("m",))
