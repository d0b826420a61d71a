"""scripts/node and the shipped cluster files, with no cluster."""

import os
import shutil
import subprocess
import sys
import time
from importlib.machinery import PathFinder

import pytest
import yaml

from tests import ROOT


@pytest.mark.parametrize("name", ["cluster.yaml", "docs/deploy/aws.yaml"])
def test_the_first_start_command_keeps_a_bad_file_from_replacing_a_good_one(tmp_path, name):
    config = yaml.safe_load((ROOT / name).read_text())
    mounts = {local: tmp_path / remote[2:] for remote, local in config["file_mounts"].items()}
    mounts["scripts/node"].parent.mkdir()
    shutil.copy(ROOT / "scripts/node", mounts["scripts/node"])
    (tmp_path / "roost-venv").symlink_to(sys.prefix)

    def up(text):
        mounts["models.yaml"].write_text(text)
        first, env = config["head_start_ray_commands"][0], os.environ | {"HOME": str(tmp_path)}
        return subprocess.run(first, shell=True, env=env, capture_output=True, text=True)

    sound = "models: {a: {source: a.gguf}}"
    assert up(sound).returncode == 0
    refused = up("models: {a: {sorce: a.gguf}}")
    assert refused.returncode == 2 and "did you mean 'source'" in refused.stderr
    assert [path.read_text() for path in tmp_path.glob("*.yaml")] == [sound]


def test_an_install_sets_aside_what_an_earlier_release_left_in_the_way_of_a_module(tmp_path):
    def ship(*paths):
        for path in paths:
            (source / path).parent.mkdir(parents=True, exist_ok=True)
            (source / path).touch()
        return set(paths)

    source, venv = tmp_path / "roost-source", tmp_path / "roost-venv/bin"
    stale = ship("fit/joined/__init__.py", "placement/split.py")
    kept = ship("fit/joined/notes.txt", "roost/__init__.py", "serve_apps/a/__init__.py")
    time.sleep(1.1)  # The script compares whole seconds.
    kept |= ship("fit/joined.py", "placement/split/__init__.py", "pyproject.toml")
    kept |= ship("constraints.txt", "roost.py")  # The second is a user's script.
    venv.mkdir(parents=True)
    for program in ("pip", "python"):
        (venv / program).symlink_to(shutil.which("true"))
    env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    subprocess.run(
        ["sh", shutil.copy(ROOT / "scripts/node", source), "install"], env=env, check=True
    )
    left = {str(path.relative_to(source)) for path in source.rglob("*.*")}
    assert left == kept | {f"{path}.stale" for path in stale}
    assert PathFinder.find_spec("joined", [str(source / "fit")]).origin.endswith("joined.py")


def test_a_kuberay_worker_builds_with_the_gpu_and_the_cache_that_ray_then_has():
    _, cluster, _ = yaml.safe_load_all((ROOT / "docs/deploy/kuberay.yaml").read_text())
    pod = cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]
    (build,), (ray,) = pod["initContainers"], pod["containers"]
    assert build["command"] == ["roost", "doctor", "--fix"]
    assert build["resources"]["limits"]["nvidia.com/gpu"]
    for key in ("image", "resources", "volumeMounts"):
        assert build[key] == ray[key]
