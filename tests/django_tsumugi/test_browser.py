"""The example project, as `make admin-demo` runs it, in real Chromium and with a real worker."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import django
import pytest
import requests
from playwright.sync_api import expect, sync_playwright

from tests.conftest import backend_url, broker_url
from tests.django_tsumugi.processes import background
from tests.django_tsumugi.shop import TOKEN, hidden_of
from tests.support.servers import free_port, program

PATIENCE = 60_000
STRICT = "--settings", "tests.django_tsumugi.strict_settings"
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium", "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(
    scope="module",
    params=["sqlite", *(pytest.param(s, marks=pytest.mark.slow) for s in ("redis", "postgres"))],
)
def environment(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    chosen = {"SHOP_DATA": str(folder), "SHOP_API_TOKENS": TOKEN}
    if request.param != "sqlite":
        chosen["SHOP_STORE"] = backend_url(request, request.param, folder)
        # Databases of Redis that no other test uses, since the queue has the default name.
        database = {"redis": "7", "postgres": "8"}[request.param]
        chosen["SHOP_BROKER"] = broker_url(request, "redis", folder).removesuffix("0") + database
    return chosen


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def demo(browser, environment):
    """Its address, and the cookies of a user who has logged in."""
    port = free_port()

    def ready(log):
        return is_listening(port) and re.search(r"Open (\S+) as admin, password (\S+)", log)

    command = "examples/django_shop/manage.py", "demo", "--port", port, *STRICT
    log = Path(environment["SHOP_DATA"], "log")
    with background(*command, log=log, ready=ready, **environment) as found:
        with browser.new_page() as page:
            page.goto(found[1])
            page.get_by_label("Username").fill("admin")
            page.get_by_label("Password").first.fill(found[2])
            page.get_by_role("button", name="Log in").click()
            expect(page.locator("#summary")).to_be_visible()
            cookies = page.context.storage_state()
        yield found[1], cookies


@pytest.fixture
def page(browser, demo):
    site, cookies = demo
    errors, urls = [], []
    with browser.new_page(base_url=f"{site}admin/django_tsumugi/", storage_state=cookies) as page:
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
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
    # A field can be there before the page's deferred script has run.
    page.wait_for_load_state()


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
    page.get_by_role("button", name="Resume", exact=True).click()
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
    with page.context.expect_page() as opened:
        page.evaluate("window.open(location.href + 'send/?name=approval')")
    opened.value.get_by_role("button", name="Send").click()
    expect(opened.value.locator(".messagelist")).to_contain_text("Sent the event")
    opened.value.close()
    expect(page.locator("#state")).to_have_text("COMPLETED")
    expect(page.locator("#stale")).to_be_hidden()
    expect(focused).to_contain_text("COMPLETED")
    page.keyboard.press("Enter")
    expect(page.locator("#facts")).to_contain_text("Child run")


def call(page, path, **body):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    reply = page.request.post(f"/api/{path}", data=body or "{}", headers=headers)
    assert reply.ok, reply.text()
    return reply.json()


def start_waiting(page, **options):
    return call(page, "runs", flow="wholesale", input={"customer": "Eri"}, **options)["id"]


def wait_for_an_update(page):
    """Returns once an answer that was asked for after this call has been dealt with."""
    for _ in range(2):
        page.wait_for_event("request", lambda request: "x-tsumugi-update" in request.headers)


def test_an_update_costs_no_selection_no_click_and_no_opened_section(page):
    run_id = start_waiting(page)
    page.goto(f"run/{run_id}/")
    expect(node(page, "approval")).to_contain_text("WAITING")
    page.get_by_text("Legend").click()
    duration = page.locator("#facts div", has_text="Duration").locator("dd")
    duration.select_text()
    selected = page.evaluate("getSelection().toString()")
    wait_for_an_update(page)
    assert page.evaluate("getSelection().toString()") == selected != ""
    page.evaluate("getSelection().removeAllRanges()")
    expect(duration).not_to_have_text(selected)
    expect(page.get_by_text("passes data on")).to_be_visible()

    # This button is not on the page that comes while it is pressed.
    page.get_by_role("link", name="Cancel").hover()
    page.mouse.down()
    call(page, f"runs/{run_id}/cancel")
    page.wait_for_event("requestfinished", lambda r: "CANCELLED" in r.response().text())
    page.mouse.up()
    expect(page.locator(".messagelist")).to_contain_text("The run has changed since you saw it")


def test_the_list_updates_and_keeps_ticks_typed_text_and_its_order(page):
    first = start_waiting(page, group="list")
    page.goto("run/?group=list")
    rows = page.locator("#rows tr")
    page.get_by_label(f"Select {first}").check()
    page.get_by_label("Search").fill("half a wo")
    call(page, f"runs/{first}/cancel")
    second = start_waiting(page, group="list")
    expect(page.locator("#held")).to_be_visible()
    expect(rows).to_contain_text(["CANCELLED"])
    expect(rows).to_have_count(1)
    expect(page.get_by_label(f"Select {first}")).to_be_checked()
    expect(page.get_by_label("Search")).to_be_focused()

    page.get_by_label(f"Select {first}").uncheck()
    page.mouse.move(0, 0)
    expect(rows).to_contain_text([second, first])
    expect(page.get_by_label(f"Select {first}")).to_be_focused()
    expect(page.locator("#held")).to_be_hidden()
    page.get_by_role("button", name="Find").click()
    expect(page).to_have_url(re.compile(r"q=half\+a\+wo.*group=list"))


def test_a_long_id_widens_no_page(page):
    order = {"customer": "W" * 200, "flaky_gateway": True}
    run_id = call(page, "runs", flow="checkout", input=order, id="W" * 128, group="W" * 200)["id"]
    page.goto(f"run/{run_id}/")
    expect(page.locator("#state")).to_have_text("FAILED")
    paths = [f"run/{run_id}/{rest}" for rest in ("", "resume/", "node/charge/", "node/labels/")]
    paths += ["run/", "run/add/checkout/", "flow/checkout/", "schedule/", "limit/", "overview/"]
    too_wide = """() => [...document.querySelectorAll("html, #content-start, .scroll")]
        .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.className)"""
    for path in paths:
        page.goto(path)
        for width in 375, 1280:
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(too_wide) == [], (path, width)


def test_from_the_overview_to_a_charge_that_did_go_through(page):
    order = {"customer": "Gen", "flaky_gateway": True}
    run_id = call(page, "runs", flow="checkout", input=order, tags={"order": 2077})["id"]
    page.goto("overview/")
    page.get_by_label("Find a run").fill("2077")
    page.keyboard.press("Enter")
    expect(page.locator("#rows")).to_contain_text("FAILED")
    page.get_by_role("link", name=run_id).click()
    page.get_by_role("link", name="Resume", exact=True).click()
    expect(page.locator("#plan")).not_to_contain_text("reserve")
    page.wait_for_load_state()
    page.get_by_label("Also redo").select_option("reserve")
    expect(page.locator("#plan")).to_contain_text("reserve")
    page.get_by_role("link", name="Go back").click()
    node(page, "charge").click()
    page.get_by_role("link", name="Mark as done").click()
    page.get_by_label("Its result").fill('"receipt-17"')
    page.get_by_role("button", name="Mark").click()
    expect(page.locator("#state")).to_have_text("COMPLETED")
    expect(page.locator("#entries")).to_contain_text("admin")


@pytest.mark.slow
def test_all_that_match_goes_on_after_a_lost_piece_and_ends_by_itself(page):
    for _ in range(105):
        call(page, "runs", flow="follow_up", input="Hana", delay=3600, tags={"batch": 7})
    page.goto("run/?tag=batch%3D7")
    page.get_by_role("link", name="Cancel all").click()
    expect(page.locator("#tally")).to_contain_text("105 runs match")
    page.wait_for_load_state()
    expect(page.locator("#broken")).to_be_hidden()
    page.route(page.url, lambda route: route.fulfill(status=503), times=1)
    page.get_by_role("button", name="Cancel them").click()
    expect(page.locator("#broken")).to_be_visible()
    page.get_by_role("button", name="Continue").click()
    expect(page.locator("#tally")).to_contain_text("Cancelled 105 of 105")
    expect(page.get_by_role("button", name="Continue")).to_be_hidden()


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


@pytest.mark.skipif(django.VERSION < (6, 1), reason="the admin has nonces since Django 6.1")
def test_these_tests_run_under_a_nonce_only_policy(page):
    policy = page.goto("run/").headers["content-security-policy"]
    assert re.search(r"script-src 'nonce-[\w-]+'; style-src 'nonce-[\w-]+';", policy)


def test_the_breadcrumbs_look_like_the_admins_own(page):
    page.goto("../auth/user/")
    colour = page.locator(".breadcrumbs").evaluate("bar => getComputedStyle(bar).backgroundColor")
    page.goto("run/checkout:order-1041/node/charge/")
    expect(page.locator(".breadcrumbs")).to_have_css("background-color", colour)
    links = ["Home", "Tsumugi", "Runs", "checkout:order-1041"]
    expect(page.locator(".breadcrumbs a")).to_have_text(links)


def test_the_graph_follows_the_admins_theme(page):
    page.goto("flow/checkout/")
    box = node(page, "charge").locator("rect")
    expect(box).to_have_css("stroke", "rgb(65, 118, 144)")
    page.emulate_media(color_scheme="dark")
    expect(box).to_have_css("stroke", "rgb(121, 174, 200)")
    page.evaluate("document.documentElement.dataset.theme = 'light'")
    expect(box).to_have_css("stroke", "rgb(65, 118, 144)")


@pytest.mark.parametrize("path", ["run/add/checkout/", "schedule/checkout/subscription/run/"])
def test_a_double_click_makes_one_run_with_no_javascript(browser, demo, path):
    site, cookies = demo
    with browser.new_page(base_url=site, storage_state=cookies, java_script_enabled=False) as page:
        # The button is clicked by its place, so it must be on the screen.
        page.set_viewport_size({"width": 1280, "height": 1400})
        page.goto(f"admin/django_tsumugi/{path}")
        if path.startswith("run"):
            page.get_by_label("Customer").fill("Eri")
        button = page.locator(".submit-row [type=submit]").bounding_box()
        answers = []

        def click():
            page.mouse.click(button["x"] + 5, button["y"] + 5)

        def hold_back_the_first_answer(route):
            answers.append(route.fetch(max_redirects=0))
            if len(answers) == 1:
                click()
            else:
                route.fulfill(response=answers[1])

        page.route(page.url, hold_back_the_first_answer)
        click()
        expect(page.locator(".messagelist")).to_contain_text("had already been submitted")
        first, second = (answer.headers["location"] for answer in answers)
        assert first == second
        assert page.url.endswith(first)
        # Who took the actions.
        expect(page.get_by_role("cell", name="admin", exact=True)).to_have_count(1)


def test_two_web_processes_that_get_one_form_at_once_start_one_run(demo, environment, tmp_path):
    (site, cookies), port = demo, free_port()
    command = "examples/django_shop/manage.py", "runserver", "--noreload", f"127.0.0.1:{port}"
    jar = {cookie["name"]: cookie["value"] for cookie in cookies["cookies"]}
    path = "admin/django_tsumugi/run/add/follow_up/"

    def call(site, method="POST", form=None):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                method, site + path, data=form, cookies=jar, allow_redirects=False
            )

    options = {"log": tmp_path / "log", "ready": lambda log: is_listening(port)}
    with background(*command, *STRICT, **options, **environment), ThreadPoolExecutor(6) as pool:
        form = hidden_of(call(site, "GET"))
        form |= {"input": "Eri", "_id": "twice", "csrfmiddlewaretoken": jar["csrftoken"]}
        sites = [site, f"http://127.0.0.1:{port}/"] * 3
        replies = pool.map(lambda each: call(each, form=form), sites)
        # A second start would be refused, since the id is taken.
        led_to = {reply.headers.get("location") for reply in replies}
    assert led_to == {"/admin/django_tsumugi/run/follow_up:twice/"}


def test_going_back_neither_swallows_new_input_nor_drops_a_secret_unseen(page):
    start(page, "checkout")
    page.get_by_label("Card").fill("mine")
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#values")).to_contain_text("Eri")
    page.go_back()
    expect(page.get_by_label("Customer")).to_be_empty()
    page.get_by_label("Customer").fill("Fumi")
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#values")).to_contain_text("Fumi")


def test_a_mistyped_number_and_the_secret_that_its_refusal_dropped(page):
    start(page, "checkout")
    page.get_by_label("Card").fill("hunter2")
    page.get_by_label("Parcels").press_sequentially("12-")
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#id_parcels_error")).to_contain_text("whole number")
    assert "hunter2" not in page.content()
    page.get_by_label("Parcels").fill("1")
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#id_card_error")).to_contain_text("required")


def test_pasted_line_breaks_are_posted(page):
    start(page, "checkout")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("navigator.clipboard.writeText('a\\nb')")
    for label in "Customer", "Card":
        page.get_by_label(label).fill("")
        page.keyboard.press("Control+V")
    expect(page.get_by_label("Card")).to_have_css("-webkit-text-security", "disc")
    with page.expect_request(lambda request: request.method == "POST") as posted:
        page.get_by_role("button", name="Start").click()
    assert posted.value.post_data_json["card"] == "a\r\nb"
    expect(page.locator("#values")).to_contain_text(r'"customer": "a\nb"')
