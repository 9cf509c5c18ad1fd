"""The example project, as `make admin-demo` runs it, in real Chromium and with a real worker."""

import re
import socket

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.admin.processes import background
from tests.support.servers import free_port, program

PATIENCE = 60_000
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium", "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def demo(browser, tmp_path_factory):
    """Its address, and the cookies of a user who has logged in."""
    folder, port = tmp_path_factory.mktemp("demo"), free_port()

    def ready(log):
        with socket.socket() as probe:
            listening = probe.connect_ex(("127.0.0.1", port)) == 0
        return listening and re.search(r"Open (\S+) as admin, password (\S+)", log)

    command = "examples/django_shop/manage.py", "demo", "--port", port
    with background(*command, log=folder / "log", ready=ready, SHOP_DATA=str(folder)) as found:
        with browser.new_page() as page:
            page.goto(found[1])
            page.get_by_label("Username").fill("admin")
            page.get_by_label("Password").first.fill(found[2])
            page.get_by_role("button", name="Log in").click()
            expect(page.locator("#runs")).to_be_visible()
            cookies = page.context.storage_state()
        yield found[1], cookies


@pytest.fixture
def page(browser, demo):
    site, cookies = demo
    errors, urls = [], []
    with browser.new_page(base_url=f"{site}admin/django_tsumugi/", storage_state=cookies) as page:
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert errors == []
    assert [url for url in urls if not url.startswith(site)] == []


def node(page, name):
    return page.locator(f"[data-node={name}]")


def start(page, flow):
    page.goto("run/")
    page.get_by_role("link", name="Start a run").click()
    page.get_by_role("link", name=flow).click()
    page.get_by_label("Customer").fill("Eri")


def test_start_watch_it_fail_read_the_traceback_resume_and_see_it_complete(page):
    start(page, "checkout")
    page.get_by_label("Flaky Gateway").select_option("true")
    page.get_by_label("Parcels").fill("0")
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#id_parcels_error")).to_contain_text("greater than or equal to 1")
    page.get_by_label("Parcels").fill("8")
    page.get_by_role("button", name="Start").click()

    expect(page.locator("#state")).to_have_text("FAILED")
    expect(node(page, "labels")).to_contain_text("7/8 · 1 failed")
    expect(node(page, "ship")).to_contain_text("SKIPPED")
    node(page, "charge").click()
    traceback = page.locator(".attempt pre").first
    expect(traceback).to_be_visible()
    expect(traceback).to_contain_text('raise ConnectionError("the payment gateway answered 502')

    page.get_by_role("link", name="Resume the run").click()
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#state")).to_have_text("COMPLETED")
    expect(node(page, "charge")).to_contain_text("COMPLETED · 3 attempts")
    expect(page.locator("#values")).to_contain_text("7 parcels are on their way to Eri")


def test_a_live_page_updates_in_place_and_works_by_keyboard(page):
    start(page, "wholesale")
    page.keyboard.press("Enter")
    expect(node(page, "approval")).to_contain_text("WAITING")
    page.locator("#facts a").last.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    focused = page.locator("a:focus [data-node]")
    expect(focused).to_have_attribute("data-node", "order")

    page.route(page.url, lambda route: route.fulfill(status=503))
    expect(page.locator("#stale")).to_be_visible()
    page.unroute(page.url)
    csrf = page.locator("[name=csrfmiddlewaretoken]").first.input_value()
    page.request.post(f"{page.url}send/", form={"name": "approval", "csrfmiddlewaretoken": csrf})
    expect(page.locator("#state")).to_have_text("COMPLETED")
    expect(page.locator("#stale")).to_be_hidden()
    expect(focused).to_contain_text("COMPLETED")
    page.keyboard.press("Enter")
    expect(page.locator("#facts")).to_contain_text("Child run")


def test_bulk_cancel(page):
    page.goto("run/?q=order-1043")
    page.get_by_label("Select all").check()
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("heading", name="Cancel these runs")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".messagelist")).to_contain_text("Cancelled 1 of 1")


def test_a_graph_larger_than_its_frame_can_be_shown_whole(page):
    page.goto("flow/checkout/")
    expect(page.get_by_label("Show all")).to_be_hidden()
    page.set_viewport_size({"width": 320, "height": 800})
    page.reload()
    expect(node(page, "ship")).not_to_be_in_viewport(ratio=1)
    page.get_by_label("Show all").check()
    expect(node(page, "ship")).to_be_in_viewport(ratio=0.99)


def test_the_graph_follows_the_admins_theme(page):
    page.goto("flow/checkout/")
    box = node(page, "charge").locator("rect")
    expect(box).to_have_css("stroke", "rgb(65, 118, 144)")
    page.emulate_media(color_scheme="dark")
    expect(box).to_have_css("stroke", "rgb(121, 174, 200)")
    page.evaluate("document.documentElement.dataset.theme = 'light'")
    expect(box).to_have_css("stroke", "rgb(65, 118, 144)")
