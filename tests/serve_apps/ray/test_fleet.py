"""Names and settings of nodes, what is asked of the autoscaler, and the files that deploy Roost."""

from unittest.mock import Mock

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.exceptions import ActorUnavailableError
from ray.serve.schema import ServeDeploySchema
from starlette.requests import Request

from fit.launch import Engine
from fit.snapshot import Capabilities
from fit.units import GiB
from placement.config.catalogue import Catalogue
from placement.errors import InputError
from placement.probes import Prober
from placement.scheduler.commands import AskForNode
from roost.cli import main
from roost.deploy import Arguments
from serve_apps.ray.cluster import proxy, reconciler
from serve_apps.ray.cluster.autoscaling import Bounds, bundles_for, launcher_bounds
from serve_apps.ray.cluster.ingress import Ingress
from serve_apps.ray.node_registry import NodeRegistry, RayNode
from serve_apps.runner.split_network import SplitNetwork, permitted
from serve_apps.settings import NodeSettings
from tests import ROOT

COMMON = NodeSettings(host="10.0.0.1", port=8000, keys=None, secret="s", ram_limit_bytes=GiB)


def ray_node(id, ip, hostname="box", resources=None, **labels):
    labels = {f"roost/{key}": value for key, value in labels.items()}
    return RayNode(id=id, hostname=hostname, ip=ip, resources=resources or {}, labels=labels)


def ids(registry):
    return {name: ray_node.id for name, ray_node in registry.items()}


def test_a_node_that_returns_takes_its_name_before_ray_has_missed_it():
    registry, old, new = NodeRegistry(), ray_node("z", "10.0.0.2"), ray_node("a", "10.0.0.2")
    assert ids(registry.update([old], {})) == {"box": "z"}
    assert ids(registry.update([new, old], {"z": "box"}, silent={"box"})) == {"box": "a"}
    assert ids(registry.update([new], {"a": "box"})) == {"box": "a"}


@pytest.mark.parametrize("order", [1, -1])
def test_a_returned_node_keeps_its_runner_while_the_old_one_is_being_deleted(order):
    live = [ray_node("z", "10.0.0.2"), ray_node("a", "10.0.0.2")][::order]
    assert ids(NodeRegistry().update(live, {"z": "box", "a": "box"}, leaving={"z"})) == {"box": "a"}


def test_a_node_that_returns_before_it_is_missed_is_not_named_as_a_second_one():
    registry, old, new = NodeRegistry(), ray_node("z", "10.0.0.2"), ray_node("a", "10.0.0.2")
    assert registry.settled([old, new], {"z": "box"}, (), 0.0) == [old]
    assert registry.settled([old, new], {"z": "box"}, {"box"}, 7.0) == [old, new]
    assert registry.settled([old, new], {"z": "box"}, (), 13.0) == [old, new]


def test_nodes_on_one_machine_each_get_a_runner():
    nodes = [ray_node(id, "10.0.0.2") for id in "123"]
    expected = {"box": "1", "box-10.0.0.2": "2", "box-3": "3"}
    assert ids(NodeRegistry().update(nodes, {})) == expected
    assert ids(NodeRegistry().update(nodes, {"1": "box"})) == expected


def test_namesakes_keep_their_names_through_absences_and_a_new_reconciler():
    registry, first, second = NodeRegistry(), ray_node("1", "10.0.0.9"), ray_node("2", "10.0.0.2")
    registry.update([first], {})
    both = {"box": "1", "box-10.0.0.2": "2"}
    assert ids(registry.update([second, first], {"1": "box"})) == both
    assert ids(registry.update([second], {"2": "box-10.0.0.2"})) == {"box-10.0.0.2": "2"}
    assert ids(registry.update([second, first], {"2": "box-10.0.0.2"})) == both
    assert ids(NodeRegistry().update([second, first], {v: k for k, v in both.items()})) == both


def test_labels_override_the_common_settings():
    settings = ray_node("1", "10.0.0.2", port="9000", ram="24GiB").settings(COMMON)
    assert (settings.host, settings.port, settings.ram_limit_bytes) == ("10.0.0.2", 9000, 24 * GiB)
    assert ray_node("1", "10.0.0.2").settings(COMMON).ram_limit_bytes == GiB


@pytest.mark.parametrize(
    "labels", [{"port": "http"}, {"peer-port": "70000"}, {"ram": "lots"}, {"gpus": "all"}]
)
def test_a_bad_label_is_named(labels):
    with pytest.raises(InputError, match=f"roost/{next(iter(labels))}"):
        ray_node("1", "10.0.0.2", **labels).settings(COMMON)


@pytest.mark.parametrize(
    ("host", "trusted", "splits"),
    [
        ("10.0.0.2", "10.0.0.0/24", True),
        ("10.0.1.2", "10.0.0.0/24", False),
        ("10.0.0.2", None, False),
        ("fd00::2", "10.0.0.0/24", False),
        ("a.example", "0.0.0.0/0", False),
    ],
)
def test_only_a_node_on_the_trusted_network_takes_part_in_splits(host, trusted, splits):
    engines = {Engine.VLLM: Capabilities(multi_node=True)}
    assert permitted(engines, SplitNetwork(host, {}), trusted)[Engine.VLLM].multi_node is splits
    assert not permitted(engines, None, trusted)[Engine.VLLM].multi_node


def test_the_share_that_rays_memory_monitor_wants_is_not_free():
    assert Prober().sample({}).ram.free_bytes > 0
    assert Prober(reserve_share=1.0).sample({}).ram.free_bytes == 0


def test_a_request_fills_the_nodes_in_service_and_adds_one():
    serving = [ray_node("1", "", resources={"CPU": 8, "GPU": 2, "memory": 100})]
    cpu, gpu = (AskForNode(model="m", gpu=gpu, need_bytes=50) for gpu in (False, True))
    assert bundles_for([], serving) == []
    assert bundles_for([cpu], serving) == [{"CPU": 8, "GPU": 2}, {"CPU": 1, "memory": 50}]
    assert bundles_for([cpu, gpu], serving) == [{"CPU": 8, "GPU": 2}, {"GPU": 1}]


@pytest.mark.parametrize(
    ("name", "bounds"),
    [("cluster.yaml", Bounds(False, 2)), ("docs/deploy/aws.yaml", Bounds(True, 1))],
)
def test_the_launcher_files_suit_ray_and_ship_every_package(tmp_path, name, bounds):
    config = yaml.safe_load((ROOT / name).read_text())
    shipped = set(config["file_mounts"].values())
    config = prepare_config(config)
    validate_config(config)
    assert shipped >= {path.parent.name for path in ROOT.glob("*/py.typed")}
    assert all((ROOT / path).exists() for path in shipped)
    (tmp_path / "bootstrap.yaml").write_text(yaml.safe_dump(config))
    assert launcher_bounds(tmp_path / "bootstrap.yaml") == bounds


def test_the_serve_files_suit_serve_and_roost():
    files = next(yaml.safe_load_all((ROOT / "docs/deploy/kuberay.yaml").read_text()))["data"]
    assert Catalogue.model_validate(yaml.safe_load(files["models.yaml"])).models
    for text in (files["serve.yaml"], (ROOT / "docs/deploy/serve.yaml").read_text()):
        (application,) = ServeDeploySchema.model_validate(yaml.safe_load(text)).applications
        assert Arguments.model_validate(application.args).config.name.endswith("models.yaml")


@pytest.mark.parametrize(("api", "admin"), [("", ""), ("k", ""), ("", "k"), ("k", "k")])
def test_listening_beyond_loopback_needs_two_different_keys(monkeypatch, capsys, api, admin):
    monkeypatch.setenv("ROOST_API_KEY", api)
    monkeypatch.setenv("ROOST_ADMIN_KEY", admin)
    assert main(["serve", str(ROOT / "models.yaml"), "--host", "0.0.0.0"]) == 2
    assert "different ROOST_ADMIN_KEY" in capsys.readouterr().err


def test_roost_leaves_port_8000_only_to_a_proxy_that_has_it_already(monkeypatch):
    for running, port in (
        (None, 8000),
        (("", 9000), 8000),
        (("", 8000), 8001),
    ):
        monkeypatch.setattr(proxy, "proxy_address", lambda running=running: running)
        assert (proxy.gateway_port(None), proxy.gateway_port(7000)) == (port, 7000)
    with pytest.raises(InputError, match="proxy listens on port 8000"):
        proxy.gateway_port(8000)


@pytest.mark.parametrize(("client", "status"), [("192.0.2.7", 403), ("127.0.0.1", 200)])
async def test_a_public_proxy_does_not_open_a_roost_without_keys(client, status):
    ingress = object.__new__(Ingress)
    vars(ingress).update(_keyed=False, _url="http://127.0.0.1:1", _session=None)
    scope = {"type": "http", "raw_path": b"/llm/v1/models", "root_path": "/llm"}
    request = Request(scope | {"query_string": b"", "client": (client, 1)})
    assert (await ingress(request)).status_code == status


def test_a_deployment_waits_for_a_controller_that_is_still_restarting(monkeypatch):
    def get(answer):
        if isinstance(answer, Exception):
            raise answer
        return answer

    monkeypatch.setattr(reconciler.ray, "get", get)
    controller, catalogue = Mock(), Catalogue(models={})
    restarting = ActorUnavailableError("The actor is restarting.", None)
    controller.snapshot.remote.side_effect = [restarting, Mock(nodes=["head"])]
    controller.apply.remote.return_value = {"added": ["chat"]}
    controller.objection.remote.return_value = None
    run = Mock(options="the same", catalogue=catalogue)
    changes = reconciler.Redeployer(run, controller).deploy(catalogue, "the same")
    assert changes == {"added": ["chat"]}
