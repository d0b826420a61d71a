"""The dashboard in headless Chromium, against a real Roost."""

import json
import os
import shutil
from urllib.request import ProxyHandler, build_opener

import pytest
from playwright.sync_api import expect, sync_playwright

from placement.overview import overview
from tests.support.running import eventually
from tests.watch.cases import ADMIN_KEY, API_KEY, HOSTILE, busy_status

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
    """At the question for the key. No test may cause a script error or an outside request."""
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
    expect(page.locator("#link")).to_have_text("live")


def ask(page, model, prompt):
    page.get_by_label("Model", exact=True).select_option(value=model)
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()


def stub(page, path, body, **options):
    page.route(f"**/{path}", lambda route: route.fulfill(body=body, **options))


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
    expect(page.locator("#instances li", has_text=HOSTILE)).to_have_count(0)
    assert not roost.instances(HOSTILE)


def test_a_prompt_is_answered(page):
    sign_in(page)
    ask(page, "absent", "Hello")
    expect(page.locator("#failure")).to_contain_text("absent.gguf")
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
    stub(page, "roost/overview", json.dumps(overview(busy_status())))
    sign_in(page)
    expect(page.locator("#queue")).to_contain_text("3 requests, 4.0 s")
    meters = page.locator("progress:visible").evaluate_all("all => all.map(m => m.value)")
    assert meters == [0.75, 0.25]
    bar = page.locator(".bar").first
    share = bar.locator("> div").first.bounding_box()["width"] / bar.bounding_box()["width"]
    assert share == pytest.approx(12 / 24, abs=0.01)
    assert page.locator("main").text_content().count(HOSTILE) == 12
    assert page.locator("img").count() == 0

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_an_outage_is_shown_and_outlasted(page):
    sign_in(page)
    page.route("**/roost/overview", lambda route: route.abort())
    expect(page.locator("#outage")).to_have_text("Roost does not answer.")
    page.unroute("**/roost/overview")
    expect(page.locator("#link")).to_have_text("live")
    expect(page.locator("#outage")).to_be_hidden()
