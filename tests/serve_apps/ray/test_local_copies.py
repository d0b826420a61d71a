"""Two nodes that see different files under one path. Needs root, for a mount namespace."""

import shutil

import pytest

from tests.support.cluster import Cluster
from tests.support.running import eventually
from tests.support.standins import write_standin

pytestmark = [pytest.mark.optin, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    for name in ("models", "workers"):
        (folder / name).mkdir()
        write_standin("tiny", folder / name / "tiny.gguf", fill=True, layers=len(name) - 5)
    shutil.copy(folder / "workers/tiny.gguf", folder / "workers/own.gguf")
    bind = f'mount --bind {folder}/workers {folder}/models && exec "$@"'
    with Cluster(folder, head_ram="1GiB") as cluster:
        cluster.add("worker", prefix=["unshare", "--mount", "sh", "-c", bind, "sh"]).started()
        yield cluster


def test_serve_fails_and_leaves_if_no_named_model_can_be_served(cluster):
    joining = ("--address", cluster.address, "--port", 0, "--detach")
    started = cluster.run("roost", "serve", "typo.gguf", *joining)
    assert started.returncode == 1
    assert "none of the models can be served" in started.stderr and "serving" not in started.stdout
    eventually(lambda: not cluster.head.client.listening(), 60)


def test_status_apply_and_logs_know_each_nodes_files(cluster):
    head, folder = cluster.head, cluster.folder
    models = {"tiny": {"source": "models/tiny.gguf", "context": 512}}
    cluster.serve({"models": models})

    def warning():
        return head.client.status()["models"][0]["warning"]

    assert "worker, whose copy differs from that on head" in eventually(warning)
    assert "whose copy differs" in cluster.run("roost", "status").stdout
    shutil.copy(folder / "workers/tiny.gguf", folder / "models/tiny.gguf")
    eventually(lambda: not warning(), 60)

    for name, status in (("nowhere", 2), ("own", 0)):
        cluster.write({"models": models | {name: {"source": f"models/{name}.gguf"}}})
        assert cluster.run("roost", "apply", cluster.config).returncode == status
    eventually(lambda: "own" in [model.id for model in head.openai.models.list()])
    assert head.chat("own")[1]["node"] == "worker"
    (log,) = head.client.logs("own", 1000)["logs"]
    assert log["node"] == "worker" and "own.gguf" in log["text"]
