"""Every notebook runs, and is saved with its plots."""

import os
import re
import subprocess
import sys
import uuid

import nbformat
import psutil
import pytest

import roost
from tests.notebooks.running import NOTEBOOKS, executed
from tests.support.models import smol_gguf
from tests.support.running import MARK, alive, eventually

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def marked(mark):
    processes = psutil.process_iter(["environ"])
    return [p for p in processes if (p.info["environ"] or {}).get(MARK) == mark and alive(p)]


@each_notebook
def test_it_runs_without_warnings_and_leaves_nothing_behind(path):
    smol_gguf()
    mark = uuid.uuid4().hex
    notebook = executed(path, **{MARK: mark})
    assert [output["text"] for output in outputs(notebook) if output.get("name") == "stderr"] == []
    assert plots(notebook) == plots(nbformat.read(path, as_version=4)) > 0
    eventually(lambda: not marked(mark))


@each_notebook
def test_it_uses_the_public_api_and_its_outputs_hold_no_paths(path):
    notebook = nbformat.read(path, as_version=4)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", code, re.MULTILINE))
    assert imported == {"roost", "pandas", "matplotlib"}
    assert set(re.findall(r"\broost\.(\w+)", code)) <= set(roost.__all__)
    assert not re.search(r"\._[a-z]", code)
    for output in outputs(notebook):
        output.get("data", {}).pop("image/png", None)
        assert not re.search(r"(?<![<\w])/[a-z]+/\w", str(output))


@pytest.mark.optin
def test_a_started_roost_ends_with_a_python_that_is_killed(tmp_path):
    mark = uuid.uuid4().hex
    config = {"models": {"m": {"source": str(smol_gguf())}}}
    script = f"import os, roost; roost.start({config}).load('m'); os.kill(os.getpid(), 9)"
    env = {**os.environ, MARK: mark, "ROOST_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", script], env=env).returncode == -9
    eventually(lambda: not marked(mark))
