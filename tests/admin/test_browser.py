"""The admin in Chromium, with gunicorn and a worker in processes of their own.

The app has Flask-WTF's CSRFProtect, and is mounted under a path.
"""

import re

import httpx
import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from flask_solidloop.testing import call
from flask_solidloop.testing.postgres import temporary_database
from tests.admin.scene import MARKUP
from tests.harness.browser import chromium
from tests.harness.model import Gate
from tests.harness.site import sent
from tests.live.deployment import Deployment, start_loop

pytestmark = pytest.mark.slow

DRAFT, ANSWER = "[data-stream=text]", ".assistant:not(.aside) .prose"


@pytest.fixture(scope="module")
def shop(solidloop_postgres, tmp_path_factory):
    template, folder = sa.make_url(solidloop_postgres).database, tmp_path_factory.mktemp("shop")
    with (
        temporary_database(solidloop_postgres, template=template) as url,
        Deployment(url, folder, lease_seconds=3, reap_interval=0.2) as shop,
    ):
        shop.worker = shop.workers.start()
        shop.admin = shop.web(threads=20, SCRIPT_NAME="/shop") + "/shop/solidloop"
        allowed = ["clipboard-read", "clipboard-write"]
        shop.browser = shop.enter_context(chromium()).new_context(permissions=allowed)
        yield shop


@pytest.fixture
def page(shop):
    """Fails the test on an error in the console, or a request to anywhere else."""
    faults = []
    with shop.browser.new_page() as page:
        page.faults = faults
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda asked: "//127.0.0.1:" in asked.url or faults.append(asked.url))
        page.on("dialog", lambda box: box.accept() if box.type == "confirm" else faults.append(box))
        yield page
    shop.model.replies.clear()
    assert faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_text_comes_as_it_is_written_and_once_across_a_reload(shop, page):
    gates = Gate(), Gate(), Gate()
    thought = {"reasoning_content": "Hm."}
    shop.model.says([gates[0], thought, "One 🙂 ", gates[1], MARKUP, gates[2], " **three**"])
    page.goto(f"{shop.admin}/loops/new")
    page.get_by_label("First message").fill("Count.")
    press(page, "Start")
    expect(page.locator("#status")).to_have_text("running")
    gates[0].open()
    expect(page.locator(DRAFT)).to_have_text("One 🙂")
    expect(page.locator("[data-stream=reasoning]")).to_be_visible()

    page.reload()
    expect(page.locator(DRAFT)).to_have_text("One 🙂")
    gates[1].open()
    expect(page.locator(DRAFT)).to_have_text(f"One 🙂 {MARKUP}")
    expect(page.locator("[data-stream=reasoning]")).to_have_text("Hm.")
    expect(page.locator(f"{DRAFT} *")).to_have_count(0)

    gates[2].open()
    expect(page.locator("#status")).to_have_text("completed")
    expect(page.locator(ANSWER)).to_have_text(re.compile(r"^One 🙂 <script>.* three\s*$"))
    expect(page.locator(f"{ANSWER} p *")).to_have_text(["three"])
    expect(page.locator(".message")).to_have_count(2)


def test_steer_pause_and_resume(shop, page):
    shop.model.says(["I was about to", Gate()], "Bonjour.")
    page.goto(start_loop(shop.admin, "Greet me."))
    expect(page.locator(DRAFT)).to_have_text("I was about to")
    for count, text in enumerate(["In Latin.", "In French."], 1):
        page.locator("#steer").fill(text)
        page.keyboard.press("Control+Enter")
        expect(page.locator(".badge.pending")).to_have_count(count)
    page.get_by_role("button", name="Cancel").first.click()
    expect(page.locator(".user.aside .plain:not(button)")).to_have_text(["In French."])
    expect(page.locator(DRAFT)).to_have_text("I was about to")
    expect(page.locator("#steer")).to_be_empty()

    press(page, "Pause")
    expect(page.locator("#status")).to_have_text("paused")
    expect(page.locator(DRAFT)).to_have_count(0)
    press(page, "Resume")
    expect(page.locator(ANSWER)).to_have_text("Bonjour.")
    assert sent(shop.model.requests[-1]) == [("user", "Greet me."), ("user", "In French.")]


def test_a_call_is_approved_in_the_transcript_and_changes_state_with_no_reload(shop, page):
    gate = Gate()
    shop.model.says([gate, call("find_order", number=7)], call("refund", number=7), "Refunded.")
    page.goto(start_loop(shop.admin, "Refund order 7."))
    page.evaluate("window.isFirstLoad = true")
    gate.open()
    states = page.locator(".call > summary .badge")
    expect(states).to_have_text(["completed", "awaiting approval"])
    page.locator("summary", has_text="find_order").click()
    press(page, "Approve")
    expect(page.locator(ANSWER)).to_have_text("Refunded.")
    expect(states).to_have_text(["completed", "completed"])
    expect(page.get_by_text('"status": "shipped"')).to_be_visible()
    assert page.evaluate("window.isFirstLoad")


def test_the_inbox_keeps_an_edit_through_a_mistake(shop, page):
    shop.model.says(call("refund", number=7), "Refunded.")
    loop_url = start_loop(shop.admin, "Refund order 7.")
    page.goto(f"{shop.admin}/approvals")
    page.get_by_text("Edit the arguments").click()
    page.get_by_label("Arguments").fill('{"number": 8')
    press(page, "Approve as edited")
    expect(page.get_by_role("alert")).to_contain_text("The arguments must be JSON")
    assert all("400" in fault for fault in page.faults)  # Chromium and htmx log the refusal.
    page.faults.clear()

    with page.expect_response("**/approvals*"):
        page.evaluate("htmx.trigger(document.body, 'changed')")
    page.get_by_label("Arguments").press("End")
    page.keyboard.type("}")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".decided")).to_contain_text("by staff@example.com, with an edit")
    page.goto(loop_url)
    expect(page.locator(ANSWER)).to_have_text("Refunded.")
    assert sent(shop.model.requests[-1])[-1][1].endswith("Order 8 is paid back.")


def test_an_interrupted_call_is_run_again_and_then_settled(shop, page):
    shop.model.says(call("refund", number=0), "Sorry.")
    page.goto(start_loop(shop.admin, "Refund order 0."))
    press(page, "Approve")
    press(page, "Run it again")
    expect(page.locator(".call", has_text="2 attempts")).to_contain_text("Nobody knows")
    page.get_by_label("What the model is told").fill("The bank has no record.")
    press(page, "It failed")
    expect(page.locator(ANSWER)).to_have_text("Sorry.")
    expect(page.locator(".call .badge")).to_have_text("failed")
    assert "The bank has no record." in sent(shop.model.requests[-1])[-1][1]


def test_the_inspector_and_the_wire(shop, page):
    shop.model.says("Hello.")
    page.goto(start_loop(shop.admin, "Hello."))
    page.get_by_role("link", name="Inspect orders").click()
    tool = page.locator(".call", has_text="find_order")
    tool.locator("summary").first.click()
    tool.get_by_label("number").fill("7")
    tool.get_by_label("with_history").select_option("true")
    press(page, "Call find_order")
    expect(tool.locator(".answer > pre")).to_contain_text('"with_history": true')
    expect(page.locator("tr", has_text="tools/call")).to_contain_text("staff@example.com")

    press(page, "Ask the server")
    page.locator("summary", has_text="apologise").click()
    page.locator("#offers").get_by_label("number").fill("7")
    press(page, "Get apologise")
    expect(page.locator("#offers .answer > pre")).to_have_text("Say sorry for order 7.")

    page.goto(f"{shop.admin}/events?kind=model")
    page.locator("tbody a").first.click()
    press(page, "Copy as curl")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()").startswith("curl ")


def test_on_a_sync_worker_an_open_page_is_live_and_blocks_no_other_request(shop, page):
    admin, gates = shop.web(threads=1) + "/solidloop", (Gate(), Gate())
    shop.model.says(["One ", gates[0], "two", gates[1]])
    page.goto(start_loop(admin, "Count."))
    expect(page.locator(DRAFT)).to_have_text("One")
    for _ in range(3):
        assert httpx.get(f"{admin}/loops", timeout=10).status_code == 200
    gates[0].open()
    expect(page.locator(DRAFT)).to_have_text("One two")
    gates[1].open()
    expect(page.locator(ANSWER)).to_have_text("One two")


def test_the_turn_of_a_killed_worker_is_reset(shop, page):
    gate = Gate()
    shop.model.says(["A first try", Gate()], ["A second", gate, " try"])
    page.goto(start_loop(shop.admin, "Try."))
    expect(page.locator(DRAFT)).to_have_text("A first try")
    shop.worker.kill()
    shop.worker = shop.workers.start()
    expect(page.locator(DRAFT)).to_have_text("A second")
    expect(page.locator(".assistant.aside")).to_contain_text(re.compile(r"failed.*A first", re.S))
    gate.open()
    expect(page.locator(ANSWER)).to_have_text("A second try")


def test_no_page_is_wider_than_a_phone(shop, page):
    word = "w" * 300
    shop.model.says([f"{word}\n\n|{'a|' * 40}\n|{'-|' * 40}", call("refund", number=1, note=word)])
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(start_loop(shop.admin, word))
    expect(page.locator("#status")).to_contain_text("approval")
    for url in page.url, *(f"{shop.admin}/{path}" for path in ("", "approvals", "loops", "calls")):
        page.goto(url)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, url
