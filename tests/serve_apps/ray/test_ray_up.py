"""The shipped cluster.yaml, with a real `ray up` and `ray down` against three made-up machines.

Needs root, sshd, cron, rsync, iproute2 and nftables. The tests follow one cluster through its life.
"""

import shutil
import time

import openai
import pytest

from tests.support.cluster import Gateway
from tests.support.cluster_hosts import HOME, stray_packets
from tests.support.cluster_load import SteadyLoad, endless_stream
from tests.support.cluster_site import ADDRESSES, ROOT, Site
from tests.support.models import smol_gguf
from tests.support.running import eventually

pytestmark = [pytest.mark.optin, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    spec = {"source": "smol.gguf", "context": 8192, "args": {"threads": 1}}
    with Site(tmp_path_factory.mktemp("hosts"), {"smol": spec}) as site:
        for name in ("one", "two"):
            shutil.copy(smol_gguf(), site.hosts[name].home / "smol.gguf")
        site.start()
        yield site


def engines(host):
    return [command for command in host.commands() if "llama_cpp.launcher" in command]


def test_a_model_on_a_worker_answers_the_openai_client(site):
    for gateway in site.gateways.values():
        reply, placement = gateway.chat("smol", "What is the capital of France?", max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        assert placement["node"] in ("one", "two")
    assert f"{HOME}/roost-venv/" in engines(site.hosts[placement["node"]])[0]
    with pytest.raises(openai.AuthenticationError):
        Gateway(gateway.url, "another key").chat("smol")


def test_a_worker_that_is_cut_off_fails_only_its_streams(site):
    head = site.gateways["head"]
    victim = site.hosts[head.chat("smol")[1]["node"]]
    others = [gateway for name, gateway in site.gateways.items() if name != victim.name]
    with SteadyLoad("smol", others) as load:
        load.answered()
        stream, _ = endless_stream(head, "smol")
        victim.connect(False)
        lost_at = time.monotonic()
        with pytest.raises(openai.APIError) as raised:
            list(stream)
        moved = load.answered(after=lost_at, not_on=victim.name)
        print(f"cut off: answered on {moved.node} after {moved.ended_at - lost_at:.1f} s")
        victim.connect(True)
        eventually(lambda: head.nodes() == sorted(ADDRESSES), 600)
        eventually(lambda: len(head.instances("smol")) == 1, 60)
        load.answered()
    assert raised.value.code == "node_lost"
    assert {(f.node, f.error) for f in load.failures} <= {(victim.name, "node_lost")}


def test_serve_deploy_starts_it_too(site):
    head = site.gateways["head"]
    site.ray("exec", site.file, ". ~/roost-keys && roost down")
    eventually(lambda: not any(map(engines, site.hosts.values())), 60)
    config = (ROOT / "docs/deploy/serve.yaml").read_text()
    (site.hosts["head"].home / "serve.yaml").write_text(config.replace("127.0.0.1", "0.0.0.0"))
    site.ray("exec", site.file, "serve deploy ~/serve.yaml")
    eventually(lambda: head.client.healthy() and head.nodes() == sorted(ADDRESSES), 300)
    assert head.chat("smol")[1]["node"] != "head"
    eventually(lambda: "smol is ready on" in site.hosts["head"].run("serve status").stdout, 60)


def test_node_down_ends_everything_and_nothing_ever_called_outside(site):
    site.gateways["one"].chat("smol")
    site.ray("exec", site.file, "sh ~/roost-source/node down")
    site.ray("down", "--yes", site.file)

    def left():
        commands = (command for host in site.hosts.values() for command in host.commands())
        return [command for command in commands if "roost-venv" in command or "ray::" in command]

    eventually(lambda: not left(), 120)
    assert not any("roost" in host.run("crontab -l").stdout for host in site.hosts.values())
    assert stray_packets() == 0
