"""Fixtures for tests that start real engines without Ray."""

import pytest

from tests.support.engines import running_host
from tests.support.standins import write_standin


@pytest.fixture(scope="package", autouse=True)
def private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROOST_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_standin("tiny", tmp_path_factory.mktemp("tiny") / "tiny.gguf", fill=True)


@pytest.fixture
async def host(tmp_path):
    async with running_host(tmp_path / "logs") as host:
        yield host
