"""Fixtures for running commands with no Roost: a tiny model, and an empty folder."""

import pytest

from roost.cli import main
from tests.support.running import free_port
from tests.support.standins import write_standin


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    return write_standin("tiny", tmp_path_factory.mktemp("tiny") / "tiny.gguf", fill=True)


@pytest.fixture
def roost(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, with no Roost running. Gives all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROOST_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ROOST_URL", f"http://127.0.0.1:{free_port()}")

    def run(*arguments, status=0):
        found, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert found == status, printed
        return printed.out if "--json" in arguments else "".join(printed)

    return run
