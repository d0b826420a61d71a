"""The memory bars that the overview makes from a status."""

from fit.units import GiB
from serve_apps.observability.overview import overview
from tests.serve_apps.observability.cases import busy_status, instance, node, pool, status


def gibs(bar):
    assert sum(segment["bytes"] for segment in bar["segments"]) == bar["bytes"]
    return {segment["name"]: segment["bytes"] / GiB for segment in bar["segments"]}


def test_a_bar_accounts_for_every_byte():
    gpu, _ = overview(busy_status("m"))["bars"]
    assert gibs(gpu) == {"m": 12, "coming": 6, "other programs": 3, "headroom": 0.5, "free": 2.5}


def test_under_a_cap_the_bar_spans_the_cap():
    _, ram = overview(busy_status("m"))["bars"]
    assert gibs(ram) == {"m": 1, "coming": 1, "resting": 4, "free": 2}
    assert "--ram cap of 8.00 GiB" in ram["summary"]


def test_other_programs_show_where_they_eat_into_a_cap():
    [bar] = overview(status(node(pool("ram", 64, room=3, foreign=60, limit=8))))["bars"]
    assert gibs(bar) == {"other programs": 5, "free": 3}


def test_a_failed_probe_is_not_drawn_as_free():
    broken = pool("unknown-0", 0, room=None, foreign=None)
    report = status(node(pool("ram", 8, room=None, foreign=None), broken))
    assert [gibs(bar) for bar in overview(report)["bars"]] == [{"unknown": 0}, {"unknown": 8}]


def test_unified_memory_is_one_bar():
    spark = node(pool("ram", 120, room=99), pool("GPU-1", 120, room=99, name="GB10"), unified=True)
    report = status(spark, instances=[instance("m", "ready", "ready", {"ram": 20})])
    [bar] = overview(report)["bars"]
    assert (bar["device"], gibs(bar)["m"]) == ("RAM + GB10 (unified)", 20)
