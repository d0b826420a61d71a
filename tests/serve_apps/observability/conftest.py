"""One real Roost, with keys and a --ram cap, that all the tests of this folder share."""

import shutil

import pytest

from tests.serve_apps.observability.cases import ADMIN_KEY, API_KEY, HOSTILE
from tests.support.models import minilm_gguf, smol_gguf
from tests.support.running import Roost


@pytest.fixture(scope="package")
def roost(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    chat = {"source": str(smol_gguf()), "device": "cpu", "context": 1024, "args": {"threads": 1}}
    models = {
        "chat": {**chat, "env": {"A_TOKEN": "not-for-clients"}},
        HOSTILE: chat,
        "counted": chat,
        "embedder": {"source": str(minilm_gguf()), "device": "cpu", "aliases": ["vectors"]},
        "copied": {
            "source": str(shutil.copy(minilm_gguf(), folder / "copied.gguf")),
            "device": "cpu",
        },
        "absent": {"source": "absent.gguf"},
    }
    keys = {"ROOST_API_KEY": API_KEY, "ROOST_ADMIN_KEY": ADMIN_KEY}
    with Roost(folder, {"models": models}, "--ram", "2GiB", env=keys) as running:
        yield running
