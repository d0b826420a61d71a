"""Coding agents and Open WebUI, set up as docs/clients.md says, each through one small task."""

import json
import re
from pathlib import Path

import httpx
import pytest

from tests import ROOT
from tests.support.models import minilm_gguf, smol_gguf
from tests.support.running import Roost, free_port

pytestmark = pytest.mark.optin
TASK = "What does note.txt say?"
RECIPES = ROOT.joinpath("docs", "clients.md").read_text()


@pytest.fixture(scope="module")
def roost(tmp_path_factory):
    args = {"chat-template-file": str(Path(__file__).with_name("coached.jinja")), "temp": 0}
    coder = {"source": str(smol_gguf()), "context": 32768, "max_tokens": 100, "args": args}
    models = {"coder": coder, "embed": {"source": str(minilm_gguf())}}
    with Roost(tmp_path_factory.mktemp("agents"), {"models": models}) as running:
        yield running
        rows = httpx.get(f"{running.url}/metrics").text
        outcomes = re.findall(r'^roost_requests_total.*outcome="(\w+)"', rows, re.MULTILINE)
        assert set(outcomes) <= {"ok"}


def with_note(agent):
    (agent.project / "note.txt").write_text("The word is apple.\n")
    return agent


def test_codex_reads_a_file_with_a_tool(roost, program):
    codex = with_note(program("codex"))
    (settings,) = re.findall(r"```toml\n(.*?)```", RECIPES, re.DOTALL)
    (codex.home / ".codex").mkdir()
    settings = settings.replace("http://127.0.0.1:8000", roost.url)
    (codex.home / ".codex" / "config.toml").write_text(settings)
    assert "It says apple" in codex.run("exec", "--skip-git-repo-check", TASK)


def test_claude_code_reads_a_file_with_a_tool(roost, program):
    claude = with_note(program("claude"))
    address = {"ANTHROPIC_BASE_URL": roost.url, "ANTHROPIC_AUTH_TOKEN": "none"}
    assert "It says apple" in claude.run("--model", "coder", "-p", TASK, **address)


@pytest.mark.parametrize("provider", ["openai", "ollama_chat"])
def test_aider_edits_a_file(roost, program, provider):
    aider = with_note(program("aider"))
    address = {"OPENAI_API_BASE": f"{roost.url}/v1", "OPENAI_API_KEY": "none"}
    if provider == "ollama_chat":
        address = {"OLLAMA_API_BASE": roost.url}
    unattended = ("--yes-always", "--no-git", "--no-analytics", "--no-show-model-warnings")
    task = ("note.txt", "--message", "Change the word to plum.")
    printed = aider.run("--model", f"{provider}/coder", *unattended, *task, **address)
    assert (aider.project / "note.txt").read_text() == "The word is plum.\n", printed


def test_open_webui_lists_chats_and_embeds(roost, program):
    webui, port = program("open-webui"), free_port()
    url = f"http://127.0.0.1:{port}"
    settings = {
        "OLLAMA_BASE_URL": roost.url,
        "RAG_EMBEDDING_ENGINE": "ollama",
        "RAG_EMBEDDING_MODEL": "embed",
        "DATA_DIR": str(webui.home),
    }
    with (
        webui.serving(f"{url}/health", "serve", "--host", "127.0.0.1", "--port", port, **settings),
        httpx.Client(base_url=url, timeout=100) as http,
    ):

        def post(path, **body):
            return http.post(path, json=body).raise_for_status()

        account = {"name": "Admin", "email": "admin@example.com", "password": "for-the-test"}
        token = post("/api/v1/auths/signup", **account).json()["token"]
        http.headers["Authorization"] = f"Bearer {token}"
        assert "coder:latest" in {model["id"] for model in http.get("/api/models").json()["data"]}
        messages = [{"role": "user", "content": "note.txt: The word is apple."}]
        chat = post("/api/chat/completions", model="coder:latest", messages=messages, stream=True)
        events = [
            json.loads(data) for data in re.findall(r"^data: (\{.*)", chat.text, re.MULTILINE)
        ]
        said = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
        assert said == "It says apple."
        assert events[-1]["usage"]["response_token/s"] > 0
        stored = post("/api/v1/retrieval/process/text", name="note", content="The word is apple.")
        collection = stored.json()["collection_name"]
        found = post("/api/v1/retrieval/query/doc", collection_name=collection, query="Which word?")
        assert found.json()["documents"] == [["The word is apple."]]
        assert roost.instances("embed")
