"""One live Roost with small real models, shared by the gateway's tests."""

from importlib.util import find_spec
from pathlib import Path

import gguf
import pytest
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

from tests.support.models import minilm_gguf, reranker_gguf, smol_gguf
from tests.support.running import Roost
from tests.support.standins import write_projector, write_standin
from tests.support.traffic import anthropic_client, files_with_canary


def with_infill_tokens(source, target):
    reader = gguf.GGUFReader(source)
    added = {
        f"tokenizer.ggml.fim_{part}_token_id": MetadataDetails(gguf.GGUFValueType.UINT32, token)
        for token, part in enumerate(("pre", "suf", "mid"), start=3)
    }
    copy_with_new_metadata(reader, gguf.GGUFWriter(target, "llama"), added, [])
    return target


@pytest.fixture(scope="package")
def roost(tmp_path_factory):
    """It starts on a measurements file that was cut short."""
    folder = tmp_path_factory.mktemp("clients")
    tiny = {"source": str(write_standin("tiny", folder / "tiny.gguf", fill=True)), "context": 1024}
    projector = write_projector(folder / "mmproj.gguf", side=224, width=64, ffn=64)
    template = {"chat-template-file": str(Path(__file__).with_name("tools.jinja"))}
    thinking = {"chat-template-file": str(Path(__file__).with_name("thinking.jinja"))}
    models = {
        "chat": {"source": str(smol_gguf()), "context": 2048, "args": template},
        "embed": {"source": str(minilm_gguf())},
        "ids": {"source": str(minilm_gguf()), "token_input": True},
        "rank": {"source": str(reranker_gguf())},
        "seeing": tiny | {"projector": str(projector)},
        "tiny": tiny,
        "never": tiny,
        "lost": {"source": str(folder / "lost.gguf")},
        "coder": tiny | {"source": str(with_infill_tokens(tiny["source"], folder / "coder.gguf"))},
        "thinker": {"source": str(smol_gguf()), "context": 512, "args": thinking},
    }
    if find_spec("llama_cpp"):
        models["python"] = tiny | {"engine": "llama-cpp-python"}
        models["python-embed"] = models["embed"] | {"engine": "llama-cpp-python"}
    running = Roost(folder, {"models": {k: v | {"device": "cpu"} for k, v in models.items()}})
    running.home.mkdir()
    (running.home / "measurements.json").write_text('{"version": 1, "launches": [["ab')
    with running:
        yield running
    assert files_with_canary(folder) == []


@pytest.fixture(scope="package")
def claude(roost):
    with anthropic_client(roost) as client:
        yield client
