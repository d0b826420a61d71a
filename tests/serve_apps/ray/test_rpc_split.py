"""A real model, too large for any one node's RAM cap, split by llama.cpp's RPC servers.

ROOST_TEST_LLAMA_BIN names a folder with llama-server and ggml-rpc-server.
"""

import os
import signal
from pathlib import Path

import openai
import psutil
import pytest

from placement.config.catalogue import Catalogue
from tests.support.cluster import Cluster
from tests.support.engines import CHAT, chat, load, order_for, post, running_host, text_of
from tests.support.models import smol_gguf
from tests.support.running import alive, eventually

FOLDER = os.environ.get("ROOST_TEST_LLAMA_BIN")
pytestmark = [
    pytest.mark.optin,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not FOLDER, reason="ROOST_TEST_LLAMA_BIN is not set"),
]
CAP_MIB = 200
QUESTION, TOKENS = "Tell me about the capital of France.", 48


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    spec = {"source": smol_gguf(), "context": 2048, "slots": 2, "args": {"threads": 1}}
    with Cluster(folder) as cluster:
        cluster.add("a", ram=f"{CAP_MIB}MiB")
        cluster.add("b", ram=f"{CAP_MIB}MiB")
        cluster.catalogue = {
            "models": {"smol": spec},
            "engines": {"llama.cpp": {"binary": Path(FOLDER, "llama-server")}},
            "policy": {"trusted_network": "127.0.0.0/8"},
        }
        cluster.serve(cluster.catalogue)
        yield cluster


def parts(cluster):
    return {i["node"]: psutil.Process(i["pid"]) for i in cluster.head.instances("smol", "ready")}


async def test_a_split_gives_the_greedy_text_of_the_whole_model(cluster, tmp_path):
    reply, placement = cluster.head.chat("smol", QUESTION, max_tokens=TOKENS)
    assert sorted(placement["devices"].split(",")) == ["a/cpu", "b/cpu"]
    for name, process in parts(cluster).items():
        print(f"{name}: {process.name()} holds {process.memory_info().rss / 2**20:.0f} MiB")
        assert process.memory_info().rss <= CAP_MIB * 2**20
        listeners = [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
        assert listeners == ([] if name == placement["node"] else [cluster.nodes[name].ip])

    settings = Catalogue.model_validate(cluster.catalogue | {"models": {}}).engines
    async with running_host(tmp_path, settings) as host:
        whole = await load(host, order_for(smol_gguf(), spec={"args": {"threads": 1}}))
        expected = text_of(await post(whole, CHAT, chat(QUESTION, TOKENS)))
    assert "Paris" in expected
    assert reply.choices[0].message.content == expected


@pytest.mark.parametrize("lost", ["first", "later"])
def test_losing_a_part_ends_the_instance_and_brings_a_new_plan(cluster, lost):
    options = {"stream": True, "max_tokens": 1500, "extra_body": {"ignore_eos": True}}
    stream, placement = cluster.head.chat("smol", **options)
    next(stream)
    old = parts(cluster)
    (victim,) = (p for name, p in old.items() if (name == placement["node"]) == (lost == "first"))
    victim.send_signal(signal.SIGKILL)
    with pytest.raises(openai.APIError) as raised:
        list(stream)
    print(raised.value.message)
    assert raised.value.code == "engine_failed"
    assert lost == "first" or "split" in raised.value.message
    eventually(lambda: not any(map(alive, old.values())))
    assert cluster.head.chat("smol")[1]["instance"] != placement["instance"]


def test_nodes_outside_the_trusted_network_split_nothing(cluster):
    assert cluster.run("roost", "down").returncode == 0
    cluster.serve(cluster.catalogue | {"policy": {"trusted_network": "127.0.0.3/32"}})
    with pytest.raises(openai.APIStatusError) as raised:
        cluster.head.chat("smol")
    assert raised.value.code == "does_not_fit"
    assert raised.value.body["fit_failure"]["kind"] == "never"
