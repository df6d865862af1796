"""`python -m demo_app` itself, with its own PostgreSQL, worker and web server."""

import os
import re
import shlex
import signal
import socket
import sys
from datetime import date, timedelta
from decimal import Decimal

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from demo_app.services import serve
from tests.demo.mcp_client import call_tool
from tests.docs.pages import ROOT
from tests.harness.browser import chromium
from tests.harness.waiting import until
from tests.install.terminal import Terminal
from tests.llm.openai_server import create_openai

pytestmark = pytest.mark.slow


class Demo(Terminal):
    def __init__(self, data, port=0, **env):
        command = [sys.executable, "-m", "demo_app", f"--port={port}", f"--data={data}"]
        kept = {name: os.environ[name] for name in ("PATH", "POSTGRES_BIN") if name in os.environ}
        super().__init__(f"exec {shlex.join(command)}", cwd=ROOT, env=kept | env)

    @property
    def site(self):
        self.shows("Press Ctrl-C to stop")
        return self.shows(r"Shop +(\S+)/")[1]

    def call_tool(self, name, **arguments):
        """Connects as the printed line says to."""
        line = self.shows(r'claude mcp add --transport http orders (\S+) --header "\w+: (.+)"')
        return call_tool(line[1], line[2], name, **arguments)["result"]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Demo(tmp_path_factory.mktemp("demo")) as demo:
        assert demo.site.startswith("http://127.0.0.1:")
        yield demo


@pytest.fixture
def page(demo):
    with chromium() as browser:
        page, errors = browser.new_page(base_url=demo.site), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.goto("/")
        page.get_by_role("button", name="Customer 1").click()
        yield page
        assert errors == []


def say(page, text):
    page.get_by_role("textbox", name="Write a message").fill(text)
    page.get_by_role("button", name="Send").click()


def test_it_holds_a_first_conversation_and_says_that_no_model_did(demo):
    assert "stand-in, which is not a model" in demo.output
    assert "assistant  Order 1002 (Gooseneck kettle, $64.00) is shipped" in demo.output
    assert "waits for your approval" in demo.output
    assert httpx.get(demo.shows(r"Admin +(\S+)")[1], timeout=60).status_code == 200


def test_it_holds_that_conversation_with_a_server_that_refuses_what_openai_does(tmp_path):
    with serve(openai := create_openai(), port=0) as address:
        env = {"OPENAI_BASE_URL": f"{address}/v1", "OPENAI_API_KEY": "only-for-tests"}
        with Demo(tmp_path, **env) as demo:
            demo.shows("Press Ctrl-C to stop")
            printed = demo.output
    assert re.search(r'calls  find_order .*\s+assistant  It says .*"number": 1001', printed)
    answers = [(endpoint, status) for endpoint, status, _ in openai.seen]
    assert answers == [("completions", 400), *[("responses", 200)] * 3]


def test_the_printed_line_connects_an_mcp_client_and_nothing_less_does(demo):
    assert demo.call_tool("find_order", number=1007)["structuredContent"]["item"] == "Brewing scale"
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        call_tool(f"{demo.site}/mcp/orders", "Bearer guessed", "list_orders")


def test_a_customer_chats_and_answers_a_question_on_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    page.get_by_role("link", name="Ask support").click()
    texts, day = page.locator(".messages .text"), date.today() + timedelta(3)
    say(page, "Refund $10 of order 1003")
    expect(texts).to_have_text(["Refund $10 of order 1003", "Refunded $10.00 of order 1003."])
    say(page, "Reschedule order 1004")
    page.get_by_label("Day").fill(day.isoformat())
    page.get_by_role("button", name="Answer", exact=True).click()
    expect(texts.last).to_have_text(f"Order 1004 will come on {day}.")
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    page.get_by_role("link", name="Orders").click()
    refunded = page.get_by_text("$10.00 refunded")
    refunded.scroll_into_view_if_needed()
    expect(refunded).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 320


@pytest.mark.parametrize("gap", [100, 300])
def test_two_quick_clicks_on_send_refund_once(page, demo, gap):
    def refunded():
        return Decimal(demo.call_tool("find_order", number=1002)["structuredContent"]["refunded"])

    before, held = refunded(), []
    page.get_by_role("link", name="Ask support").click()
    page.route("**/chat", lambda route: held.append(route))
    say(page, "Refund $5 of order 1002")
    page.wait_for_timeout(gap)
    page.get_by_role("button", name="Send").click()
    page.wait_for_timeout(gap)
    until(lambda: page.wait_for_timeout(10) or held)
    [post] = held
    post.continue_()
    said = ["Refund $5 of order 1002", "Refunded $5.00 of order 1002."]
    expect(page.locator(".messages .text")).to_have_text(said)
    assert refunded() == before + 5


def test_a_review_appears_when_its_children_are_done(page):
    page.get_by_role("button", name="Review all my orders").click()
    expect(page.get_by_role("main")).to_contain_text("Orders checked: 4 of 4. Late: 1.")


def test_the_first_conversation_shows_whole_and_hears_of_its_approval_and_freeze(page, demo):
    page.get_by_role("link", name="Ask support").click()
    page.get_by_role("button", name="Where is order 1002?").first.click()
    texts = page.locator(".messages .text")
    expect(texts).to_contain_text(["Where is order 1002?", "is shipped", "arrived cracked"])
    expect(page.locator(".notice")).to_contain_text("Waiting for our staff")
    say(page, "Any news?")
    expect(texts).to_have_count(4)

    admin = page.context.browser.new_page()
    admin.goto(f"{demo.site}/solidloop/approvals")
    admin.get_by_role("button", name="Approve", exact=True).click()
    expect(texts.last).to_have_text("Refunded $89.00 of order 1001.")

    httpx.post(f"{demo.site}/solidloop/loops/1/freeze", headers={"Origin": demo.site}, timeout=60)
    page.reload()
    expect(page.locator(".notice")).to_contain_text("This chat is closed")


def test_its_data_outlives_a_restart_and_no_process_outlives_it(tmp_path, model):
    model.says("From a model.", "Still from a model.")
    with Demo(tmp_path, OPENAI_BASE_URL=model.url, DEMO_MODEL="local") as first:
        first.shows("The agents use local")
        first.shows("Still from a model")
        assert not first.call_tool("cancel_order", number=1004).get("isError")
        freeze = f"{first.site}/solidloop/loops/1/freeze"
        assert not httpx.post(freeze, headers={"Origin": first.site}, timeout=60).is_error
        family = first.descendants()
        assert "postgres" in {each.name() for each in family}
        first.press_ctrl_c()
        assert "Traceback" not in first.ends()
        until(lambda: not any(map(is_alive, family)))

    with Demo(tmp_path) as second:
        order = second.call_tool("find_order", number=1004)["structuredContent"]
        assert order["status"] == "cancelled"
        assert second.output.count("Still from a model") == 1
        family = second.descendants()
        second.process.send_signal(signal.SIGKILL)
        until(lambda: not any(map(is_alive, family)), 60)


def test_a_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Demo(tmp_path, port=port) as demo:
            assert f"Port {port} is in use" in demo.ends(status=1)
