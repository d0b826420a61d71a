"""Fixtures that run `roost doctor` on a fake NVML."""

import json

import pytest

from roost.cli import main
from serve_apps.engines.llama_cpp.installed import visible_cards
from tests.support.fake_nvml import FakeNvml, card


@pytest.fixture(autouse=True)
def nvml(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROOST_HOME", str(tmp_path_factory.getbasetemp() / "doctor-home"))
    visible_cards.cache_clear()
    yield FakeNvml(tmp_path / "nvml", [card()]).install(monkeypatch)
    visible_cards.cache_clear()


@pytest.fixture
def doctor(capsys, tmp_path):
    """Runs it with this catalogue, and gives each subject's last finding, and `said` on stderr."""

    def run(*options, **catalogue):
        if catalogue:
            catalogue.setdefault("models", {"m": {"source": "hf://org/repo"}})
            (tmp_path / "models.yaml").write_text(json.dumps(catalogue, default=str))
        visible_cards.cache_clear()
        status = main(["doctor", "--json", *options])
        output = capsys.readouterr()
        report = json.loads(output.out)
        assert status == (not report["ok"])
        assert all(each["command"] for each in report["findings"] if each["level"] != "ok")
        return (
            {each["subject"]: each for each in report["findings"]} | report | {"said": output.err}
        )

    return run
