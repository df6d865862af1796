"""A question, live progress and a rewind on one open page, in Chromium."""

from threading import Semaphore, Thread

import pytest
from playwright.sync_api import expect
from werkzeug.serving import make_server

from flask_solidloop import CallContext
from flask_solidloop.testing import call, script
from tests.admin.scene import MARKUP
from tests.admin.test_agents_at_work import Slot
from tests.harness.browser import chromium

pytestmark = pytest.mark.slow


def test_a_question_is_answered_progress_shows_and_a_rewind_keeps_what_was_typed(site, admin):
    steps = Semaphore(0)

    @site.tools.tool(read_only=True)
    def move(ctx: CallContext) -> str:
        slot = ctx.ask("When?", Slot)
        for done, message in enumerate([MARKUP, f"Booking {slot.day}, evening: {slot.evening}"]):
            ctx.progress(message, done=done, total=2)
            steps.acquire(timeout=30)
        return "Moved."

    script(agent := site.agent(), call("move"), call("move"), "Done.")
    server = make_server("127.0.0.1", 0, site.app, threaded=True)
    Thread(target=server.serve_forever).start()
    site.callback(server.shutdown)
    site.worker()
    loop = site.start(agent)
    with chromium() as browser:
        page, faults = browser.new_page(), []
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda box: box.accept())
        page.goto(f"http://127.0.0.1:{server.port}/solidloop/loops/{loop.id}")
        page.get_by_role("button", name="Decline").click()
        expect(page.locator(".call .badge.failed")).to_be_visible()
        page.get_by_label("Day").fill("2027-03-01")
        page.get_by_label("Evening").select_option("yes")
        page.get_by_role("button", name="Answer for the user").click()
        expect(page.locator(".report")).to_have_text(MARKUP)
        steps.release()
        expect(page.locator(".report")).to_have_text("Booking 2027-03-01, evening: True")
        expect(page.locator(".report progress")).to_have_attribute("value", "1")
        page.reload()
        expect(page.locator(".report")).to_contain_text("Booking")
        steps.release()
        expect(page.locator("#status")).to_have_text("completed")

        page.locator("#steer").fill("Half a thought")
        page.get_by_role("button", name="Rewind").first.click()
        expect(page.locator(".message .badge.rewound")).to_have_count(4)
        expect(page.locator(".message")).to_have_count(4)
        expect(page.locator("#steer")).to_have_value("Half a thought")
        assert faults == []
