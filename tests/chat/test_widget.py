"""The widget in Chromium, under a strict Content-Security-Policy, with a real worker."""

import os
from datetime import date
from types import SimpleNamespace
from typing import Literal

import pytest
from flask import abort, render_template_string, request
from playwright.sync_api import expect
from pydantic import BaseModel

from demo_app.services import serve
from flask_solidloop import (
    CallContext,
    Citation,
    ConfigurationError,
    HttpServer,
    Loop,
    OAuth,
    Refuse,
)
from flask_solidloop.testing import call
from tests.harness.browser import chromium
from tests.harness.model import Gate
from tests.mcp.authorization_server import Tracker

pytestmark = pytest.mark.slow

POLICY = "default-src 'self'; require-trusted-types-for 'script'"
PAGE = """<!doctype html><html lang="en" dir="{{ request.args.dir }}"><title>Shop</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<link rel="stylesheet" href="/shop.css">{{ solidloop_chat("/support", words=words) }}"""
STYLES = """body { font-family: system-ui, sans-serif; --accent: light-dark(#2456d6, #8fb0ff) }
solidloop-chat { --solidloop-accent: var(--accent) }"""
BRIGHTNESS = """(element) => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    canvas.fillStyle = getComputedStyle(element).backgroundColor;
    canvas.fillRect(0, 0, 1, 1);
    return canvas.getImageData(0, 0, 1, 1).data[1];
}"""


class Slot(BaseModel):
    day: date
    time: Literal["Morning", "Afternoon"]


@pytest.fixture
def shop(site, model):
    shop = SimpleNamespace(customer="visitor 1", words={}, gate=Gate(), problems=[])

    @site.tools.tool(idempotent=True)
    def reschedule(ctx: CallContext):
        slot = ctx.ask("When should it come?", Slot)
        ctx.progress("Booking the courier", done=1, total=2)
        shop.gate.wait()
        return f"{slot.day} {slot.time} {ctx.ask('Leave it at the door?', bool)}"

    def preview(arguments, ctx):
        return "It cannot be undone."

    site.tools.tool(lambda number: 1, name="cancel", requires_approval=True, preview=preview)
    site.tools.tool(lambda: 1, name="refund", requires_approval=True)

    def cite(turn, call_next):
        call_next(turn)
        if "policy" in turn.reply.content:
            turn.reply.citations = [Citation("https://shop.example/delivery", "Delivery policy")]

    def check_input(self, message):
        if message.text == "Abuse":
            raise Refuse("Not that.")

    def before_send(subject, content):
        if content == "quota":
            abort(429, "That is enough for today.")

    site.solidloop.llm_middlewares.use(cite, live_text=True)
    shop.agent = site.agent(provider=model.provider(), max_retries=0, check_input=check_input)
    connect = site.solidloop.oauth_blueprint(principal=lambda: shop.customer)
    site.app.register_blueprint(connect, url_prefix="/connect")
    chats = shop.agent.blueprint(
        auth=lambda *_: shop.customer, approvals=["cancel"], uploads=True, before_send=before_send
    )
    site.app.register_blueprint(chats, url_prefix="/support")

    @site.app.get("/")
    @site.app.get("/shop.css")
    @site.app.get("/favicon.ico")
    def page():
        if request.path != "/":
            return STYLES, {"Content-Type": "text/css"}
        return render_template_string(PAGE, words=shop.words), {"Content-Security-Policy": POLICY}

    def say(text):
        shop.page.get_by_role("textbox").last.fill(text)
        shop.page.keyboard.press("Enter")

    def picture(name):
        if folder := os.environ.get("SCREENSHOTS"):
            shop.page.locator("solidloop-chat").screenshot(path=f"{folder}/{name}.png")

    def note(message):
        if "Failed to load resource" not in message.text:
            shop.problems.append(message.text)

    site.worker()
    with serve(site.app, 0) as url, chromium() as browser:
        shop.url = url
        shop.page = browser.new_context(viewport={"width": 900, "height": 760}).new_page()
        shop.page.on("console", note)
        shop.page.on("pageerror", lambda error: shop.problems.append(str(error)))
        shop.page.goto(url)
        shop.say, shop.picture, shop.texts = say, picture, shop.page.locator(".messages .text")
        shop.button = lambda name: shop.page.get_by_role("button", name=name, exact=True)
        shop.loop = lambda: site.until(site.db.session.query(Loop).first)
        yield shop
        shop.gate.open()
    assert shop.problems == []


def test_a_conversation_with_questions_progress_and_approvals(site, model, shop):
    page = shop.page
    model.says("You are welcome.")
    shop.say("Thanks for the quick refund")
    expect(shop.texts.last).to_have_text("You are welcome.")
    shop.button("New chat").click()
    model.says(
        "Order **1002** has shipped, and is due on Friday. By our policy you can:\n\n"
        "- have it come on another day\n- send it back within 30 days",
        ["I can move it.", call("reschedule")],
        [call("cancel", number=1004), call("refund")],
        "All done.",
    )
    shop.say("Where is order 1002?")
    expect(page.locator(".prose strong")).to_have_text("1002")
    expect(page.get_by_role("link", name="Delivery policy")).to_be_visible()
    shop.say("I am away on Friday.")
    page.get_by_label("Day").fill("2027-03-01")
    page.get_by_label("Time").select_option("Morning")
    expect(page.get_by_role("status")).to_contain_text("When should it come?")
    page.set_viewport_size({"width": 900, "height": 900})
    shop.picture("desktop")
    shop.button("Answer").press("Enter")
    expect(page.get_by_role("progressbar", name="Booking the courier")).to_be_visible()
    shop.gate.open()
    shop.button("Yes").click()
    expect(page.get_by_role("group")).to_contain_text("It cannot be undone.")
    page.set_viewport_size({"width": 360, "height": 740})
    frame = page.locator(".frame")
    light = frame.evaluate(BRIGHTNESS)
    page.emulate_media(color_scheme="dark")
    assert (light > 200, frame.evaluate(BRIGHTNESS) < 60) == (True, True)
    shop.picture("phone")
    shop.button("Approve").press("Enter")
    expect(page.locator(".notice")).to_contain_text("Waiting for our staff")
    expect(page.get_by_role("region", name="Conversation")).to_be_focused()

    loop = site.fresh(site.db.session.query(Loop).order_by(Loop.id.desc())).first()
    site.commit(loop.pending_approvals[0].approve())
    expect(page.get_by_role("status")).to_have_text("All done.")
    assert site.fresh(loop).tool_calls[0].result == "2027-03-01 Morning True"
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    shop.button("Earlier chats").click()
    page.get_by_role("button", name="Thanks for the quick refund").first.click()
    expect(shop.texts).to_have_text(["Thanks for the quick refund", "You are welcome."])
    shop.button("Earlier chats").click()
    page.on("dialog", lambda dialog: dialog.accept())
    shop.button("Delete: Thanks for the quick refund").click()
    expect(page.locator("nav li")).to_have_count(1)


def test_a_double_click_does_not_approve_the_card_that_comes_next(site, model, shop):
    model.says(call("cancel", number=1), call("cancel", number=2), "Done.")
    shop.say("Cancel both")
    shop.button("Approve").click()
    expect(shop.page.locator(".card dd")).to_have_text("2")
    shop.button("Approve").hover()
    shop.page.mouse.down(click_count=2)
    shop.page.mouse.up(click_count=2)
    shop.button("Reject").click()
    expect(shop.texts.last).to_have_text("Done.")
    assert [made.status for made in shop.loop().tool_calls] == ["completed", "rejected"]


def test_earlier_chats_come_a_page_at_a_time(model, shop, monkeypatch):
    monkeypatch.setattr("flask_solidloop.web.chat.blueprint.CHATS_IN_A_PAGE", 2)
    model.rule = lambda body: "Hello."
    for number in range(3):
        message = {"id": f"m{number}", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
        posted = {"id": f"chat{number}", "messages": [message]}
        assert shop.page.request.post(f"{shop.url}/support/chat", data=posted).ok
    shop.page.reload()
    expect(shop.page.locator("nav .open")).to_have_count(2)
    shop.button("Show more").click()
    expect(shop.page.locator("nav .open")).to_have_count(3)


def test_a_models_html_scripts_and_remote_images_stay_text(model, shop):
    requested = []
    shop.page.on("request", lambda sent: requested.append(sent.url))
    hostile = (
        f"<img src={shop.url}/leak onerror=alert(1)><script>alert(1)</script>\n\n"
        f"![x]({shop.url}/leak) [click](javascript:alert(1)) [own](/leak)"
    )
    model.says([hostile, call("cancel", number=hostile)])
    shop.say(hostile)
    expect(shop.page.get_by_role("group")).to_contain_text("<script>")
    expect(shop.texts.last).to_contain_text(f"![x]({shop.url}/leak) [click](javascript:alert(1))")
    assert shop.page.locator(".frame :is(img, script, a)").count() == 0
    assert not [url for url in requested if "leak" in url]


def test_reload_stop_retry_regenerate_and_edit_leave_each_text_once(model, shop):
    def hang_up():
        raise ConnectionError

    model.says(
        ["One, ", gate := Gate(), "two."], ["Half", cut := Gate(), hang_up], ["Long", Gate()]
    )
    shop.say("Count")
    expect(shop.texts).to_have_text(["Count", "One,"])
    shop.page.reload()
    expect(shop.texts).to_have_text(["Count", "One,"])
    gate.open()
    expect(shop.texts).to_have_text(["Count", "One, two."])

    shop.button("Answer again").click()
    expect(shop.texts).to_have_text(["Count", "Half"])
    cut.open()
    expect(shop.page.locator(".notice")).to_contain_text("could not answer")
    expect(shop.texts).to_have_text(["Count"])
    shop.button("Try again").click()
    expect(shop.texts).to_have_text(["Count", "Long"])
    shop.button("Stop").click()
    expect(shop.page.locator(".notice")).to_contain_text("Stopped.")
    assert shop.loop().status == "stopped"

    model.says("Three.")
    shop.button("Edit").press("Enter")
    shop.page.keyboard.type(" on")
    shop.page.keyboard.press("Enter")
    expect(shop.texts).to_have_text(["Count on", "Three."])


def test_what_goes_wrong_is_said_in_place_and_keeps_what_was_typed(site, model, shop):
    page = shop.page
    alert, box = page.get_by_role("alert"), page.get_by_role("textbox")
    shop.say("quota")
    expect(alert).to_have_text("That is enough for today.")
    expect(box).to_have_value("quota")

    model.says("Seen.")
    expect(shop.button("Attach files")).to_be_visible()
    files = [{"name": name, "mimeType": "", "buffer": b"%PDF-1.4"} for name in ("a.pdf", "b.pdf")]
    page.locator("[type=file]").set_input_files(files)
    shop.button("Remove b.pdf").click()
    page.route("**/chat", lambda route: (route.fetch(), route.abort()), times=1)
    shop.say("Look")
    expect(shop.texts).to_have_text(["Look", "Seen."])
    expect(box).to_have_value("Look")
    box.press("Enter")
    expect(box).to_have_value("")
    expect(shop.texts).to_have_text(["Look", "Seen."])
    expect(page.locator(".bubble .chip")).to_have_text("a.pdf")

    page.route("**/chat", lambda r: r.fulfill(status=302, headers={"Location": "/"}), times=1)
    shop.say("More")
    expect(alert).to_contain_text("signed out")
    page.reload()
    expect(shop.texts).to_have_text(["Look", "Seen."])
    shop.customer = None
    shop.say("More")
    expect(alert).to_contain_text("signed out")
    shop.customer = "visitor 1"
    site.commit(shop.loop().freeze())
    box.press("Enter")
    expect(page.locator(".notice")).to_contain_text("This chat is closed")
    shop.customer = "visitor 2"
    page.reload()
    expect(page.get_by_text("How can we help?")).to_be_visible()
    expect(alert).to_have_text("")


def test_a_visitor_connects_their_account_and_the_chat_goes_on(site, model, shop):
    with Tracker() as tracker:
        shop.agent.mcps = [HttpServer("tracker", tracker.url, oauth=OAuth())]
        model.says(call("whoami"), "You are connected.")
        shop.say("Who am I?")
        expect(shop.page.get_by_role("status")).to_contain_text("connect your account at tracker.")
        shop.picture("connect")
        with shop.page.context.expect_page() as opened:
            shop.page.get_by_role("link", name="Connect").press("Enter")
        opened.value.get_by_label("Account").fill("first")
        opened.value.get_by_role("button", name="Allow").click()
        expect(opened.value.get_by_role("heading")).to_have_text("Connected")
        opened.value.close()
        expect(shop.texts).to_have_text(["Who am I?", "You are connected."])
        assert tracker.calls == ["first"]


def test_a_long_chat_in_two_tabs_by_keyboard(site, model, shop):
    page, said = shop.page, [f"Q{number}" for number in range(53)]
    model.says(["A0", gate := Gate()], "A1", "A2")
    shop.say(said[0])
    expect(shop.texts).to_have_text(["Q0", "A0"])
    loop = shop.loop()
    for text in said[1:]:
        site.runtime.verbs.send(loop, text, text, None, meta={"from_chat": True})
    site.commit()
    gate.open()
    expect(shop.texts.last).to_have_text("A1")
    page.reload()
    expect(shop.texts).to_have_count(51)
    expect(shop.button("Send")).to_have_css("background-color", "rgb(36, 86, 214)")
    page.set_viewport_size({"width": 900, "height": 400})
    expect(shop.texts.last).to_be_in_viewport()
    shop.button("Show earlier messages").press("Enter")
    expect(shop.texts).to_have_text(["Q0", "A0", *said[1:], "A1"])
    expect(page.get_by_role("region", name="Conversation")).to_be_focused()
    shop.say("Abuse")
    expect(shop.texts).to_have_text(["Q0", "A0", *said[1:], "A1", "Not that."])
    expect(shop.button("Answer again")).to_have_count(0)

    other = page.context.new_page()
    other.goto(shop.url)
    other.on("dialog", lambda dialog: dialog.accept())
    other.get_by_role("button", name="Delete: Q0").press("Enter")
    expect(other.get_by_text("There are none yet.")).to_be_visible()
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.get_by_text("There are none yet.")).to_be_visible()
    assert page.evaluate("Object.values(sessionStorage)") == [""]
    shop.say("Anew")
    expect(shop.texts).to_have_text(["Anew", "A2"])


def test_it_is_translated_and_runs_right_to_left(model, shop):
    shop.words = {"title": '"الدعم"', "placeholder": "اكتب رسالة"}
    shop.page.goto(f"{shop.url}/?dir=rtl")
    model.says("تم **شحن** طلبك.\n\n- الجمعة\n- السبت")
    shop.say("أين طلبي؟")
    expect(shop.page.get_by_role("heading", name='"الدعم"')).to_be_visible()
    expect(shop.page.locator(".prose p")).to_have_css("direction", "rtl")
    shop.picture("rtl")
    bubble, chats = (shop.page.locator(each).bounding_box() for each in (".bubble", "nav"))
    assert bubble["x"] < 100 < 600 < chats["x"]


def test_a_mistyped_word_is_refused(site):
    with pytest.raises(ConfigurationError, match="Did you mean 'title'"):
        render_template_string("{{ solidloop_chat('/support', words={'titel': 'Help'}) }}")
