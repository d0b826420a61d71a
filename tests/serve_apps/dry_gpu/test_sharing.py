"""Five unlike models, of which about three fit, share two cards."""

import random
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from fit.engines import DESCRIPTIONS
from fit.launch import Engine, Launch
from fit.units import MiB
from tests.support.standins import shape_of
from tests.support.traffic import PROMPT, chat_body, post

pytestmark = pytest.mark.slow

LAYERS = {"llama3.2-3b": 14, "gemma3-12b": 6, "qwen3-30b-a3b": 4, "qwen3.5-9b": 4, "gpt-oss-20b": 2}
TOLERANCE_BYTES = 100 * MiB


def estimated(start):
    """By UUID, for the launch that the engine was really given."""
    launch = Launch(
        context=int(start["--ctx-size"]),
        slots=int(start["--parallel"]),
        ubatch=int(start["--ubatch-size"]),
        gpu_layers=tuple(map(int, start["--tensor-split"].split(","))),
        cpu_moe=int(start.get("--n-cpu-moe", 0)),
    )
    footprint = DESCRIPTIONS[Engine.LLAMA_CPP].footprint(shape_of(Path(start["--model"])), launch)
    totals = (usage.total for usage in footprint.gpus)
    return dict(zip(start["--gpus"].split(","), totals, strict=True))


def test_200_requests_meet_no_failure_and_no_launch_outgrows_its_claim(machine, standin):
    models = {name: standin(name, layers, offload="never") for name, layers in LAYERS.items()}
    roost = machine.serve((3, 4.5), **models)
    chance = random.Random(0)
    # Each of 40 users has five turns with one model.
    users = [(name, chance.randint(1, 30)) for name in chance.choices(list(models), k=40)]
    claims = {}

    def converse(user):
        name, length = user
        bodies = (chat_body(name, PROMPT * (length + turn), max_tokens=4) for turn in range(5))
        return [post(roost, body).status for body in bodies]

    with ThreadPoolExecutor(4) as pool:
        conversations = [pool.submit(converse, user) for user in users]
        while wait(conversations, timeout=0.1).not_done:
            # A claim is raised to what is held, so the earliest sight of it is the one to judge by.
            for instance in roost.instances():
                claims.setdefault(instance["pid"], instance["claims"])
    assert [status for each in conversations for status in each.result()] == [200] * 200
    assert machine.refusals() == []
    starts, excesses = machine.starts(), []
    assert len(starts) > 2 * len(models)
    for start in starts:
        pid = int(start["--pid"])
        for gpu, estimate in estimated(start).items():
            claim = min(estimate, claims.get(pid, {}).get(gpu) or estimate)
            excesses.append((machine.peaks(pid)[gpu] - claim, start["--alias"]))
    print(f"{len(starts)} launches; bytes over the claim: {min(excesses)} to {max(excesses)}")
    assert max(excesses)[0] <= TOLERANCE_BYTES
