"""Requests that share a KV pool of 8,192 tokens."""

import random

import pytest

from fit.launch import Launch
from placement.node.admission import Admission, Ticket
from placement.node.commands import Admit, CountPrompt, SetAside

CONTEXT = 8192


def admission(pool=0):
    requests = Admission("a", Launch(context=CONTEXT, pool=pool), 0.0)
    requests.concurrency, requests.shared_pool = 4, True
    return requests


def arrive(requests, number, prompt=100, output=None, resumable=True, count="done"):
    ticket = Ticket(
        prompt_tokens=prompt, output_tokens=output, resumable=resumable, count=count, arrived_at=0
    )
    return requests.arrive(0.0, number, ticket)


@pytest.mark.parametrize("output", [None, 4096, 32000])
def test_requests_start_beside_a_runaway_whatever_their_limit(output):
    requests = admission()
    arrive(requests, 0, output=output)
    requests.decoded(1.0, [3000], 50)
    assert [arrive(requests, n, output=output) for n in (1, 2, 3)] == [
        [Admit(request=n)] for n in (1, 2, 3)
    ]


def test_prompts_are_counted_before_their_upper_bounds_hold_a_request_back():
    requests = admission()
    arrive(requests, 1, 6000, 100, count="unasked")
    assert arrive(requests, 2, 6000, 100, count="unasked") == [
        CountPrompt(instance="a", request=1),
        CountPrompt(instance="a", request=2),
    ]
    assert requests.recount(0.0, 2, 1500) == [Admit(request=2)]


def test_the_youngest_is_set_aside_before_the_pool_fills_and_returns_first():
    requests = admission()
    for number in (1, 2):
        arrive(requests, number)
    assert requests.decoded(1.0, [3800, 3800], 50) == []
    assert requests.decoded(2.0, [3900, 3900], 50) == [SetAside(instance="a", request=2)]
    assert requests.decoded(3.0, [3950, 3950], 50) == []
    assert requests.set_aside(3.0, 2, overflowed=False) == []
    assert requests.waiting_for == "room in the KV pool"
    assert arrive(requests, 3, prompt=5000) == []
    assert requests.end(13.0, 1, 0.1) == [Admit(request=2)]
    assert requests.pool_wait_s


def test_what_cannot_be_resumed_reserves_its_room_and_is_never_set_aside():
    requests = admission()
    arrive(requests, 1)
    assert arrive(requests, 2, resumable=False) == [Admit(request=2)]
    assert arrive(requests, 3, resumable=False) == []
    assert arrive(requests, 4) == [Admit(request=4)], "it may pass one that only older ones block"
    assert requests.decoded(1.0, [4000, 4000, 3000], 50) == [
        SetAside(instance="a", request=4),
        SetAside(instance="a", request=1),
    ]


def test_small_requests_cannot_starve_a_large_one():
    requests = admission()
    arrive(requests, 1, prompt=2000)
    assert arrive(requests, 2, prompt=7000) == []
    assert arrive(requests, 3, prompt=1000) == [Admit(request=3)]
    assert requests.end(0.0, 1, 0.1) == []
    assert arrive(requests, 4, prompt=10) == []
    assert requests.end(0.0, 3, 0.1)[0] == Admit(request=2)


def test_a_pool_of_every_slots_context_holds_anything():
    requests = admission(pool=4 * CONTEXT)
    for number in range(4):
        assert arrive(requests, number, 10**6, resumable=False, count="unasked") == [
            Admit(request=number)
        ]
    assert requests.decoded(1.0, [8000] * 4, 10**4) == []


@pytest.mark.parametrize("seed", range(20))
def test_an_overfilled_pool_never_overflows_and_every_request_ends(seed):
    """An engine that decodes 50 tokens a second, and drops a request a second after being told."""
    chance, requests = random.Random(seed), admission()
    prompts = [chance.randint(10, 5000) for _ in range(30)]
    left = [chance.randint(1, CONTEXT - prompt) for prompt in prompts]
    running, leaving, done = {}, [], set()

    def perform(commands):
        for command in commands:
            if isinstance(command, Admit):
                running[command.request] = 0
            else:
                leaving.append(command.request)

    for number, prompt in enumerate(prompts):
        limit = chance.choice([None, left[number]])
        perform(arrive(requests, number, prompt, limit, resumable=chance.random() < 0.7))
    for now in range(10_000):
        told = [number for number in leaving if number in running]
        leaving.clear()
        for number in running:
            running[number] += (step := min(50, left[number]))
            left[number] -= step
        assert sum(prompts[number] + decoded for number, decoded in running.items()) <= CONTEXT
        perform(requests.decoded(now, list(running.values()), 50))
        for number in [number for number in running if not left[number] or number in told]:
            prompts[number] += running.pop(number)
            done.update([] if left[number] else [number])
            perform(
                requests.set_aside(now, number, False)
                if left[number]
                else requests.end(now, number, 1)
            )
    assert len(done) == len(prompts)
