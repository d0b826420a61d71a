"""Every notebook runs, gives the figures that its text relies on, and is saved with its plots."""

import os
import re
import subprocess
import sys
import uuid

import nbformat
import psutil
import pytest

import roost
from tests.roost.api.running import NOTEBOOKS, executed
from tests.support.models import smol_gguf
from tests.support.running import MARK, alive, eventually

pytestmark = pytest.mark.slow

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

CHECKS = {
    "1": """
assert largest.loc["llama-3.1-8b", "1 x H100"] == 131072, largest
assert largest.loc["qwen3-32b", "1 x RTX 4090"] == 16384, largest
assert pd.isna(largest.loc["llama-3.3-70b", "1 x RTX 5090"]), largest
dense, experts = speeds["qwen3-32b"], speeds["qwen3-30b-a3b"]
assert 35 < dense[24] < 50 and dense[12] < dense[24] / 5, dense
assert experts[24] / 4 < experts[12] < experts[24], experts
assert sizing.winner["gpu"] == "RTX 4090" and 2 < sizing.winner["most_s"] <= 10, sizing
assert list(sizing.to_frame()["verdict"][:2]) == ["misses", "misses"], sizing.to_frame()
""",
    "2": """
assert len(table) == 16 and sizing.winner["runs"] == 6, table
assert sizing.winner["least_s"] < sizing.winner["most_s"] <= 5, sizing
assert sizing.winner["weights"] == "AWQ" and sizing.winner["price"] < 1.2, sizing
assert (table[table["price"] < sizing.winner["price"]]["most_s"].fillna(999) > 5).all(), table
assert 1.2 * sizing.winner["price"] < full.winner["price"] < 3, full
assert table.loc["1 x RTX 4090, 192 GiB, AWQ", "most_s"] < 10, table
assert table.loc["1 x RTX 4090, 32 GiB", "most_s"] > 20, table
assert sizing.models()["requests"].sum() == (trace["time_s"] >= 600).sum()
""",
    "3": """
assert (means.loc["floor"] < 0.2).all() and (means.loc["lru"] > 10).all(), means
assert (means.loc["lru"] > 3 * means.loc["roost"]).all(), means
assert (means.loc["lru"] > 3 * means.loc["lru-sleep"]).all(), means
assert runs["roost"].failures == 0 and runs["static"].failures > 20
assert runs["roost"].json["wakes"] > 0 == runs["lru"].json["wakes"]
""",
    # Real times vary with the machine's load, so only counts and simulated times are checked.
    "4": """
assert 0 < len(recorded) == len(both) <= 30 and (both.mean() > 0).all(), both
assert list(table["requests"]) == [len(recorded)] * 4, table
assert table.loc["no parking", "wakes"] == 0, table
assert list(sizing.to_frame()["price"]) == [0.06, 0.09, 0.5], sizing.to_frame()
assert sizing.json["trace"]["requests"] == len(recorded)
""",
}
"""Run as each notebook's last cell."""


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def marked(mark):
    processes = psutil.process_iter(["environ"])
    return [p for p in processes if (p.info["environ"] or {}).get(MARK) == mark and alive(p)]


@each_notebook
def test_it_gives_its_figures_without_warnings_and_leaves_nothing_behind(path):
    smol_gguf()
    mark = uuid.uuid4().hex
    notebook = executed(path, CHECKS[path.name[0]], **{MARK: mark})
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
