"""A click does what the person saw, once: in Chromium, with real gaps between press and release."""

import httpx
import pytest
from playwright.sync_api import expect

from flask_solidloop.testing import call
from tests.admin.test_browser import ANSWER, page, press, shop
from tests.harness.model import Gate
from tests.live.deployment import start_loop

__all__ = ["page", "shop"]

pytestmark = pytest.mark.slow

GAPS = [100, 300]


def post(url, **form):
    """As another operator."""
    response = httpx.post(url, data=form, headers={"Sec-Fetch-Site": "same-origin"}, timeout=60)
    assert not response.is_error, response.text


def point_at(page, name):
    button = page.get_by_role("button", name=name, exact=True).first
    button.hover()
    expect(button).to_be_enabled()
    return button


def click(page, count=1):
    """`count` is the click's place in a double click, as an operating system reports it."""
    page.mouse.down(click_count=count)
    page.wait_for_timeout(20)
    page.mouse.up(click_count=count)


def double_click(page, name, gap):
    point_at(page, name)
    click(page)
    page.wait_for_timeout(gap)
    click(page, count=2)
    page.wait_for_timeout(1000)


def is_refusal(page):
    """Chromium and htmx log a 409."""
    expected = [fault for fault in page.faults if "409" in fault]
    page.faults[:] = [fault for fault in page.faults if fault not in expected]
    return bool(expected)


@pytest.fixture
def waiting(shop, page):
    """Starts a loop whose refunds wait, and opens the inbox."""
    urls = []

    def start(*numbers):
        shop.model.says([call("refund", number=number) for number in numbers], "Done.", "Done.")
        urls.append(start_loop(shop.admin, "Refund these."))
        page.goto(urls[0])
        expect(page.locator(".badge.awaiting_approval")).to_have_count(len(numbers))
        page.goto(f"{shop.admin}/approvals")
        return urls[0]

    yield start
    httpx.post(f"{urls[0]}/stop", headers={"Sec-Fetch-Site": "same-origin"}, timeout=60)


@pytest.mark.parametrize("gap", GAPS)
def test_a_double_click_on_approve_pays_one_refund(page, waiting, gap):
    waiting(1, 2)
    second = page.locator(".approval").last.bounding_box()
    double_click(page, "Approve", gap)
    expect(page.locator(".approval .badge")).to_have_text(["completed", "awaiting approval"])
    expect(page.locator(".decided")).to_have_text(
        "Approved by staff@example.com. Order 1 is paid back."
    )
    assert page.locator(".approval").last.bounding_box() == second


def test_a_card_that_a_colleague_decides_stays_in_place(shop, page, waiting):
    waiting(1, 2)
    first = page.locator(".approval").first.get_attribute("id").removeprefix("call-")
    point_at(page, "Approve")
    post(f"{shop.admin}/calls/{first}/reject", text="Not this one.")
    expect(page.locator(".decided")).to_contain_text("Rejected by staff@example.com")
    page.wait_for_timeout(800)
    click(page)
    page.reload()
    expect(page.locator(".approval .badge")).to_have_text(["awaiting approval"])


@pytest.mark.parametrize(("is_folded_again", "paid"), [(False, 8), (True, 7)])
def test_the_upper_approve_pays_what_the_card_shows(page, waiting, is_folded_again, paid):
    waiting(7)
    page.get_by_text("Edit the arguments").click()
    page.get_by_label("Arguments").fill('{"number": 8}')
    if is_folded_again:
        page.get_by_text("Edit the arguments").click()
    press(page, "Approve")
    expect(page.locator(".decided")).to_contain_text(f"Order {paid} is paid back.")


def test_what_the_user_writes_reaches_a_card_that_is_in_use(page, waiting):
    loop_url = waiting(7)
    page.get_by_label("Why it is rejected").fill("Hm")
    post(f"{loop_url}/messages", content="Wait, do not refund it")
    expect(page.locator(".unread")).to_contain_text("Wait, do not refund it")
    page.keyboard.type("m.")
    expect(page.get_by_label("Why it is rejected")).to_have_value("Hmm.")


def test_an_approval_is_refused_if_the_user_wrote_after_the_last_refresh(page, waiting):
    loop_url = waiting(7)
    page.route("**/approvals?*", lambda route: route.fulfill(status=204))
    post(f"{loop_url}/messages", content="Wait, do not refund it")
    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("The user has written since")
    page.unroute("**/approvals?*")
    expect(page.locator(".unread")).to_be_visible()
    assert is_refusal(page)
    press(page, "Approve")
    expect(page.locator(".decided")).to_contain_text("paid back")


def test_a_verdict_on_an_attempt_that_a_colleague_has_repeated_is_refused(shop, page, waiting):
    waiting(0)
    call_id = page.locator(".approval").get_attribute("id").removeprefix("call-")
    press(page, "Approve")
    page.get_by_label("What the model is told").fill("The bank has no record.")
    page.route("**/approvals?*", lambda route: route.fulfill(status=204))
    post(f"{shop.admin}/calls/{call_id}/retry")
    press(page, "It failed")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was done")
    page.wait_for_timeout(100)
    assert is_refusal(page)


def newest_loop(shop):
    with shop.browser.new_page() as page:
        page.goto(f"{shop.admin}/loops")
        return int(page.locator("tbody a").first.get_attribute("href").rpartition("/")[2])


@pytest.mark.parametrize("gap", GAPS)
def test_a_double_click_on_start_or_fork_makes_one_loop(shop, page, gap):
    shop.model.says("Hello.", "Hello.", "Hello.")
    page.goto(start_loop(shop.admin, "Hi."))
    expect(page.locator(ANSWER)).to_have_text("Hello.")
    before = newest_loop(shop)
    double_click(page, "Fork", gap)
    assert newest_loop(shop) == before + 1

    page.goto(f"{shop.admin}/loops/new")
    page.get_by_label("First message").fill("Hi.")
    double_click(page, "Start", gap)
    expect(page.locator(ANSWER)).to_have_text("Hello.")
    assert newest_loop(shop) == before + 2


@pytest.mark.parametrize("name", ["Fork", "Rewind"])
def test_a_click_does_nothing_before_the_scripts_have_run(shop, page, name):
    shop.model.says("Hello.")
    page.goto(start_loop(shop.admin, "Hi."))
    expect(page.locator(ANSWER)).to_have_text("Hello.")
    sent = []
    page.on("request", lambda asked: asked.method == "POST" and sent.append(asked.url))
    page.route("**/htmx.min.js", lambda route: None)  # Never answered.
    page.reload(wait_until="commit")
    page.get_by_role("button", name=name).first.hover(force=True)
    click(page)
    page.wait_for_timeout(500)
    assert sent == []


def test_a_second_click_that_the_browser_delivers_late_does_nothing(shop, page):
    shop.model.says("Hello.")
    page.goto(original := start_loop(shop.admin, "Hi."))
    expect(page.locator(ANSWER)).to_have_text("Hello.")
    before = newest_loop(shop)
    point_at(page, "Fork")
    click(page)
    page.wait_for_url(lambda url: url != original)
    point_at(page, "Fork")
    click(page, count=2)
    page.wait_for_timeout(500)
    assert newest_loop(shop) == before + 1


def test_a_button_that_comes_under_the_pointer_is_off_for_a_moment(shop, page):
    shop.model.says(["Thinking", gate := Gate()])
    page.goto(start_loop(shop.admin, "Think."))
    gate.reached()
    page.evaluate("""() => new MutationObserver(() => {
        window.lastOff = document.querySelector("button:disabled")?.textContent ?? window.lastOff;
    }).observe(document.body, { subtree: true, attributeFilter: ["disabled"] })""")
    press(page, "Pause")
    expect(page.locator("#status")).to_have_text("paused")
    point_at(page, "Resume")
    assert page.evaluate("window.lastOff") == "Resume"


@pytest.mark.parametrize("gap", GAPS)
def test_a_double_click_on_pause_or_cancel_acts_once(shop, page, gap):
    shop.model.says(["Thinking", gate := Gate()])
    page.goto(loop_url := start_loop(shop.admin, "Think."))
    gate.reached()
    double_click(page, "Pause", gap)
    expect(page.locator("#status")).to_have_text("paused")

    for text in "One.", "Two.":
        post(f"{loop_url}/messages", content=text)
    expect(page.locator(".badge.pending")).to_have_count(2)
    double_click(page, "Cancel", gap)
    expect(page.locator(".user.aside .plain:not(button)")).to_have_text(["Two."])


def test_pause_takes_a_click_during_which_the_loop_changes(shop, page):
    shop.model.says([first := Gate(), call("find_order", number=1)], ["Still", second := Gate()])
    page.goto(start_loop(shop.admin, "Look."))
    first.reached()
    point_at(page, "Pause")
    page.mouse.down()
    with page.expect_response("**/changes*"):
        first.open()
    second.reached()
    page.wait_for_timeout(200)
    page.mouse.up()
    expect(page.locator("#status")).to_have_text("paused")
    expect(page.locator(".call .badge")).to_have_text("completed")
