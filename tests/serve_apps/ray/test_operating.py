"""An operator's ordinary work under steady load, on three made-up machines that `ray up` started.

Needs root, sshd, cron, rsync, iproute2 and nftables. Only the last test changes the nodes.
"""

import itertools
import shutil
import time
import urllib.request

import pytest
import yaml

from fit.units import GiB
from tests.support.cluster import Gateway
from tests.support.cluster_hosts import HOME, stray_packets
from tests.support.cluster_load import SteadyLoad
from tests.support.cluster_site import ADDRESSES, Site
from tests.support.fake_nvml import FakeNvml, card
from tests.support.running import eventually
from tests.support.standins import write_standin

pytestmark = [pytest.mark.optin, pytest.mark.timeout(1200)]
TINY = {"source": "tiny.gguf", "device": "cpu", "context": 2048, "args": {"threads": 1}}
MODELS = {"tiny": TINY, "labelled": {**TINY, "nodes": {"rack": "two"}}}
HEAD_OFF_S = 120
PAUSE_S = 0.2
NEIGHBOURS = """
import sys, ray
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
def hello():
    return "hello"

@ray.remote(num_cpus=0, num_gpus=1, label_selector={"rack": sys.argv[1]})
class Job:
    def gpu(self):
        return ray.get_gpu_ids()[0]

ray.init(namespace="jobs")
job = Job.options(name=sys.argv[1], lifetime="detached").remote()
serve.run(hello.bind(), name=sys.argv[1], route_prefix="/" + sys.argv[1])
print(ray.get(job.gpu.remote(), timeout=120))
"""
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The workers have the model's file and two imitated GPUs each. Roost may use one of two's."""
    folder = tmp_path_factory.mktemp("hosts")
    tiny = write_standin("tiny", folder / "tiny.gguf", fill=True)
    with Site(folder, MODELS) as site:
        for name, labels in (("one", "rack=one"), ("two", "rack=two,roost/gpus=1")):
            home = site.hosts[name].home
            shutil.copy(tiny, home)
            FakeNvml(home / "nvml", [card(24 * GiB), card(24 * GiB)])
            (home / "roost-env").write_text(f"LD_LIBRARY_PATH={HOME}/nvml\nROOST_LABELS={labels}\n")
        site.start()
        site.proxy = Gateway(f"http://{ADDRESSES['head']}:8001/llm", *site.keys)
        yield site


class Balancer:
    """Sends each request to the next gateway that says it is ready, as a load balancer does."""

    def __init__(self, site):
        self._gateways = itertools.cycle(site.gateways.values())

    def chat(self, *arguments, **options):
        return next(filter(self._ready, self._gateways)).chat(*arguments, **options)

    def _ready(self, gateway):
        try:
            return OPENER.open(f"{gateway.url}/health/ready", timeout=2).status == 200
        except OSError:
            return False


def nodes(site):
    return {node["name"]: node for node in site.gateways["head"].client.status()["nodes"]}


def engines(site):
    return sorted((i["model"], i["node"], i["pid"]) for i in site.gateways["head"].instances())


def test_a_bad_apply_and_a_bad_ray_up_change_nothing(site):
    with SteadyLoad("tiny", site.gateways.values(), PAUSE_S) as load:
        load.answered()
        before = engines(site), [node["boot"] for node in nodes(site).values()]
        missing = {"tiny": {**TINY, "source": "missing.gguf"}}
        (site.hosts["head"].home / "bad.yaml").write_text(yaml.safe_dump({"models": missing}))
        assert site.hosts["head"].run("roost apply bad.yaml").returncode == 2
        for models, cause in (
            ({"tiny": {"sorce": "x"}}, "did you mean"),
            (missing, "missing.gguf"),
        ):
            site.write(models)
            with pytest.raises(AssertionError, match=cause):
                site.up()
        site.write(MODELS)
        load.answered()
    assert not load.failures
    assert (engines(site), [node["boot"] for node in nodes(site).values()]) == before


def test_a_drained_worker_is_rebooted_and_brought_back(site):
    name = site.gateways["head"].chat("tiny")[1]["node"]
    with SteadyLoad("tiny", [Balancer(site)] * 2, PAUSE_S) as load:
        load.answered()
        site.on_head(f"roost drain {name}")
        site.hosts[name].power_off()
        site.hosts[name].power_on()
        site.settle()
        assert nodes(site)[name]["drain"] == "drained"
        site.on_head(f"roost drain --undo {name}")
        load.answered()
    assert not load.failures
    assert site.gateways[name].chat("labelled")[1]["node"] == "two"


def test_ray_up_upgrades_one_node_after_another(site):
    """The new release has a field in the middle of a message, and says who it is."""
    reports = site.checkout / "placement/protocol/reports.py"
    field = "    acknowledged: int\n"
    reports.write_text(reports.read_text().replace(field, f"    novelty: int = 0\n{field}"))
    gateway = site.checkout / "serve_apps/gateway/operations.py"
    gateway.write_text(gateway.read_text().replace('"status": "ok"', '"status": "new"'))
    site.write(MODELS | {"added": TINY})
    raylets = {n: [c for c in h.commands() if "/raylet " in c] for n, h in site.hosts.items()}
    began = time.monotonic()
    with SteadyLoad("tiny", [Balancer(site)] * 2, PAUSE_S) as load:
        load.answered()
        site.up()
        site.settle()
        load.answered()
    slowest_s = max(result.ended_at - result.began_at for result in load.results)
    print(f"upgrade: {time.monotonic() - began:.0f} s, {len(load.results)} requests")
    print(f"the slowest took {slowest_s:.1f} s")
    assert not load.failures
    for name, host in site.hosts.items():
        assert b"new" in OPENER.open(f"{site.gateways[name].url}/health/ready").read()
        assert [c for c in host.commands() if "/raylet " in c] == raylets[name]
    assert not any(node["outdated"] or node["drain"] for node in nodes(site).values())
    eventually(site.proxy.client.healthy, 60)
    assert site.proxy.chat("added")[0].choices


def test_the_head_is_off_for_two_minutes(site):
    head, key = site.gateways["head"], site.on_head("roost keys add ada").strip()
    workers = [Gateway(site.gateways[name].url, key) for name in ("one", "two")]
    applied = {"models": MODELS | {"applied": TINY}}
    (site.hosts["head"].home / "new.yaml").write_text(yaml.safe_dump(applied))
    site.on_head("roost apply new.yaml")
    for model in MODELS:  # Through the head, so that no worker's gateway has served it.
        head.client.load(model)
    before = engines(site)
    with SteadyLoad("tiny", workers, PAUSE_S) as load:
        load.answered()
        site.hosts["head"].power_off()
        time.sleep(HEAD_OFF_S)
        assert {gateway.chat("labelled")[1]["node"] for gateway in workers} == {"two"}
        site.hosts["head"].power_on()
        returned_at = time.monotonic()
        site.settle()
        eventually(site.proxy.client.healthy, 120)
        assert Gateway(site.proxy.url, key).chat("applied")[0].choices
        print(f"everything worked {time.monotonic() - returned_at:.0f} s after the head's return")
        # The autoscaler has forgotten the workers with /tmp, and sets them up again.
        told = "grep -c 'is left alone' /tmp/ray/session_latest/logs/monitor.out"
        eventually(lambda: site.hosts["head"].run(told).stdout.strip() == "2", 180)
        load.answered()
    print(f"{len(load.results)} requests meanwhile")
    assert not load.failures
    assert set(before) <= set(engines(site))


def test_another_application_and_a_gpu_job_run_beside_roost_whichever_starts_first(site):
    def neighbours(rack):
        return int(site.on_head(f"python neighbours.py {rack}").split()[-1])

    def check(rack, job_gpu, cause):
        assert OPENER.open(f"http://{ADDRESSES['head']}:8001/{rack}").read() == b"hello"
        assert site.proxy.chat("tiny")[0].choices
        node = nodes(site)[rack]
        assert [gpu["index"] for gpu in node["gpus"]] == [1 - job_gpu]
        assert cause in node["gpus_held_back"]

    (site.hosts["head"].home / "neighbours.py").write_text(NEIGHBOURS)
    with SteadyLoad("tiny", [site.proxy], PAUSE_S) as load:
        check("two", neighbours("two"), "1 by the label roost/gpus")
        load.answered()
    assert not load.failures

    listed = {model["name"] for model in site.proxy.client.status()["models"]}
    site.on_head("roost down")
    job_gpu = neighbours("one")
    site.on_head("sh roost-source/node serve roost-models.yaml --host 0.0.0.0 --port 8000")
    site.settle()
    check("one", job_gpu, "1 by other Ray work")
    assert {model["name"] for model in site.proxy.client.status()["models"]} == listed
    assert stray_packets() == 0


def test_a_worker_is_removed_as_the_manual_says(site):
    kept = [command for command in site.hosts["two"].commands() if "/raylet " in command]
    with SteadyLoad("tiny", [site.gateways["two"]], PAUSE_S) as load:
        site.on_head(f"roost drain {ADDRESSES['one']}")
        site.ray("exec", site.file, "ray stop")
        assert site.hosts["one"].run("sh roost-source/node stop").returncode == 0
        config = yaml.safe_load(site.file.read_text())
        config["provider"]["worker_ips"].remove(ADDRESSES["one"])
        site.file.write_text(yaml.safe_dump(config))
        site.up()
        eventually(lambda: site.gateways["head"].nodes() == ["head", "two"], 120)
        load.answered()
    assert not load.failures
    assert [command for command in site.hosts["two"].commands() if "/raylet " in command] == kept
    assert not [command for command in site.hosts["one"].commands() if "/raylet " in command]
