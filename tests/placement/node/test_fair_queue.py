"""Fair queueing among keys at an instance. The rig's engine has two slots and a queue of three."""

import random

from fit.launch import Launch
from placement.node import commands as do
from placement.node.admission import Admission, Ticket
from tests.support.machines import only


class Slot:
    """An engine with one slot. Requests are numbered as they come."""

    def __init__(self):
        self.admission, self.keys, self.served = Admission("i", Launch(context=8), 0.0), [], []

    def send(self, keys):
        for key in keys:
            self.keys.append(key)
            ticket = Ticket(prompt_tokens=1, output_tokens=1, arrived_at=0.0, key=key)
            self._note(self.admission.arrive(0.0, len(self.keys) - 1, ticket))

    def finish(self, count=1):
        for _ in range(count):
            self._note(self.admission.end(0.0, next(iter(self.admission.running)), 0.0))

    def order(self):
        return "".join(self.keys[request] for request in self.served)

    def _note(self, commands):
        self.served += [admit.request for admit in only(do.Admit, commands)]


def test_a_request_passes_another_keys_flood():
    slot = Slot()
    slot.send("f" * 100)
    slot.finish(3)
    slot.send("a")
    slot.finish()
    assert slot.order() == "ffffa"


def test_keys_with_a_backlog_alternate():
    slot = Slot()
    slot.send("ffffff" + "aaa" + "bbb")
    slot.finish(11)
    assert slot.order() == "fabfabfabfff"


def test_a_flood_is_not_starved_by_keys_that_send_one_request_at_a_time():
    slot = Slot()
    slot.send("a" + "f" * 50 + "bc")
    for _ in range(40):
        key = slot.order()[-1]
        slot.finish()
        slot.send(key.replace("f", ""))
    assert slot.order().count("f") >= 6


def test_cancelled_requests_cost_their_key_nothing():
    slot = Slot()
    slot.send("f" * 20 + "a" * 20)
    for request in range(20, 40):
        slot.admission.end(0.0, request, 0.0)
    slot.send("a")
    slot.finish()
    assert slot.order() == "fa"


def test_each_keys_own_requests_keep_their_order():
    slot, chance = Slot(), random.Random(1)
    for _ in range(500):
        slot.send(chance.choices("aaab", k=chance.randrange(1, 3)))
        slot.finish()
    for key in "ab":
        own = [request for request in slot.served if slot.keys[request] == key]
        assert len(own) > 100 and own == sorted(own)


def test_a_full_queue_refuses_the_flood_and_not_the_newcomer(rig):
    rig.running("m", 4)
    for request in range(5):
        rig.arrive("m", request, key="flood")
    [refusal] = rig.arrive("m", 5, key="other")
    assert (refusal.request, refusal.code) == (4, "queue_full")
    [refusal] = rig.arrive("m", 6, key="flood")
    assert refusal.request == 6
    admitted = [admit.request for ended in (0, 1) for admit in rig.end("m", ended)]
    assert 5 in admitted
