"""More models than memory, through real Ray, real engines and the official client."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import openai
import pytest

from fit.estimate import estimate
from fit.launch import Engine, Launch
from fit.units import MiB
from placement.config.catalogue import ModelSpec
from placement.models.store.inspection import inspect
from placement.probes.processes import resident_bytes
from tests.support.models import minilm_gguf, smol_gguf
from tests.support.running import Roost, eventually
from tests.support.standins import write_standin

NAMES = [f"m{number}" for number in range(5)]
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Germany": "Berlin",
    "Spain": "Madrid",
    "Russia": "Moscow",
}
SETTINGS = {"context": 2048, "ubatch": 128, "prompt_cache": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def cap_bytes():
    """Room for two ready engines, and not for three."""
    shape = inspect(ModelSpec(source=str(smol_gguf()))).shapes[Engine.LLAMA_CPP]
    return int(2.5 * estimate(shape, Launch(context=2048, ubatch=128)).host.total)


@pytest.fixture(scope="module")
def roost(tmp_path_factory, cap_bytes):
    folder = tmp_path_factory.mktemp("crowded")
    models = {name: {"source": str(smol_gguf()), **SETTINGS} for name in NAMES}
    models["m0"]["aliases"] = ["gpt-4o-mini"]
    models["embedder"] = {"source": str(minilm_gguf()), "device": "cpu"}
    models["huge"] = {"source": str(write_standin("llama3.1-8b", folder / "8b.gguf")), **SETTINGS}
    models["fragile"] = {"source": str(shutil.copy(smol_gguf(), folder / "f.gguf")), **SETTINGS}
    models["absent"] = {"source": "absent.gguf"}
    with Roost(folder, {"models": models}, "--ram", str(cap_bytes)) as running:
        yield running


def residents(roost):
    eventually(lambda: all(i["state"] in ("ready", "parked") for i in roost.instances()))
    return {(i["model"], i["state"], i["pid"]) for i in roost.instances()}


def charged_bytes(roost):
    """The engines' private memory, and the weights of those not parked; 0 if they just changed."""

    def parked_by_pid():
        return {i["pid"]: i["state"] == "parked" for i in roost.instances() if i["pid"]}

    before = parked_by_pid()
    sizes = [resident_bytes([pid])[0 if parked else 1] for pid, parked in before.items()]
    return sum(sizes) if parked_by_pid() == before else 0


def test_thirty_cold_requests_for_five_models_stay_under_the_cap(roost, cap_bytes):
    def ask(job):
        name, country = job
        return roost.chat(name, f"What is the capital of {country}?", max_tokens=12)

    jobs = [(name, country) for country in CAPITALS for name in NAMES]
    with ThreadPoolExecutor(len(jobs)) as pool:
        asked, peak_bytes = [pool.submit(ask, job) for job in jobs], 0
        while wait(asked, 0.02).not_done:
            peak_bytes = max(peak_bytes, charged_bytes(roost))
    replies = [each.result() for each in asked]

    for (name, country), reply in zip(jobs, replies, strict=True):
        assert reply.model == name
        assert CAPITALS[country] in reply.choices[0].message.content
    assert 300 * MiB < peak_bytes <= cap_bytes
    assert len(roost.instances(state="ready")) <= 2


def test_a_stream_gives_the_same_text_and_its_usage(roost):
    whole = roost.chat("m1", "Count to five.")
    options = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(roost.chat("m1", "Count to five.", **options))
    text = "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)
    assert text == whole.choices[0].message.content
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens


def test_streams_that_follow_each_other_at_once_each_reach_the_engine_once(roost):
    roost.chat("m1")
    before = roost.instances("m1")[0]["requests"]
    with ThreadPoolExecutor(24) as pool:
        list(pool.map(lambda _: list(roost.chat("m1", stream=True, max_tokens=2)), range(24)))
    assert roost.instances("m1")[0]["requests"] == before + 24


@pytest.mark.parametrize("stream", [False, True])
def test_completions(roost, stream):
    reply = roost.openai.completions.create(
        model="m1", prompt="The capital of France is", max_tokens=4, temperature=0, stream=stream
    )
    assert "Paris" in "".join(c.choices[0].text for c in (reply if stream else [reply]))


def test_embeddings_put_like_texts_closer(roost):
    texts = ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose."]
    cat, kitten, rates = roost.openai.embeddings.create(model="embedder", input=texts).data

    def closeness(first, second):
        return sum(a * b for a, b in zip(first.embedding, second.embedding, strict=True))

    assert len(cat.embedding) == 384
    assert closeness(cat, kitten) > closeness(cat, rates) + 0.3


def test_models_are_listed_and_a_reply_names_what_served_it(roost):
    assert set(NAMES) < {model.id for model in roost.openai.models.list()}
    raw = roost.openai.completions.with_raw_response.create(
        model="GPT-4o-mini", prompt="Hi", max_tokens=1
    )
    assert raw.parse().model == "m0"
    assert raw.headers["x-roost-placement"].startswith("model=m0; ")


def test_a_near_name_is_suggested_and_never_served(roost):
    with pytest.raises(openai.NotFoundError) as caught:
        roost.chat("embeder")
    assert caught.value.code == "model_not_found"
    assert caught.value.body["near_matches"][0] == "embedder"


def test_a_model_that_cannot_fit_is_refused_with_figures_and_evicts_nothing(roost, cap_bytes):
    roost.chat("m1")
    before = residents(roost)
    with pytest.raises(openai.InternalServerError) as caught:
        roost.chat("huge")
    refusal = caught.value.body["fit_failure"]
    assert (caught.value.code, refusal["kind"]) == ("does_not_fit", "never")
    assert refusal["need"] > cap_bytes >= refusal["room"] > 0
    assert residents(roost) == before

    planned = roost.command("plan", "huge", "--json")
    assert planned.returncode == 3
    assert json.loads(planned.stdout).keys() >= refusal.keys()
    assert json.loads(planned.stdout)["message"] == caught.value.body["message"]


def test_broken_models_are_reported_at_start_and_to_their_callers(roost):
    with pytest.raises(openai.InternalServerError, match=r"absent\.gguf") as caught:
        roost.chat("absent")
    assert caught.value.code == "load_failed"
    eventually(lambda: all(name in roost.log.read_text() for name in ("absent.gguf", "huge")))


def test_a_file_cut_short_after_the_start_evicts_nothing(roost):
    roost.chat("m1")
    roost.chat("m2")
    before = residents(roost)
    with (roost.folder / "f.gguf").open("r+b") as file:
        file.truncate(50 * MiB)
    with pytest.raises(openai.InternalServerError, match=r"f\.gguf"):
        roost.chat("fragile")
    assert residents(roost) == before

    shutil.copy(smol_gguf(), roost.folder / "f.gguf")
    eventually(lambda: roost.command("load", "fragile").returncode == 0)


def test_a_request_may_forbid_eviction(roost):
    roost.chat("m1")
    roost.chat("m2")
    before = residents(roost)
    cold = next(name for name in NAMES if not roost.instances(name, "ready"))
    with pytest.raises(openai.InternalServerError) as caught:
        roost.chat(cold, extra_headers={"x-roost-evict": "never"})
    assert caught.value.body["fit_failure"]["kind"] == "blocked"
    assert residents(roost) == before


def test_a_parked_model_returns_in_the_same_process_with_its_prompt_cache(roost):
    for instance in roost.instances():
        roost.client.unload(instance["model"])
    story = "Here is a list: " + ", ".join(map(str, range(60)))
    first = roost.chat("m3", story)
    (ready,) = roost.instances("m3")
    for _ in range(3):
        roost.chat("m1")
        roost.chat("m2")
    (parked,) = eventually(lambda: roost.instances("m3", "parked"))
    assert parked["claims"]["ram"] < ready["claims"]["ram"] - 0.9 * smol_gguf().stat().st_size

    again = roost.chat("m3", story)
    assert again.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1
    assert roost.instances("m3", "ready")[0]["pid"] == ready["pid"]


def test_load_status_and_unload(roost):
    assert "m4 is ready" in roost.command("load", "M4").stdout
    status = json.loads(roost.command("status", "--json").stdout)
    assert ("m4", "ready") in [(i["model"], i["state"]) for i in status["instances"]]
    assert roost.command("unload", "m4").stdout == "m4 is unloaded\n"
    assert not roost.instances("m4")
    unknown = roost.command("load", "m44")
    assert unknown.returncode == 2
    assert "m4" in unknown.stderr.partition("Near matches")[2]
