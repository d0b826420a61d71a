"""The dashboard in headless Chromium, against a real Roost."""

import contextlib
import json
import os
import shutil
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from fit.units import GiB
from serve_apps.observability.dashboard import plots
from serve_apps.observability.overview import overview
from tests.serve_apps.observability.cases import (
    ADMIN_KEY,
    API_KEY,
    HOSTILE,
    busy_status,
    instance,
    model,
)
from tests.support.running import eventually

pytestmark = pytest.mark.slow

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    if not program and not os.environ.get("CI"):
        pytest.skip("Chromium is not on PATH")
    assert program, "CI needs Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def page(browser, roost):
    """A page that is asking for the key. A script error or an outside request fails the test."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda m: "Content Security Policy" in m.text and faults.append(m.text))
    page.on("request", lambda r: r.url.startswith(roost.url) or faults.append(r.url))
    page.goto(roost.url)
    expect(page.get_by_label("API key")).to_be_visible()
    yield page
    assert page.title() == "Roost"
    page.context.close()
    assert faults == []


def give(page, label, key):
    page.get_by_label(label).fill(key)
    page.get_by_label(label).press("Enter")


def sign_in(page):
    give(page, "API key", API_KEY)
    expect(page.locator("#connection")).to_have_text("live")


def ask(page, model, prompt):
    page.get_by_label("Model", exact=True).select_option(value=model)
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()


def stub(page, path, body, **options):
    page.route(f"**/{path}", lambda route: route.fulfill(body=body, **options))


def show(page, status):
    """Answers each of the page's polls from `status`, which the test may then change."""
    page.route("**/roost/overview", lambda route: route.fulfill(json=overview(status)))


def test_the_page_needs_no_key_and_cannot_be_framed(roost):
    with build_opener(ProxyHandler({})).open(roost.url) as response:
        policy, text = response.headers["Content-Security-Policy"], response.read().decode()
    assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert "unsafe" not in policy
    assert "embedder" not in text


def test_it_asks_for_the_key_until_it_is_right(page):
    give(page, "API key", "wrong ключ")
    expect(page.get_by_text("That key was not accepted.")).to_be_visible()
    assert page.locator("#models li").count() == 0
    sign_in(page)
    page.reload()
    expect(page.locator("#models li", has_text="absent.gguf")).to_be_visible()
    expect(page.locator("#bars")).to_contain_text("of the --ram cap of 2.00 GiB")


def test_load_and_unload_ask_for_the_admin_key(page, roost):
    roost.client.unload(HOSTILE)
    sign_in(page)
    load, unload = (
        page.get_by_label(f"{verb} {HOSTILE}", exact=True) for verb in ("Load", "Unload")
    )
    load.click()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#refusal")).to_contain_text(f"Could not load {HOSTILE}. This needs the")
    assert not roost.instances(HOSTILE)

    load.click()
    give(page, "Admin key", ADMIN_KEY)
    expect(page.locator("#instances li", has_text=HOSTILE)).to_contain_text("ready")
    expect(page.locator(".legend").get_by_text(HOSTILE, exact=True)).to_be_visible()
    expect(page.locator("#decisions")).to_contain_text(HOSTILE)
    assert page.locator("img").count() == 0
    assert ADMIN_KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")

    unload.click()
    expect(page.locator("#instances li:not(.gone)", has_text=HOSTILE)).to_have_count(0)
    assert not roost.instances(HOSTILE)


def test_a_prompt_is_answered(page):
    sign_in(page)
    ask(page, "chat", "word " * 3000)
    expect(page.locator("#failure")).to_contain_text("context")
    ask(page, "chat", "What is the capital of France?")
    expect(page.locator("#answer")).to_contain_text("Paris")
    expect(page.locator("#timing")).to_contain_text("tokens in")
    expect(page.locator("#failure")).to_be_hidden()


def test_an_answer_streams_and_can_be_stopped(page, roost):
    def endless(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"ignore_eos": True}))

    sign_in(page)
    page.route("**/v1/chat/completions", endless)
    ask(page, "chat", "Tell me a long story.")
    expect(page.locator("#answer")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#timing")).to_contain_text("stopped")
    eventually(lambda: b",client_left," in roost.client.trace())


def test_a_reply_stays_text_and_a_broken_stream_says_so(page):
    events = [{"choices": [{"delta": {"content": HOSTILE}}]}, {"error": {"message": HOSTILE}}]
    stub(page, "v1/chat/completions", "".join(f"data: {json.dumps(e)}\n\n" for e in events))
    sign_in(page)
    ask(page, "chat", "Hello")
    expect(page.locator("#answer")).to_have_text(HOSTILE)
    expect(page.locator("#failure")).to_have_text(HOSTILE)


def test_gpus_progress_and_the_queue_are_drawn_with_names_as_text(page):
    show(page, busy_status())
    sign_in(page)
    expect(page.locator("#queue")).to_contain_text("3 requests, 4.0 s")
    meters = page.locator("progress:visible").evaluate_all("all => all.map(m => m.value)")
    assert meters == [0.75, 0.25]
    bar = page.locator(".bar").first
    share = bar.locator("> div").first.bounding_box()["width"] / bar.bounding_box()["width"]
    assert share == pytest.approx(12 / 24, abs=0.01)
    assert page.locator("main").text_content().count(HOSTILE) == 13
    assert page.locator("img").count() == 0

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_the_address_for_clients_leads_a_browser_to_the_dashboard(page, roost):
    assert f"dashboard is at {roost.url}/" in roost.log.read_text()
    for path in ("/v1", "/v1/"):
        page.goto(roost.url + path)
        assert page.url == f"{roost.url}/"


@pytest.mark.parametrize("width", [1280, 390])
def test_no_button_moves_as_instances_and_problems_come_and_go(page, width):
    def places():
        return page.locator("main button").evaluate_all(
            "all => Object.fromEntries(all.map(b => [b.ariaLabel ?? b.id,"
            " [b.getBoundingClientRect().x, b.getBoundingClientRect().y + scrollY]]))"
        )

    status = busy_status("first")
    status["models"] = [model(name) for name in ("first", "coming", "resting", "new")]
    page.set_viewport_size({"width": width, "height": 800})
    show(page, status)
    sign_in(page)
    before = places()
    del status["instances"][0], status["queue"][0]
    status["instances"][0] = instance("coming", "ready", "ready", {"GPU-1": 20, "ram": 1})
    status["instances"].insert(0, instance("new", "ready", "ready", {"ram": 1}))
    status["models"][0]["problem"] = "It is broken in a way that takes long to tell. " * 9
    status["lost_nodes"].append({"name": "b", "lost_s": 9.0})
    expect(page.get_by_label("Unload new on a")).to_be_visible()
    assert before.items() <= places().items()
    expect(page.get_by_label("Unload first on a")).to_be_disabled()


def test_an_instance_is_unloaded_from_its_row_and_its_log_can_be_read(page, roost):
    roost.client.load("embedder")
    [running] = roost.instances("embedder")
    sign_in(page)
    page.get_by_label("Log of embedder").click()
    give(page, "Admin key", ADMIN_KEY)
    expect(page.locator("#logs")).to_contain_text(running["id"])
    expect(page.locator("#logs pre").last).to_contain_text("model")
    page.get_by_role("button", name="Close").click()
    with page.expect_request("**/roost/unload") as sent:
        page.get_by_label(f"Unload embedder on {running['node']}").click()
    assert sent.value.post_data_json == {"model": "embedder", "instance": running["id"]}
    eventually(lambda: not roost.instances("embedder"))


def test_a_log_stays_text(page):
    log = {"node": "a", "instance": HOSTILE, "modified": 0, "text": HOSTILE}
    stub(page, "roost/logs?*", json.dumps({"logs": [log], "unanswered": ["b"]}))
    sign_in(page)
    page.get_by_label("Log of chat").click()
    expect(page.locator("#logs pre")).to_have_text(HOSTILE)
    expect(page.locator("#log")).to_contain_text("No answer from b.")


def test_an_actions_error_is_in_view_and_can_be_dismissed(page):
    show(page, busy_status() | {"models": [model(f"m{number}") for number in range(40)]})
    stub(page, "roost/load", json.dumps({"error": {"message": "No room."}}), status=503)
    page.set_viewport_size({"width": 1280, "height": 300})
    sign_in(page)
    page.get_by_label("Load m39", exact=True).click()
    expect(page.get_by_text("Could not load m39. No room.")).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Dismiss").click()
    expect(page.locator("#refusal")).to_be_hidden()


def test_an_outage_is_shown_and_nothing_of_it_stays(page):
    sign_in(page)
    page.route("**/{roost,v1}/**", lambda route: route.abort())
    page.get_by_label("Load absent", exact=True).click()
    ask(page, "chat", "Hello")
    for alert in ("#outage", "#refusal", "#failure"):
        expect(page.locator(alert)).to_contain_text("not answer")
    page.unroute("**/{roost,v1}/**")
    expect(page.locator("#connection")).to_have_text("live")
    expect(page.locator(".alert:visible")).to_have_count(0)


def test_a_controller_that_hangs_is_not_taken_for_all_of_roost(page, roost):
    sign_in(page)
    controller = roost.titled("ray::Controller")
    controller.suspend()
    try:
        expect(page.locator("#outage")).to_contain_text("Loaded models are still served.")
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            controller.resume()
    expect(page.locator("#connection")).to_have_text("live")


def test_a_suspended_engine_does_not_read_ready(page, roost):
    roost.chat("chat")
    engine = psutil.Process(roost.instances("chat")[0]["pid"])
    sign_in(page)
    row = page.locator("#instances li", has=page.get_by_text("chat", exact=True))
    engine.suspend()
    try:
        expect(row.locator(".pill")).to_have_text("paused")
    finally:
        engine.resume()
    expect(row.locator(".pill")).to_have_text("ready")


def test_a_row_tells_each_device_apart_and_says_when_engines_share_the_cores(page):
    status = busy_status("big")
    status["instances"][0]["pause"] = "taking turns"
    status["lost_nodes"].append({"name": "b", "lost_s": 300.0})
    status["nodes"][0]["drain"] = "draining"
    show(page, status)
    sign_in(page)
    row = page.locator("#instances li").first
    expect(row).to_contain_text("12.00 GiB on GPU 0, 1.00 GiB of RAM")
    expect(row).to_contain_text("1 running, sharing the cores with other models")
    expect(page.locator("#problems")).to_contain_text("lost: it has not reported for 5 min")
    expect(page.locator("#bars")).to_contain_text("8.00 GiB; draining")


def test_what_a_node_stops_by_itself_is_among_the_decisions(page, roost):
    roost.client.load("copied")
    sign_in(page)
    os.utime(roost.folder / "copied.gguf", (1, 1))
    expect(page.locator("#decisions")).to_contain_text("copied was dropped while ready: its file")


def test_the_prompt_box_offers_only_what_can_answer_and_the_filter_knows_aliases(page):
    sign_in(page)
    expect(page.locator("#choice option")).to_have_text(["chat", HOSTILE, "counted"])
    page.get_by_label("Filter models").fill("VECTOR")
    expect(page.locator("#models b")).to_have_text(["embedder"])


def test_a_double_click_on_send_sends_once_and_cancels_nothing(page):
    held = []
    page.route("**/v1/chat/completions", lambda route: held.append(route))
    sign_in(page)
    page.get_by_label("Prompt").fill("Hello")
    page.get_by_role("button", name="Send").dblclick()
    eventually(lambda: page.title() and held)  # Playwright delivers events during its own calls.
    held[0].fulfill(body='data: {"choices": [{"delta": {"content": "Hi"}}]}\n\ndata: [DONE]\n\n')
    expect(page.locator("#answer")).to_have_text("Hi")
    assert len(held) == 1


def test_a_stream_that_is_cut_short_says_so(page):
    stub(page, "v1/chat/completions", 'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n')
    sign_in(page)
    ask(page, "chat", "Hello")
    expect(page.locator("#failure")).to_contain_text("cut short")
    expect(page.locator("#answer")).to_have_text("Hi")


def test_the_last_hour_is_plotted_to_scale(page):
    usual = {"gpu_total": 24 * GiB, "ram_total": 0, "longest_wait_s": 0.0}
    history = [
        usual | {"age_s": 3600, "gpu_claimed": 0, "longest_wait_s": 40.0},
        usual | {"age_s": 900, "gpu_claimed": 12 * GiB},
    ]
    stub(page, "roost/history", json.dumps({"plots": list(plots(history))}))
    sign_in(page)
    expect(page.locator("#plots figure").last).to_contain_text("0 ms now, 40.0 s at most")
    filled = page.locator("#plots path").first.evaluate(
        "path => [[0.7, 0.9], [0.8, 0.4], [0.8, 0.6]].map("
        "([x, y]) => path.isPointInFill(new DOMPoint(x, y)))"
    )
    assert filled == [False, False, True]
