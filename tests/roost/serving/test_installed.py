"""Roost installed outside the checkout. Dependencies are borrowed from this environment."""

import subprocess
import sys
import sysconfig

import pytest

from tests import ROOT
from tests.support.models import SMOL
from tests.support.running import Roost


def run(*command):
    subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_roost_serves_the_shipped_catalogue(tmp_path, source):
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        run("hatchling", "build", "--target", "wheel", "--directory", tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    venv = tmp_path / "venv"
    run("venv", "--without-pip", venv)
    run("pip", "--python", venv / "bin/python", "install", "--no-deps", requirement)
    (packages,) = venv.glob("lib/*/site-packages")
    # A path named here is searched, but its own .pth files, which name the checkout, are not.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    roost = Roost(tmp_path / "run", {}, program=[venv / "bin/roost"])
    roost.config.write_text((ROOT / "models.yaml").read_text())
    assert SMOL in roost.config.read_text()
    with roost:
        reply = roost.chat("smol", "What is the capital of France?", max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        engine = next(p for p in roost.processes() if p.pid == roost.instances()[0]["pid"])
        assert str(packages) in " ".join(engine.cmdline())
