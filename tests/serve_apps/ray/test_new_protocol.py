"""An upgrade to a release of another protocol, by each way that the manual gives, on three hosts.

Needs root, sshd, cron, rsync, iproute2 and nftables. ROOST_TEST_OLD_RELEASE names the checkout to
upgrade from. By default that is this one, with a lower protocol number.
"""

import os
import shutil
from pathlib import Path

import pytest
import yaml

from placement.protocol.pickling import PROTOCOL
from tests.support.cluster import Gateway
from tests.support.cluster_hosts import stray_packets
from tests.support.cluster_site import ROOT, Site
from tests.support.running import eventually
from tests.support.standins import write_standin

pytestmark = [pytest.mark.optin, pytest.mark.timeout(1800)]
TINY = {"source": "tiny.gguf", "device": "cpu", "context": 2048, "args": {"threads": 1}}


@pytest.fixture
def site(tmp_path):
    """The old release runs, and has a named key."""
    old = os.environ.get("ROOST_TEST_OLD_RELEASE")
    tiny = write_standin("tiny", tmp_path / "tiny.gguf", fill=True)
    with Site(tmp_path, {"tiny": TINY}, Path(old or ROOT)) as site:
        if not old:
            with (site.checkout / "placement/protocol/pickling.py").open("a") as module:
                module.write("PROTOCOL -= 1\n")
        for name in ("one", "two"):
            shutil.copy(tiny, site.hosts[name].home)
        site.start()
        site.key = site.on_head("roost keys add ada").strip()
        yield site
        assert stray_packets() == 0


def operate(site):
    applied = {"models": {"tiny": TINY, "applied": TINY}}
    (site.hosts["head"].home / "new.yaml").write_text(yaml.safe_dump(applied))
    site.on_head("roost apply new.yaml && roost drain one")
    assert site.gateways["head"].chat("applied")[1]["node"] == "two"


def install_on_the_head_only(site):
    """A `ray up` that is refused for its models.yaml has already installed the code."""
    site.check_out(ROOT)
    site.write({"tiny": {"sorce": "x"}})
    with pytest.raises(AssertionError, match="did you mean"):
        site.up()
    site.write({"tiny": TINY})


def assert_upgraded_with_nothing_lost(site):
    head = site.gateways["head"]
    eventually(
        lambda: head.client.healthy() and head.client.status().get("protocol") == PROTOCOL, 600
    )
    site.settle()
    nodes = head.client.status()["nodes"]
    assert {node["name"]: node["drain"] for node in nodes if node["drain"]} == {"one": "drained"}
    assert not any(node["outdated"] for node in nodes)
    for gateway in site.gateways.values():
        assert Gateway(gateway.url, site.key).chat("applied")[1]["node"] == "two"


def test_roost_restart_refuses_and_ray_up_upgrades(site):
    operate(site)
    install_on_the_head_only(site)
    eventually(lambda: any(n["outdated"] for n in site.gateways["head"].client.status()["nodes"]))
    refused = site.hosts["head"].run("roost restart")
    assert refused.returncode == 1 and "Run `ray up` again" in refused.stderr
    assert site.gateways["head"].chat("applied")[0].choices
    site.up()
    assert_upgraded_with_nothing_lost(site)
    # A restarted controller reads Ray's store, where the old release's records still are.
    site.on_head("roost restart head")
    assert_upgraded_with_nothing_lost(site)


def test_a_head_that_boots_with_the_new_release_finishes_the_upgrade(site):
    operate(site)
    install_on_the_head_only(site)
    site.hosts["head"].power_off()
    site.hosts["head"].power_on()
    assert_upgraded_with_nothing_lost(site)


def test_serve_deploy_upgrades_after_roost_down(site):
    config = (ROOT / "docs/deploy/serve.yaml").read_text()
    (site.hosts["head"].home / "serve.yaml").write_text(config.replace("127.0.0.1", "0.0.0.0"))

    def deploy_afresh():
        site.on_head("roost down")
        eventually(lambda: "roost" not in site.on_head("serve status"), 120)
        site.on_head("serve deploy serve.yaml")

    deploy_afresh()
    site.settle()
    operate(site)
    install_on_the_head_only(site)
    site.on_head("cd / && python -m serve_apps.ray.cluster.launcher update-workers")
    deploy_afresh()
    assert_upgraded_with_nothing_lost(site)
