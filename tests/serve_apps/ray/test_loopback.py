"""One real Ray cluster of three nodes on loopback. Each test leaves it whole for the next."""

import contextlib
import json
import signal
import time
import urllib.error
import urllib.request

import grpc
import openai
import psutil
import pytest
import yaml

from fit.units import GiB
from roost.client import Client, Refused
from serve_apps.ray.cluster.reconciler import ROUND_S
from tests import ROOT
from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import API_KEY, START_S, Cluster, Gateway
from tests.support.cluster_load import SteadyLoad, endless_stream
from tests.support.fake_nvml import FakeNvml, card
from tests.support.fake_vllm import FakeVllm
from tests.support.loopback import hosts_tried, watch_hosts
from tests.support.running import alive, eventually
from tests.support.standins import write_standin

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    watched = watch_hosts(folder)
    nvml = FakeNvml(folder / "nvml", [card(24 * GiB), card(24 * GiB)])
    with_gpus = nvml.environment(watched)
    tiny = write_standin("tiny", folder / "tiny.gguf", fill=True)
    # Its KV cache, 32 GiB, is what no one card holds.
    wide = {"head_dim": 256, "num_hidden_layers": 16, "max_position_embeddings": 2**20}
    huge = write_checkpoint(folder / "huge", **wide)
    small = {"source": tiny, "device": "cpu", "context": 8192, "args": {"threads": 1}}
    with Cluster(folder, env=watched) as cluster:
        cluster.vllm = FakeVllm(folder / "vllm", nvml)
        cluster.catalogue = {
            "models": {
                "tiny": small,
                "twin": {**small, "replicas": {"min": 2, "max": 2}},
                "huge": {"source": huge, "engine": "vllm", "context": 2**20, "offload": "never"},
                "hot": {
                    "source": huge,
                    "engine": "vllm",
                    "context": 512,
                    "slots": 1,
                    "replicas": {"max": 2},
                },
            },
            "engines": {"vllm": {"binary": cluster.vllm.binary}},
            "policy": {
                "trusted_network": "127.0.0.0/8",
                "ram_headroom": "256MiB",
                "start_ahead": False,
            },
        }
        for index, name in enumerate("ab"):
            env = {**with_gpus, "CUDA_VISIBLE_DEVICES": str(index)}
            cluster.add(name, ["--num-gpus=1"], env=env)
        cluster.serve(cluster.catalogue)
        yield cluster


def other_worker(cluster, name):
    return cluster.nodes["b" if name == "a" else "a"]


def test_every_gateway_answers_for_a_model_on_a_worker(cluster):
    answers = [node.chat("tiny") for node in cluster.nodes.values()]
    assert len({reply.choices[0].message.content for reply, _ in answers}) == 1
    (node,) = {placement["node"] for _, placement in answers}
    assert node in "ab"
    stream, _ = cluster.head.chat("tiny", stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)
    assert text == answers[0][0].choices[0].message.content


def test_an_error_crosses_the_hop_whole(cluster):
    errors = []
    for node in cluster.nodes.values():
        with pytest.raises(openai.BadRequestError) as raised:
            node.chat("tiny", extra_body={"grammar": "root ::= ("})
        errors.append(raised.value.body)
    assert errors[0]["code"] == "invalid_request" and "grammar" in errors[0]["message"]
    assert errors == [errors[0]] * 3


def test_a_named_key_works_on_every_gateway_and_its_use_is_added_up(cluster):
    added = cluster.nodes["a"].client.change_key("add", "ann")
    users = [Gateway(node.url, added["key"]) for node in cluster.nodes.values()]
    assert added["unreached"] == [] and all(user.chat("tiny") for user in users)
    listed = {row["name"]: row for row in cluster.head.client.keys()["keys"]}
    assert listed["ann"]["requests"] == 3
    cluster.nodes["b"].client.change_key("revoke", "ann")
    for user in users:
        with pytest.raises(openai.AuthenticationError):
            user.chat("tiny")


def test_a_client_that_leaves_frees_its_place_on_the_other_node(cluster):
    stream, _ = endless_stream(cluster.head, "tiny")
    stream.close()
    eventually(lambda: not cluster.head.instances("tiny")[0]["running"])


def test_a_conversation_stays_on_its_replica_and_new_ones_avoid_the_load(cluster):
    eventually(lambda: len(cluster.head.instances("twin", "ready")) == 2, 60)
    homes = set()
    for topic in range(12):
        messages, nodes = [], set()
        for gateway in cluster.nodes.values():
            messages += [{"role": "user", "content": f"About {topic}"}]
            nodes.add(gateway.chat("twin", messages)[1]["node"])
            messages += [{"role": "assistant", "content": "Yes."}]
        homes.add(frozenset(nodes))
    assert homes == {frozenset("a"), frozenset("b")}

    stream, busy = endless_stream(cluster.head, "twin")
    with stream:
        assert busy not in {cluster.head.chat("twin", f"New {n}")[1]["node"] for n in range(4)}


def test_a_hot_model_gains_a_replica_on_the_other_node(cluster):
    cluster.vllm.behave("hot", weights=GiB, token_s=0.05)
    with SteadyLoad("hot", [cluster.head] * 6, pause_s=0) as load:
        eventually(lambda: load.failures or {r.node for r in load.results} == {"a", "b"}, 30)
    assert not load.failures, cluster.head.client.status()["decisions"]
    assert len(cluster.head.instances("hot")) == 2
    cluster.head.client.unload("hot")


def test_the_runner_reserves_its_gpus(cluster):
    script = "import ray; ray.init(); print(ray.cluster_resources(), ray.available_resources())"
    total, free = (
        cluster.run("python", "-c", script, env={"RAY_ADDRESS": cluster.address})
        .stdout.splitlines()[-1]
        .split("} {")
    )
    assert "'GPU': 2.0" in total
    assert "'GPU'" not in free


def test_vllm_is_split_across_nodes_and_ends_as_one(cluster):
    cluster.vllm.behave("huge", token_s=0.05)
    stream, placement = cluster.head.chat("huge", stream=True, max_tokens=2000)
    assert {device.split("/")[0] for device in placement["devices"].split(",")} == {"a", "b"}
    first, later = sorted(
        cluster.vllm.events("starting")[-2:], key=lambda e: e["args"]["node_rank"]
    )
    follower = other_worker(cluster, placement["node"])
    assert later["args"]["headless"] and later["env"]["VLLM_HOST_IP"] == follower.ip
    assert later["args"]["master_addr"] == cluster.nodes[placement["node"]].ip
    assert later["args"]["master_port"] == first["args"]["master_port"]

    parts = {i["node"]: psutil.Process(i["pid"]) for i in cluster.head.instances("huge")}
    parts[follower.name].kill()
    with pytest.raises(openai.APIError, match="split over") as raised:
        list(stream)
    assert raised.value.code == "engine_failed"
    assert cluster.head.chat("huge")[1]["instance"] != placement["instance"]
    assert not any(map(alive, parts.values()))
    cluster.head.client.unload("huge")
    eventually(lambda: not cluster.head.instances("huge"))


def test_no_port_serves_without_a_credential(cluster):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body = json.dumps({"model": "tiny", "prompt": "Hi", "max_tokens": 1}).encode()
    node = cluster.nodes[cluster.head.chat("tiny")[1]["node"]]
    refusals = []
    for process in node.processes():
        sockets = []
        with contextlib.suppress(psutil.Error):  # An engine may be on its way out.
            sockets = process.net_connections("tcp")
        for listener in sockets:
            if listener.status != psutil.CONN_LISTEN:
                continue
            ip = listener.laddr.ip.removeprefix("::ffff:")
            target = f"{ip if ip.startswith('127.') else node.ip}:{listener.laddr.port}"
            try:
                status = opener.open(f"http://{target}/v1/completions", body, 10).status
            except urllib.error.HTTPError as error:
                status = error.code
            except Exception:  # It speaks gRPC, so try what Serve and Ray take commands by.
                status = {rpc_status(target, method) for method in COMMANDS} - {"UNIMPLEMENTED"}
                assert status <= {"UNAUTHENTICATED"}, (process.cmdline(), status)
                status = bool(status) and "grpc"
            assert status != 200, process.cmdline()
            refusals += [status] if "Runner" in process.cmdline()[0] else []
    assert sorted(refusals, key=str) == [401, 401, "grpc", "grpc"]
    with pytest.raises(Refused, match="admin key"):
        Client(node.url, API_KEY).unload("tiny")


COMMANDS = (
    "/ray.serve.ASGIService/HandleRequest",
    "/ray.rpc.CoreWorkerService/GetCoreWorkerStats",
    "/ray.rpc.NodeManagerService/GetSystemConfig",
    "/ray.rpc.ObjectManagerService/Pull",
)


def rpc_status(target, method):
    with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary(method)(b"", timeout=20)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def test_a_second_roost_is_refused(cluster):
    again = cluster.run("roost", "serve", "--address", cluster.address, "--port", 0)
    assert again.returncode == 1
    assert "already runs on this cluster" in again.stderr


def test_apply_spares_what_did_not_change_and_outlives_the_controller(cluster):
    head, models = cluster.head, cluster.catalogue["models"]
    head.chat("tiny")
    pid = head.instances("tiny")[0]["pid"]
    cluster.config.write_text("models: {tiny: {sorce: x.gguf}}")
    assert cluster.run("roost", "apply", cluster.config).returncode == 2
    models["fresh"] = models["tiny"]
    del models["twin"]
    cluster.write(cluster.catalogue)
    applied = cluster.run("roost", "apply", cluster.config)
    assert applied.stdout.splitlines() == ["added: fresh", "removed: twin"], applied.stderr

    with SteadyLoad("tiny", cluster.nodes.values()) as load:
        load.answered()
        (controller,) = head.titled("ray::Controller")
        controller.kill()
        assert cluster.nodes["a"].chat("fresh")[1]["model"] == "fresh"
        cluster.settle()
        load.answered()
    assert not load.failures
    print(f"slowest warm request: {max(r.ended_at - r.began_at for r in load.results):.2f} s")
    assert not alive(controller)
    assert [instance["pid"] for instance in head.instances("tiny")] == [pid]
    eventually(lambda: not head.instances("twin"))
    with pytest.raises(openai.NotFoundError):
        cluster.nodes["b"].chat("twin")


def test_a_drained_node_is_emptied_and_no_request_fails(cluster):
    node = cluster.nodes[cluster.head.chat("tiny")[1]["node"]]
    assert cluster.run("roost", "drain", "nowhere").returncode == 2
    with SteadyLoad("tiny", cluster.nodes.values()) as load:
        load.answered()
        drained = cluster.run("roost", "drain", node.name)
        load.answered()
    try:
        assert drained.returncode == 0, drained.stderr
        assert not load.failures
        assert node.name not in {instance["node"] for instance in cluster.head.instances()}
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{node.url}/health/ready"
            )
    finally:
        cluster.head.client.drain(node.ip, "undo")
    assert not any(each["drain"] for each in cluster.head.client.status()["nodes"])


@pytest.mark.optin
def test_ray_drain_node_moves_the_models_and_the_runner_leaves(cluster):
    node = cluster.nodes[cluster.head.chat("tiny")[1]["node"]]
    (raylet,), (runner,) = node.titled("raylet"), node.titled("Runner")
    (id,) = (flag for flag in raylet.cmdline() if flag.startswith("--node_id="))
    reason = ("--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "a test")
    with SteadyLoad("tiny", [cluster.head, other_worker(cluster, node.name)]) as load:
        load.answered()
        where = ("--address", cluster.address, id.replace("_", "-"))
        told = cluster.run("ray", "drain-node", *where, *reason)
        assert told.returncode == 0, told.stderr
        try:
            eventually(lambda: not alive(runner), 120)
            status = cluster.head.client.status()
            load.answered()
        finally:
            node.kill()
            node.start()
    assert not load.failures
    assert node.name not in {each["name"] for each in status["nodes"] + status["lost_nodes"]}
    eventually(node.client.healthy, START_S)
    cluster.settle()


@pytest.mark.optin
def test_a_frozen_controller_is_replaced(cluster):
    (controller,) = cluster.head.titled("ray::Controller")
    controller.suspend()
    eventually(lambda: not cluster.nodes["a"].client.healthy(), 15)
    eventually(lambda: not alive(controller), 60)
    cluster.settle()
    assert cluster.nodes["a"].chat("tiny")[0].choices


@pytest.mark.optin
def test_a_runner_leaves_with_its_raylet(cluster):
    node = cluster.nodes[cluster.head.chat("tiny")[1]["node"]]
    engine = psutil.Process(cluster.head.instances("tiny")[0]["pid"])
    (runner,) = node.titled("Runner")
    node.processes()
    runner.parent().kill()
    try:
        eventually(lambda: not alive(runner) and not alive(engine), 15)
    finally:
        node.kill()
        node.start()
    eventually(node.client.healthy, START_S)
    cluster.settle()


def test_a_new_reconciler_takes_over_the_runners(cluster):
    runners = {process for node in cluster.nodes.values() for process in node.titled("Runner")}
    (reconciler,) = cluster.head.titled("RoostKeeper")
    reconciler.kill()
    eventually(lambda: set(cluster.head.titled("RoostKeeper")) - {reconciler}, START_S)
    time.sleep(3 * ROUND_S)
    assert len(runners) == 3
    assert all(map(alive, runners))


@pytest.mark.parametrize("fault", ["frozen", "killed"])
def test_a_lost_worker_fails_only_its_streams_and_returns_without_a_duplicate(cluster, fault):
    victim = cluster.nodes[cluster.head.chat("tiny")[1]["node"]]
    with SteadyLoad("tiny", [cluster.head, other_worker(cluster, victim.name)]) as load:
        load.answered()
        victim.processes()
        stream, _ = endless_stream(cluster.head, "tiny")
        victim.kill() if fault == "killed" else victim.signal(signal.SIGSTOP)
        lost_at = time.monotonic()
        try:
            with pytest.raises(openai.APIError) as raised:
                list(stream)
            moved = load.answered(after=lost_at, not_on=victim.name)
            lost = [node["name"] for node in cluster.head.client.status()["lost_nodes"]]
            metrics = cluster.head.client._fetch("/metrics").decode()
        finally:
            victim.start() if fault == "killed" else victim.signal(signal.SIGCONT)
        print(f"{fault}: answered on {moved.node} after {moved.ended_at - lost_at:.1f} s")
        cluster.settle()
        eventually(victim.client.healthy, START_S)
        eventually(lambda: len(cluster.head.instances("tiny")) == 1, 60)
        load.answered()
    assert lost == [victim.name] and f'roost_node_up{{node="{victim.name}"}} 0' in metrics
    assert cluster.head.client.status()["lost_nodes"] == []
    assert raised.value.code == "node_lost"
    assert raised.value.body["node"] == victim.name
    assert {(f.node, f.error) for f in load.failures} <= {(victim.name, "node_lost")}
    assert all(failure.began_at < lost_at for failure in load.failures)
    assert victim.chat("tiny")[1]["instance"] == cluster.head.instances("tiny")[0]["id"]


def test_down_leaves_only_ray_and_serves_config_file_brings_roost_back(cluster):
    cluster.head.chat("tiny")
    running = [psutil.Process(instance["pid"]) for instance in cluster.head.instances()]
    for title in ("Runner", "RoostKeeper", "ray::Controller"):
        found = [process for node in cluster.nodes.values() for process in node.titled(title)]
        assert found, title
        running += found
    assert cluster.run("roost", "down", "--url", cluster.nodes["a"].url).returncode == 0
    eventually(lambda: not any(map(alive, running)), 60)

    config = yaml.safe_load((ROOT / "docs/deploy/serve.yaml").read_text())
    config["applications"][0]["args"]["config"] = str(cluster.config)
    (cluster.folder / "serve.yaml").write_text(yaml.safe_dump(config))
    # It sends Serve's controller what `serve deploy` does, and needs no dashboard.
    ran = cluster.run("serve", "run", "serve.yaml", "--non-blocking", "--address", cluster.address)
    assert ran.returncode == 0, ran.stderr
    eventually(cluster.head.client.healthy, START_S)
    cluster.settle()
    assert cluster.head.chat("fresh")[1]["node"] in "ab"


def test_a_node_that_joins_serves_though_its_port_is_taken(cluster):
    cluster.add("c", port=cluster.head.port)
    cluster.settle()
    decisions = [decision["message"] for decision in cluster.head.client.status()["decisions"]]
    assert f"c has no gateway while port {cluster.head.port} is in use." in decisions


def test_nothing_called_outside(cluster):
    hosts = hosts_tried(cluster.folder)
    assert {"127.0.0.3", "127.0.0.4"} <= hosts
    assert not {host for host in hosts if not host.startswith("127.")}
