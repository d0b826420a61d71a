"""Servers given as commands: a real llama-server, and a stand-in for the audio and image routes."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import openai
import pytest
import yaml

from fit import FitPolicy, FitRequest, Snapshot, describe, plan_fit
from fit.snapshot import RAM
from fit.units import GiB, MiB
from placement.config.catalogue import Catalogue, ModelSpec, load_catalogue
from placement.errors import InputError, RoostError
from placement.models.store.inspection import inspect
from roost.doctor.examination import examine
from serve_apps.calls import ApiError
from serve_apps.gateway.requests.bodies import MAX_PARTS, decode_form
from tests import ROOT
from tests.support import fake_media_server
from tests.support.clusters import node
from tests.support.llama_server_shim import write_shim
from tests.support.running import Roost, eventually
from tests.support.standins import write_standin
from tests.support.traffic import PROMPT, apply, files_with_canary, post

RECORDING = (
    bytes(range(256)) * 8192 + b'\r\nContent-Disposition: form-data; name="model"\r\n\r\nx\r\n'
)
HEARD = f"a.wav {hashlib.sha256(RECORDING).hexdigest()}"
MEDIA = [sys.executable, fake_media_server.__file__]


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my models; $(x)")
    tiny = str(write_standin("tiny", folder / "tiny.gguf", fill=True))
    (folder / "large").mkdir()
    (folder / "large" / "hold-mib").write_text("60")
    llama = [str(write_shim(folder)), "-m", "{model}", "--alias", "{name}", "-c", "{context}"]
    media = {"engine": "media", "source": str(folder), "memory": {"ram": "200MiB"}}
    return {
        "engines": {
            "llama": {"command": [*llama, "--host", "127.0.0.1", "--port", "{port}"]},
            "media": {
                "command": [*MEDIA, "127.0.0.1", "{port}", "{model}"],
                "env": {"GREETING": "hi"},
            },
            "absent": {"command": "no-such-server --port {port}"},
        },
        "models": {
            "chat": {
                "engine": "llama",
                "source": tiny,
                "context": 512,
                "memory": {"ram": "300MiB"},
            },
            "media": media | {"aliases": ["dall-e-3"]},
            "large": media | {"source": str(folder / "large"), "memory": {"ram": "50MiB"}},
            "broken": media | {"engine": "absent"},
            "ears": media | {"task": "transcribe"},
            "built-in": {"source": tiny},
        },
    }


@pytest.fixture(scope="module")
def roost(tmp_path_factory, catalogue):
    folder = tmp_path_factory.mktemp("command")
    with Roost(folder, catalogue) as running:
        yield running
    assert files_with_canary(folder) == []


def test_a_real_server_is_started_relayed_to_and_stopped(roost):
    whole = roost.chat("chat", PROMPT)
    chunks = list(roost.chat("chat", PROMPT, stream=True))
    assert (whole.model, whole.usage.completion_tokens) == ("chat", 8)
    assert chunks[-1].choices[0].finish_reason == "length"
    (instance,) = eventually(lambda: roost.instances("chat", "ready"))
    assert (instance["engine"], instance["claims"]) == ("generic", {RAM: 300 * MiB})
    roost.client.unload("chat")
    eventually(lambda: not Path(f"/proc/{instance['pid']}").exists())


def test_uploads_arrive_unchanged_and_replies_keep_their_type(roost):
    audio, images = roost.openai.audio, roost.openai.images
    upload = {"model": "media", "file": ("a.wav", RECORDING)}
    assert audio.transcriptions.create(**upload).text == HEARD
    assert audio.translations.create(**upload, response_format="text") == HEARD
    assert [event.text for event in audio.transcriptions.create(**upload, stream=True)] == [HEARD]
    edited = images.edit(model="dall-e-3", image=upload["file"], prompt=PROMPT)
    assert edited.data[0].revised_prompt == HEARD
    spoken = audio.speech.create(model="media", voice="alloy", input=PROMPT)
    assert spoken.content == fake_media_server.SOUND
    assert spoken.response.headers["Content-Type"] == "audio/wav"


def test_it_gets_its_own_name_its_path_as_one_word_and_its_variables(roost, catalogue):
    (image,) = roost.openai.images.generate(model="dall-e-3", prompt=PROMPT).data
    assert image.revised_prompt == f"media {catalogue['models']['media']['source']} hi"


def test_a_server_that_takes_more_than_was_declared_is_charged_what_it_holds(roost):
    roost.client.load("large")
    eventually(lambda: any(i["claims"].get(RAM, 0) > 70 * MiB for i in roost.instances("large")))


def test_the_list_has_them_beside_the_built_in_engines_models(roost):
    eventually(lambda: roost.openai.models.retrieve("built-in").task == "generate")
    assert roost.openai.models.retrieve("ears").task == "transcribe"


def test_the_wrong_model_for_a_route_is_refused_before_any_load(roost):
    for model, route in (("built-in", "/v1/audio/speech"), ("ears", "/v1/images/generations")):
        response = post(roost, {"model": model, "input": PROMPT, "prompt": PROMPT}, route)
        assert (response.status, response.json["error"]["code"]) == (400, "unsupported")
        assert not roost.instances(model)


def test_a_missing_program_is_named_by_the_request_and_by_doctor(roost):
    with pytest.raises(openai.InternalServerError, match="no-such-server is missing"):
        roost.chat("broken")
    findings = examine(load_catalogue(roost.config), roost.config)
    levels = {finding.subject: finding.level for finding in findings}
    assert (levels["absent"], levels["media"], levels["ears"]) == ("error", "ok", "ok")


def test_apply_can_add_a_model_to_a_command_but_never_a_command(roost, catalogue):
    models = catalogue["models"] | {"more": catalogue["models"]["ears"]}
    apply(roost, catalogue | {"models": models})
    for name in ("media", "new"):
        engines = catalogue["engines"] | {name: {"command": "touch {port}"}}
        with pytest.raises(RoostError, match="restart"):
            apply(roost, catalogue | {"engines": engines})
    roost.write(catalogue)


def test_declared_gpu_memory_is_claimed_on_a_card_that_has_room(tmp_path):
    def plan(gpu):
        spec = ModelSpec(engine="x", source=tmp_path, memory={"gpu": gpu, "ram": "2GiB"})
        request = FitRequest(model="m", shapes=inspect(spec).shapes, rules=spec.rules)
        return plan_fit(Snapshot(nodes=(node(gpus=[8, 24, 8]),)), request, FitPolicy())

    (part,) = plan("20GiB").placement.parts
    assert part.claims == {part.gpus[0]: 20 * GiB, RAM: 2 * GiB}
    assert plan("30GiB").kind == "never"
    assert "30" in describe(plan("30GiB"))


MODEL = "{engine: x, source: a.bin, memory: {ram: 1GiB}"


@pytest.mark.parametrize(
    ("command", "model", "problem"),
    [
        ("serve", MODEL, "{port}"),
        ("'{model} {port}'", MODEL, "the program cannot be a placeholder"),
        ("sh -c 'serve {model} {port}'", MODEL, "whole argument"),
        ("serve '{port}", MODEL, "quote"),
        ("serve {port}", MODEL + ", args: {c: rm}", "models.m.args"),
        ("serve {port}", MODEL + ", env: {BASH_ENV: a}", "models.m.env"),
        ("serve {port}", MODEL + ", device: gpu", "models.m.device"),
        ("serve {port}", "{engine: x, source: a.bin", "memory"),
        ("serve {port}", MODEL.replace(": x", ": vllm"), "models.m.memory"),
        ("serve {port}", MODEL.replace(": x", ": y"), "models.m.engine"),
        ("serve {port}", "{source: a.gguf, task: speak", "models.m.task"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, command, model, problem):
    path = tmp_path / "models.yaml"
    path.write_text(f"engines:\n  x:\n    command: {command}\nmodels:\n  m: {model}}}\n")
    with pytest.raises(InputError) as refused:
        load_catalogue(path)
    assert problem in str(refused.value)


def test_a_name_cannot_pass_for_an_option():
    model = {"engine": "x", "source": "/a", "memory": {"ram": 1}}
    with pytest.raises(ValueError, match="option"):
        Catalogue(engines={"x": {"command": "serve {name} {port}"}}, models={"--eval=1": model})


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm', "invalid_request"),
        (b"--b\r\n\r\nx\r\n" * (MAX_PARTS + 1) + b"--b--", "request_too_large"),
        (b"--\xff\0\r\n\r\n", "invalid_request"),
    ],
    ids=["cut short", "too many parts", "no boundary"],
)
def test_a_bad_form_is_refused(body, code):
    with pytest.raises(ApiError) as refused:
        decode_form(body)
    assert refused.value.code == code


@pytest.mark.optin
def test_work_without_output_is_progress_and_a_hang_is_not(tmp_path, catalogue):
    with Roost(tmp_path, catalogue | {"policy": {"stall_timeout": 4}}) as roost:
        asked = {"model": "media", "prompt": PROMPT}
        assert post(roost, asked | {"compute_s": 9}, "/v1/images/generations").status == 200
        assert post(roost, asked | {"hang": True}, "/v1/images/generations").status == 504


@pytest.mark.optin
def test_a_server_that_listens_beyond_loopback_is_stopped(tmp_path, catalogue):
    engines = catalogue["engines"] | {
        "media": {"command": [*MEDIA, "0.0.0.0", "{port}", "{model}"]}
    }
    with Roost(tmp_path, catalogue | {"engines": engines}) as roost:
        response = post(roost, {"model": "media", "input": PROMPT}, "/v1/audio/speech")
    assert "listens on 0.0.0.0" in response.json["error"]["message"]


@pytest.mark.optin
def test_whisper_cpp_transcribes(tmp_path):
    """Needs a ggml model, and a WAV file in which someone says "weather"."""
    model, speech = os.environ.get("ROOST_TEST_WHISPER_MODEL"), os.environ.get("ROOST_TEST_SPEECH")
    if not (model and speech and shutil.which("whisper-server")):
        pytest.skip("needs whisper-server, ROOST_TEST_WHISPER_MODEL and ROOST_TEST_SPEECH")
    page = ROOT.joinpath("docs/reference/other-servers.md").read_text()
    example = yaml.safe_load(page.split("```yaml")[1].split("```")[0])
    example["models"] = {"speech": example["models"]["speech"] | {"source": model}}
    with Roost(tmp_path, example) as roost:
        heard = roost.openai.audio.transcriptions.create(model="speech", file=Path(speech))
    assert "weather" in heard.text.lower()
