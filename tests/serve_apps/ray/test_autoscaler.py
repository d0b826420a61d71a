"""Ray's real autoscaler, with its provider that starts nodes on this machine."""

from pathlib import Path

import pytest
import ray.autoscaler
import yaml
from ray.autoscaler._private.fake_multi_node import node_provider as fake

from tests import ROOT
from tests.support.cluster import Cluster
from tests.support.models import smol_gguf
from tests.support.running import eventually, free_port

ENVIRONMENT = {
    "RAY_FAKE_CLUSTER": "1",
    "RAY_enable_autoscaler_v2": "1",
    "RAY_CLOUD_INSTANCE_ID": fake.FAKE_HEAD_NODE_ID,
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": fake.FAKE_HEAD_NODE_ID,
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}
IMPATIENT = "from placement.scheduler import fleet; fleet.RELEASE_AFTER_S = 15.0"


@pytest.mark.optin
@pytest.mark.timeout(600)
def test_blocked_demand_brings_one_node_and_an_empty_one_goes(tmp_path):
    file = tmp_path / "ray_bootstrap_config.yaml"
    spec = {"source": smol_gguf(), "context": 2048, "args": {"threads": 1}}
    options = [f"--autoscaling-config={file}"]
    (tmp_path / "sitecustomize.py").write_text(IMPATIENT)
    env = ENVIRONMENT | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    cluster = Cluster(tmp_path, env=env, head_options=options, head_ram="400MiB")
    worker = {
        "resources": {"CPU": 1, "memory": 2**32, "object_store_memory": 80_000_000},
        "labels": {"roost/name": "extra", "roost/port": str(free_port())},
        "max_workers": 2,
    }
    kinds = {"ray.head.default": {"resources": {"CPU": 1}, "max_workers": 0}, "worker": worker}
    config = {
        "cluster_name": "test",
        "provider": {
            "type": "external",
            "module": "tests.support.cluster_provider.Provider",
            "gcs_address": cluster.address,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {name: {"node_config": {}, **k} for name, k in kinds.items()},
        "max_workers": 2,
        "idle_timeout_minutes": 0.3,
    }
    config["provider"] |= {"use_node_id_as_ip": True, "disable_node_updaters": True}
    # Ray's wheel leaves out this provider's defaults.
    defaults = yaml.safe_load(
        (Path(ray.autoscaler.__file__).parent / "local/defaults.yaml").read_text()
    )
    file.write_text(yaml.safe_dump(defaults | config))
    with cluster:
        head = cluster.head
        cluster.serve({"models": {"kept": {**spec, "pinned": True}, "more": spec}})
        assert head.chat("kept")[1]["node"] == "head"
        assert head.chat("more")[1]["node"] == "extra"
        head.client.unload("more")
        eventually(lambda: head.nodes() == ["head"], 90)
        eventually(lambda: len(raylets(head)) == 1, 120)
        assert head.chat("kept")[1]["node"] == "head"
    assert (tmp_path / "logs/monitor.log").read_text().count("Adding 1 node") == 1


def raylets(node):
    return node.titled("raylet/raylet")
