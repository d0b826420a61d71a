"""Roost beside another Serve application and a GPU job that were on the cluster before it.

The cluster is one node with two imitated GPUs.
"""

import json
import re
import subprocess
import urllib.request

import openai
import pytest
import yaml

from fit.units import GiB
from tests import ROOT
from tests.support.cluster import BIN, START_S, Cluster, Gateway
from tests.support.cluster_load import endless_stream
from tests.support.fake_nvml import FakeNvml, card
from tests.support.running import eventually, free_port
from tests.support.standins import write_standin

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
SECRET = "a-prompt-that-no-log-may-hold"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
NEIGHBOURS = """
import sys, ray
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
def hello():
    return "hello"

@ray.remote(num_cpus=0, num_gpus=1)
class Job:
    def gpu(self):
        return ray.get_gpu_ids()[0]

ray.init(log_to_driver=False)
job = Job.remote()
serve.start(http_options={"port": int(sys.argv[1])})
serve.run(hello.bind(), name="hello", route_prefix="/hello")
print("=", ray.get(job.gpu.remote()), flush=True)
for line in sys.stdin:
    try:
        answer = eval(line)
    except Exception as error:
        answer = {"raised": getattr(error, "error", repr(error))}
    print("=", __import__("json").dumps(answer, default=lambda o: getattr(o, "__dict__", str(o))))
"""


class Driver:
    """A user's Ray job. It runs the neighbours, and evaluates expressions as its own code."""

    def __init__(self, cluster, proxy_port):
        self.process = subprocess.Popen(
            [BIN / "python", "-c", NEIGHBOURS, str(proxy_port)],
            env=cluster.head.env | {"RAY_ADDRESS": cluster.address},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.gpu = self._answer()

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        return json.loads(next(line for line in self.process.stdout if line[:2] == "= ")[2:])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("application")
    nvml = FakeNvml(folder / "nvml", [card(24 * GiB), card(24 * GiB)])
    tiny = write_standin("tiny", folder / "tiny.gguf", fill=True)
    small = {"source": str(tiny), "device": "cpu", "context": 8192, "args": {"threads": 1}}
    models = {"tiny": small, "vectors": {**small, "task": "embed", "context": 512}}
    models["vectors"]["args"] = {"threads": 1, "pooling": "mean"}
    options = {"env": nvml.environment({}), "head_options": ["--num-gpus=2"], "head_ram": "2GiB"}
    with Cluster(folder, **options) as cluster:
        cluster.catalogue = {"models": models, "policy": {"ram_headroom": "256MiB"}}
        cluster.proxy_port = free_port()
        cluster.driver = Driver(cluster, cluster.proxy_port)
        try:
            cluster.write(cluster.catalogue)
            cluster.proxy = Gateway(f"http://127.0.0.1:{cluster.proxy_port}/llm")
            deploy(cluster)
            eventually(cluster.proxy.client.healthy, START_S)
            yield cluster
        finally:
            cluster.driver.process.kill()
            cluster.driver.process.wait()


def deploy(cluster):
    """What `serve deploy` has the dashboard do, with the shipped file."""
    config = yaml.safe_load((ROOT / "docs/deploy/serve.yaml").read_text())
    config["applications"][0]["args"]["config"] = str(cluster.config)
    schema = f"serve.schema.ServeDeploySchema.model_validate({config!r})"
    assert cluster.driver(f"serve.context._get_global_client().deploy_apps({schema})") is None


def listed(cluster):
    applications = cluster.driver("serve.status()")["applications"]
    return set(applications.get("roost-models", {"deployments": ()})["deployments"])


def test_the_other_application_keeps_its_proxy(cluster):
    assert OPENER.open(f"http://127.0.0.1:{cluster.proxy_port}/hello").read() == b"hello"
    page = OPENER.open(cluster.proxy.url)
    assert page.url.endswith("/llm/") and b"<title>" in page.read()


def test_roost_uses_the_gpu_that_the_job_left_and_says_so(cluster):
    (node,) = cluster.head.client.status()["nodes"]
    assert [gpu["index"] for gpu in node["gpus"]] == [1 - int(cluster.driver.gpu)]
    assert "1 by other Ray work" in node["gpus_held_back"]


def test_the_proxy_serves_as_roosts_own_port_does(cluster):
    direct, _ = cluster.head.chat("tiny")
    proxied, placement = cluster.proxy.chat("tiny")
    stream, _ = cluster.proxy.chat("tiny", stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)
    assert direct.choices[0].message.content == proxied.choices[0].message.content == streamed
    assert placement["node"] == "head" and cluster.proxy.nodes() == ["head"]
    with pytest.raises(openai.AuthenticationError):
        Gateway(cluster.proxy.url, "another key").chat("tiny")
    with pytest.raises(openai.NotFoundError, match="Near matches: tiny"):
        cluster.proxy.chat("tinny")


def test_a_client_that_leaves_the_proxy_frees_its_place(cluster):
    def cancelled():
        """The proxy holds no engine back, so on a busy machine an answer may end first."""
        stream, _ = endless_stream(cluster.proxy, "tiny")
        stream.close()
        eventually(lambda: not cluster.head.instances("tiny")[0]["running"], 120)
        return 'outcome="client_left"' in cluster.head.client._fetch("/metrics").decode()

    eventually(cancelled, 120)


def test_a_handle_takes_and_gives_dicts_and_streams(cluster):
    def call(method, **request):
        handle = "serve.get_app_handle('roost')"
        if request.get("stream"):
            return cluster.driver(f"list({handle}.options(stream=True).{method}.remote({request}))")
        return cluster.driver(f"{handle}.{method}.remote({request}).result()")

    asked = {"model": "tiny", "max_tokens": 4, "temperature": 0}
    messages = [{"role": "user", "content": "Say hello."}]
    text = cluster.head.chat("tiny")[0].choices[0].message.content
    assert call("chat", **asked, messages=messages)["choices"][0]["message"]["content"] == text
    chunks = call("chat", **asked, messages=messages, stream=True)
    assert "".join(c["delta"].get("content") or "" for k in chunks for c in k["choices"]) == text
    assert call("completions", **asked, prompt="Hi")["usage"]["completion_tokens"] == 4
    assert len(call("embeddings", model="vectors", input=["a", "b"])["data"]) == 2
    for stream in (False, True):
        refused = call("chat", model=SECRET, messages=messages, stream=stream)
        assert refused["raised"]["code"] == "model_not_found"
    logs = [path for path in cluster.logs.rglob("*") if path.is_file()]
    assert logs and not [path for path in logs if SECRET.encode() in path.read_bytes()]


@pytest.mark.optin
def test_the_manuals_deployment_and_batch_job_run(cluster):
    page = (ROOT / "docs/ray-serve.md").read_text().replace('"smol"', '"tiny"')
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        assert cluster.driver(f"exec({example!r}, globals())") is None
    assert cluster.driver("len(answers)") == 40
    reply = OPENER.open(f"http://127.0.0.1:{cluster.proxy_port}/summarize", b"A long text.")
    assert reply.read()


def test_serve_status_shows_the_resident_models(cluster):
    cluster.head.chat("tiny")
    eventually(lambda: "tiny is ready on head" in listed(cluster), 60)


def test_deploying_again_applies_a_changed_file_and_refuses_a_bad_one(cluster):
    def model_names():
        return {model["name"] for model in cluster.head.client.status()["models"]}

    cluster.head.chat("tiny")
    (pid,) = (instance["pid"] for instance in cluster.head.instances("tiny"))
    models = cluster.catalogue["models"]
    cluster.write({**cluster.catalogue, "models": {"tiny": {"source": "missing.gguf"}}})
    deploy(cluster)
    eventually(lambda: any("refused" in line for line in listed(cluster)), 60)
    assert model_names() == set(models)

    cluster.write({**cluster.catalogue, "models": {**models, "fresh": models["tiny"]}})
    deploy(cluster)
    eventually(lambda: "fresh" in model_names(), 60)
    assert [instance["pid"] for instance in cluster.head.instances("tiny")] == [pid]


@pytest.mark.optin
def test_a_gpu_that_the_job_gives_back_is_taken_up(cluster):
    cluster.driver("ray.kill(job)")
    eventually(lambda: len(cluster.head.client.status()["nodes"][0]["gpus"]) == 2, 120)
    eventually(lambda: not cluster.head.client.status()["nodes"][0]["gpus_held_back"])


@pytest.mark.optin
def test_serve_status_is_unhealthy_while_no_model_can_be_loaded(cluster):
    def roost():
        return cluster.driver("serve.status()")["applications"]["roost"]

    runner = cluster.head.titled("Runner")[0]
    runner.suspend()
    try:
        eventually(lambda: roost()["status"] == "UNHEALTHY", 120)
        assert roost()["deployments"]["RoostIngress"]["status"] == "UNHEALTHY"
    finally:
        runner.kill()
    eventually(lambda: roost()["status"] == "RUNNING" and cluster.proxy.client.healthy(), START_S)
