"""What a person meets in a day at the admin, in Chromium: Hebrew, Back, an expired sign-in."""

import re

import pytest
from playwright.sync_api import expect

from flask_solidloop.testing import call
from tests.admin.test_browser import ANSWER, page, press, shop
from tests.admin.test_clicks import post
from tests.harness.model import Gate
from tests.harness.waiting import until
from tests.live.deployment import start_loop

__all__ = ["page", "shop"]

pytestmark = pytest.mark.slow

GAPS = """element => {
    const range = document.createRange();
    range.selectNodeContents(element);
    const [text, box] = [range.getBoundingClientRect(), element.getBoundingClientRect()];
    return [text.left - box.left, box.right - text.right];
}"""


def test_each_paragraph_runs_in_the_direction_of_its_language(shop, page):
    shop.model.says("שלום, ההזמנה נשלחה.\n\nIt has shipped.")
    page.goto(start_loop(shop.admin, "أين طلبي؟"))
    expect(page.locator(f"{ANSWER} p")).to_have_count(2)
    places = [page.locator(".user div.plain"), *page.locator(f"{ANSWER} p").all()]
    gaps = [place.evaluate(GAPS) for place in places]
    assert [left > right for left, right in gaps] == [True, True, False]


def test_what_is_typed_while_a_message_is_on_its_way_stays(shop, page):
    shop.model.says([Gate()])
    page.goto(start_loop(shop.admin, "Wait."))
    held = []
    page.route("**/messages", lambda route: held.append(route))
    page.locator("#steer").fill("First.")
    page.keyboard.press("Control+Enter")
    page.keyboard.type("Sec")
    until(lambda: page.evaluate("true") and held)
    held[0].continue_()
    expect(page.locator(".badge.pending")).to_have_count(1)
    page.keyboard.type("ond.")
    expect(page.locator("#steer")).to_have_value("Second.")


def test_the_focus_stays_near_a_button_that_has_gone(shop, page):
    shop.model.says([Gate()], call("refund", number=7), "Refunded.")
    page.goto(start_loop(shop.admin, "Refund order 7."))
    expect(page.locator("[data-draft]")).to_be_visible()
    page.locator("#pause").press("Enter")
    expect(page.locator("#status")).to_have_text("paused")
    expect(page.locator("#head")).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator("#resume")).to_be_focused()
    page.keyboard.press("Enter")

    page.get_by_role("button", name="Approve", exact=True).press("Enter")
    expect(page.locator(ANSWER)).to_have_text("Refunded.")
    expect(page.locator("#transcript :focus")).to_have_count(1)


def test_after_back_the_filter_is_that_of_the_rows(shop, page):
    page.goto(f"{shop.admin}/loops?search=first")
    page.get_by_label("Search").fill("second")
    page.get_by_label("Status").select_option("failed")
    press(page, "Filter")
    expect(page).to_have_url(re.compile("second"))
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value("first")
    expect(page.get_by_label("Status")).to_have_value("")


def test_a_refused_request_takes_the_inspectors_last_answer_away(shop, page):
    shop.model.says("Hello.")
    page.goto(start_loop(shop.admin, "Hello."))
    page.get_by_role("link", name="Inspect orders").click()
    tool = page.locator(".call", has_text="find_order")
    tool.locator("summary").first.click()
    tool.locator("summary").last.click()
    for field, mistake in ("number", "1.5"), ("Arguments as JSON", "{"):
        tool.get_by_label("number").fill("7")
        press(page, "Call find_order")
        expect(tool.locator(".answer .badge")).to_have_text("ok")
        tool.get_by_label(field).fill(mistake)
        press(page, "Call find_order")
        expect(tool.locator(".answer")).to_be_empty()
    expect(page.get_by_role("alert")).to_contain_text("must be JSON")
    page.faults.clear()  # Chromium and htmx log the refusal.


@pytest.mark.parametrize("login", ["same site", "other site", "form"])
def test_the_hosts_login_form_is_never_pasted_into_the_page(shop, page, login):
    sign_in = shop.admin.replace("/solidloop", "/sign-in")
    if login == "other site":
        sign_in = shop.web(threads=1) + "/sign-in"
    page.goto(f"{shop.admin}/loops")
    cookie = {"name": "login", "value": "form" if login == "form" else sign_in, "url": sign_in}
    page.context.add_cookies([cookie | {"url": sign_in.split("/s")[0]}])
    try:
        page.evaluate("htmx.trigger(document.body, 'changed')")
        if login == "form":
            expect(page.get_by_role("alert")).to_contain_text("your sign-in has expired")
            expect(page.get_by_label("Password")).to_have_count(0)
            expect(page.locator("#live")).to_have_count(1)
        else:
            expect(page).to_have_url(sign_in)
    finally:
        page.context.clear_cookies()
    page.faults.clear()  # Chromium logs a redirect that the page's policy has blocked.


def test_a_turn_says_for_how_long_the_model_has_been_silent(shop, page):
    shop.model.says(["One", gate := Gate(), " two", Gate()])
    page.clock.install()
    page.goto(start_loop(shop.admin, "Count."))
    expect(page.locator("[data-stream=text]")).to_have_text("One")
    page.clock.fast_forward("03:10")
    expect(page.locator("[data-age]")).to_have_text("No text from the model for 3 min")
    gate.open()
    expect(page.locator("[data-age]")).to_be_hidden()


def test_earlier_messages_have_a_live_status_and_the_warning_stays_in_view(shop, page):
    shop.model.says("Line.\n\n" * 100, [Gate()])
    page.goto(address := start_loop(shop.admin, "Write."))
    expect(page.locator("#status")).to_have_text("completed")
    post(f"{address}/messages", content="More.")
    page.goto(f"{address}?before=2")
    expect(page.locator("#status")).to_have_text("running")
    press(page, "Pause")
    expect(page.locator("#status")).to_have_text("paused")
    post(f"{address}/stop")
    expect(page.locator("#status")).to_have_text("stopped")

    shop.worker.terminate()
    shop.worker.wait()
    try:
        page.goto(address)
        expect(warning := page.get_by_text("No worker is alive")).to_be_in_viewport()
        assert page.evaluate("scrollY") > 1000
        until(lambda: page.locator("#head").bounding_box()["y"] > warning.bounding_box()["y"] + 15)
    finally:
        shop.worker = shop.workers.start()
