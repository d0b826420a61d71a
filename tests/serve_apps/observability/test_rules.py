"""The alert rules and the Grafana dashboard name only what a real Roost's metrics hold."""

import json
import re
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from serve_apps.gateway.errors import STATUSES
from tests import ROOT
from tests.serve_apps.observability.cases import get
from tests.support.running import eventually

DEPLOY = ROOT / "docs/deploy"
RULES = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def test_every_metric_label_and_outcome_that_they_name_exists(roost):
    list(roost.chat("chat", stream=True))
    eventually(lambda: 'roost_model_problem{model="absent"}' in get(roost, "/metrics"))
    families = list(text_string_to_metric_families(get(roost, "/metrics")))
    labels = {sample.name: {*sample.labels} for family in families for sample in family.samples}
    # This one has samples only while a request waits.
    assert "roost_queue_oldest_seconds" in {family.name for family in families}
    labels["roost_queue_oldest_seconds"] = labels["roost_queued_requests"]
    for query in QUERIES + [rule["expr"] for rule in RULES]:
        names = set(re.findall(r"\broost_\w+", query))
        assert names <= labels.keys(), query
        for grouped in re.findall(r"by \((.*?)\)", query):
            assert set(grouped.split(", ")) <= set().union(*map(labels.get, names)), query
        for outcomes in re.findall(r'outcome!~"(.*?)"', query):
            assert set(outcomes.split("|")) <= {"ok", "client_left", *STATUSES}


@pytest.mark.optin
def test_promtool_takes_the_queries_and_each_rule_fires(tmp_path):
    panels = [
        {"record": f"panel_{number}", "expr": query.replace("$__rate_interval", "5m")}
        for number, query in enumerate(QUERIES)
    ]
    (tmp_path / "panels.yaml").write_text(yaml.dump({"groups": [{"name": "a", "rules": panels}]}))
    healthy_then_not = {
        'up{job="roost"}': "1x10 0x20",
        "roost_controller_up": "1x10 0x20",
        'roost_node_up{node="a"}': "1x10 0x20",
        'roost_model_problem{model="m"}': "_x11 1x20",
        'roost_queue_oldest_seconds{model="m"}': "5x10 90x20",
        'roost_requests_total{model="m",outcome="ok"}': "0+10x30",
        'roost_requests_total{model="m",outcome="client_left"}': "0+10x30",
        'roost_requests_total{model="m",outcome="queue_timeout"}': "0x10 0+5x20",
    }
    firing = 'count(ALERTS{alertstate="firing"}) or vector(0)'
    test = {
        "interval": "1m",
        "input_series": [{"series": s, "values": v} for s, v in healthy_then_not.items()],
        "promql_expr_test": [
            {"expr": firing, "eval_time": at, "exp_samples": [{"labels": "{}", "value": count}]}
            for at, count in (("10m", 0), ("25m", len(RULES)))
        ],
    }
    files = [str(DEPLOY / "alerts.yaml"), "panels.yaml"]
    (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": files, "tests": [test]}))
    subprocess.run(["promtool", "check", "rules", *files], cwd=tmp_path, check=True)
    subprocess.run(["promtool", "test", "rules", "test.yaml"], cwd=tmp_path, check=True)
