"""Roost's answers beside those of a real Ollama, and Ollama's command line against Roost."""

import json

import httpx
import numpy as np
import pytest

from tests.support.models import minilm_gguf, smol_gguf
from tests.support.running import Roost, eventually, free_port

pytestmark = pytest.mark.optin
MODELS = {"chat": smol_gguf, "embed": minilm_gguf}
GREEDY = {"temperature": 0, "num_predict": 12, "repeat_penalty": 1.0}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the capital of France?"},
]
CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)
CHAT = {"model": "chat:latest", "messages": MESSAGES, "options": GREEDY}
COUNTING = {"model": "chat", "prompt": "1, 2, 3, 4,", "raw": True, "options": GREEDY}
REQUESTS = [
    ("chat", CHAT),
    ("chat", CHAT | {"stream": False}),
    ("chat", {"model": "chat"}),
    ("generate", COUNTING),
    ("generate", COUNTING | {"stream": False, "options": GREEDY | {"stop": [" 7"]}}),
    ("generate", {"model": "chat"}),
    ("embed", {"model": "embed", "input": ["One text", "Another"]}),
    ("embed", {"model": "embed", "input": "One text", "dimensions": 32}),
    ("embed", {"model": "embed"}),
    ("embeddings", {"model": "embed", "prompt": "One text"}),
    ("embed", {"model": "embed", "input": "word " * 900, "truncate": False}),
    ("chat", CHAT | {"think": True}),
    ("chat", CHAT | {"tools": [{"type": "function", "function": {"name": "f"}}]}),
    ("chat", CHAT | {"model": "absent"}),
    ("chat", CHAT | {"model": "embed"}),
    ("generate", {"model": "chat", "keep_alive": 0}),
]


@pytest.fixture(scope="module")
def roost(tmp_path_factory):
    models = {name: {"source": str(path()), "args": {"temp": 0}} for name, path in MODELS.items()}
    with Roost(tmp_path_factory.mktemp("ollama"), {"models": models}) as running:
        yield running


@pytest.fixture
def real_url(program):
    ollama, url = program("ollama"), f"http://127.0.0.1:{free_port()}"
    with ollama.serving(url, "serve", OLLAMA_HOST=url, OLLAMA_NO_CLOUD="1"):
        for name, path in MODELS.items():
            template = f'TEMPLATE """{CHATML}"""\nPARAMETER num_thread 1\n'
            (ollama.project / "Modelfile").write_text(f"FROM {path()}\n{template}")
            ollama.run("create", name, OLLAMA_HOST=url)
        yield url


def answer(url, route, body):
    """The status, the last line, and the text of all lines."""
    response = httpx.post(f"{url}/api/{route}", json=body, timeout=100)
    lines = [json.loads(line) for line in response.content.splitlines()]
    text = "".join(
        line.get("response") or line.get("message", {}).get("content", "") for line in lines
    )
    return response.status_code, lines[-1], text


def test_the_same_requests_get_the_same_answers(roost, real_url):
    for route, body in REQUESTS:
        (status, ours, text), real = (answer(url, route, body) for url in (roost.url, real_url))
        theirs = real[1]
        assert (status, text) == (real[0], real[2]), (body, ours, theirs)
        assert theirs.keys() - ours.keys() <= ({"load_duration"} if route == "embed" else set())
        for key in theirs.keys() & {"model", "done", "done_reason", "prompt_eval_count"}:
            assert ours[key] == theirs[key], (body, key)
        for key in theirs.keys() & {"embedding", "embeddings"}:
            np.testing.assert_allclose(ours[key], theirs[key], atol=0.01)
    for route in ("tags", "ps"):
        ours, theirs = (
            next(
                m for m in httpx.get(f"{url}/api/{route}").json()["models"] if "embed" in m["name"]
            )
            for url in (roost.url, real_url)
        )
        assert theirs.keys() <= ours.keys()
        assert theirs["details"].keys() == ours["details"].keys()
        for key in ("format", "family", "families"):
            assert ours["details"][key] == theirs["details"][key]


def test_its_command_line_lists_shows_runs_and_stops(roost, program):
    ollama = program("ollama")
    ollama.env["OLLAMA_HOST"] = roost.url
    assert "chat:latest" in ollama.run("list")
    assert "8192" in ollama.run("show", "chat")
    assert "Paris" in ollama.run("run", "chat", "What is the capital of France?")
    assert len(json.loads(ollama.run("run", "embed", "One text"))) == 384
    assert eventually(lambda: "chat:latest" in ollama.run("ps"))
    ollama.run("stop", "chat")
    eventually(lambda: "chat:latest" not in ollama.run("ps"))
    assert "no model named" in ollama.run("run", "absent", "Hi", check=False)
