"""One live Roost with real engines. Each test applies the catalogue that it needs."""

import pytest

from fit.units import MiB
from tests.support.hub import running_hub
from tests.support.models import smol_gguf
from tests.support.running import Roost, eventually
from tests.support.standins import write_standin
from tests.support.traffic import apply, files_with_canary

CAP_BYTES = 700 * MiB
STALL_S = 3.0


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    path = write_standin("tiny", tmp_path_factory.mktemp("tiny") / "tiny.gguf", fill=True)
    return {"source": str(path), "device": "cpu", "context": 2048, "args": {"threads": 1}}


@pytest.fixture(scope="package")
def endless(tiny):
    """Slow enough to be caught in the middle of an answer."""
    args = {"threads": 1, "ignore-eos": True}
    return tiny | {"source": str(smol_gguf()), "args": args, "repack": False, "prompt_cache": 0}


@pytest.fixture(scope="package")
def hub():
    with running_hub() as running:
        yield running


@pytest.fixture(scope="package")
def live(tmp_path_factory, hub):
    folder = tmp_path_factory.mktemp("faults")
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(folder / "hf"), "HF_HUB_OFFLINE": "0"}
    env["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
    with Roost(folder, {"models": {}}, "--ram", str(CAP_BYTES), env=env) as running:
        yield running
    assert files_with_canary(folder) == []


@pytest.fixture
def serve(live):
    """`serve(policy, NAME=SETTINGS, ...)` returns the Roost. No model outlives its test."""

    def change(policy=None, **models):
        apply(live, {"models": models, "policy": policy or {}})
        return live

    yield change
    change()
    eventually(lambda: not live.instances())
