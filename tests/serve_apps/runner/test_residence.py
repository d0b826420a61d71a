"""What stays loaded, in what shape, and what gives way, on real engines."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import openai
import psutil
import pytest

from fit.units import MiB
from tests.support.hub import sha256
from tests.support.running import alive, eventually
from tests.support.standins import SHAPES, write
from tests.support.traffic import await_instance, chat_body, post, ready

pytestmark = pytest.mark.slow

HOG = (
    "import sys\nheld = []\nfor size in sys.stdin: held.append(b'x' * int(size)); print(flush=True)"
)


@pytest.fixture(scope="module")
def wide(tiny, tmp_path_factory):
    """Quick to run, with a KV cache that takes most of the cap at its full context."""
    path = tmp_path_factory.mktemp("wide") / "wide.gguf"
    write(replace(SHAPES["tiny"], layers=2, heads=16, kv_heads=16, head_dim=256), path, fill=True)
    return tiny | {"source": str(path), "context": {"min": 512, "max": 8192}, "kv_type": "f32"}


def complete(roost, model, tokens):
    return roost.openai.completions.create(model=model, prompt=[300] * tokens, max_tokens=1)


def test_a_long_prompt_gets_a_larger_instance_in_place_of_a_shrunken_one(serve, wide, endless):
    roost = serve(m=wide, neighbour=endless | {"context": 8192})
    ready(roost, "neighbour")
    small = shrunken(roost)
    length = small["context"] + 10
    assert complete(roost, "m", length).usage.prompt_tokens == length
    assert ready(roost, "m")["context"] > length


@pytest.mark.parametrize("pinned", [False, True])
def test_a_long_answer_gets_a_larger_instance_if_one_fits(serve, wide, endless, pinned):
    roost = serve(m=wide, neighbour=endless | {"context": 8192, "pinned": pinned})
    ready(roost, "neighbour")
    prompt = [300] * (shrunken(roost)["context"] - 10)
    options = {"max_tokens": 30, "extra_body": {"ignore_eos": True}}
    usage = roost.openai.completions.create(model="m", prompt=prompt, **options).usage
    assert usage.completion_tokens == (10 if pinned else 30)


def test_a_long_prompt_that_has_no_room_says_so_and_is_not_cut(serve, wide, endless):
    roost = serve(m=wide, neighbour=endless | {"context": 8192, "pinned": True})
    await_instance(roost, "neighbour", state="ready")
    small = shrunken(roost)
    with pytest.raises(openai.BadRequestError) as caught:
        complete(roost, "m", 8000)
    assert caught.value.code == "context_length_exceeded"
    assert caught.value.body["fit_failure"]["blockers"] == ["neighbour"]
    with pytest.raises(openai.BadRequestError):
        complete(roost, "m", 9000)
    assert ready(roost, "m")["pid"] == small["pid"]


def test_ollamas_num_ctx_replaces_a_smaller_instance(serve, wide, endless):
    roost = serve(m=wide, neighbour=endless | {"context": 8192})
    ready(roost, "neighbour")
    options = {"num_ctx": shrunken(roost)["context"] + 1, "num_predict": 1}
    body = {"model": "m", "prompt": "Hi", "stream": False, "options": options}
    placement = post(roost, body, "/api/generate").headers["x-roost-placement"]
    assert int(placement.partition("context=")[2].partition(";")[0]) >= options["num_ctx"]


def test_a_shrunken_instance_returns_to_its_full_shape(serve, wide, endless):
    roost = serve(m=wide, neighbour=endless | {"context": 8192})
    ready(roost, "neighbour")
    shrunken(roost)
    roost.client.unload("neighbour")
    await_instance(roost, "m", state="ready", context=8192, degraded=False)


def shrunken(roost):
    response = post(roost, chat_body("m", max_tokens=1), headers={"x-roost-evict": "never"})
    assert response.status == 200, response.json
    instance = await_instance(roost, "m", state="ready")
    assert instance["degraded"]
    assert f"context={instance['context']};" in response.getheader("x-roost-placement")
    return instance


def test_a_pin_loads_unasked_and_is_named_by_what_it_blocks(serve, endless):
    large = endless | {"context": 8192}
    roost = serve(pin=large | {"pinned": True}, other=large | {"priority": 5})
    pid = await_instance(roost, "pin", state="ready")["pid"]
    error = post(roost, chat_body("other")).json["error"]
    assert (error["code"], error["fit_failure"]["blockers"]) == ("does_not_fit", ["pin"])
    assert post(roost, {"model": "pin"}, "/roost/unload").status == 409
    assert ready(roost, "pin")["pid"] == pid


def test_an_idle_model_leaves_after_its_timeout_and_others_stay(serve, tiny):
    roost = serve(brief=tiny | {"idle_timeout": "1s"}, lasting=tiny)
    pid = ready(roost, "lasting")["pid"]
    engine = psutil.Process(ready(roost, "brief")["pid"])
    eventually(lambda: not alive(engine))
    assert ready(roost, "lasting")["pid"] == pid


def test_idle_models_are_shed_when_another_program_takes_ram(serve, tiny):
    models = {"idle": tiny, "pin": tiny | {"pinned": True}}
    roost = serve(**models)
    pid = ready(roost, "pin")["pid"]
    engine = psutil.Process(ready(roost, "idle")["pid"])
    # Shedding begins at half of the headroom, which this puts a little below what is free.
    ram = roost.client.status()["nodes"][0]["ram"]
    serve({"ram_headroom": 2 * (ram["free"] - ram["claimed"] - 150 * MiB)}, **models)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-Sc", HOG], **pipes) as hog:
        for _ in range(12):
            print(128 * MiB, file=hog.stdin, flush=True)
            hog.stdout.readline()
            if not alive(engine) or not psutil.wait_procs([engine], 0.4)[1]:
                break
        eventually(lambda: any("running out" in d["message"] for d in decisions(roost)), 10)
    assert not alive(engine)
    assert ready(roost, "pin")["pid"] == pid


def decisions(roost):
    return roost.client.status()["decisions"]


@pytest.mark.parametrize("fault", ["break_after", "damage"])
def test_a_broken_download_is_named_and_evicts_nothing(serve, hub, tiny, endless, fault):
    hub.break_after, hub.damage, hub.down = None, None, False
    content = Path(tiny["source"]).read_bytes() + fault.encode()
    hub.repos[f"org/{fault}"] = {"m.gguf": content}
    remote = tiny | {"source": f"hf://org/{fault}", "context": 8192, "prompt_cache": "400MiB"}
    roost = serve(resident=endless | {"context": 8192}, remote=remote)
    pid = ready(roost, "resident")["pid"]
    eventually(lambda: roost.client.plan("remote").get("victims") == ["resident"])

    setattr(hub, fault, MiB if fault == "break_after" else lambda sent: sent[:-1] + b"?")
    error = post(roost, chat_body("remote")).json["error"]
    assert error["code"] == "load_failed"
    assert f"hf://org/{fault}" in error["message"]
    await_instance(roost, "resident", state="ready", pid=pid)

    hub.break_after, hub.damage, hub.down = None, None, False
    eventually(lambda: post(roost, chat_body("remote", max_tokens=1)).status == 200)
    assert ready(roost, "remote")["sha256"] == sha256(content)
