"""`python -m demo_app` itself, with its own PostgreSQL, worker and web server."""

import os
import re
import shlex
import signal
import socket
import sys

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
    page.get_by_label("Your message").fill(text)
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


def test_a_customer_chats_and_sees_each_message_once_and_as_text(page):
    hello = "Hello <img src=x onerror=alert(1)>"
    say(page, hello)
    bubbles = page.locator(".bubble:visible")
    expect(bubbles).to_have_text([hello, re.compile(r"^I am a rule-based stand-in[^I]*I .*”\.$")])

    say(page, "Refund $10 of order 1003")
    expect(bubbles.last).to_have_text("Refunded $10.00 of order 1003.")
    expect(bubbles).to_have_count(4)
    page.get_by_role("link", name="Coffee Gear").click()
    expect(page.get_by_role("row", name="1003")).to_contain_text("$10.00")


def test_a_double_click_on_send_refunds_once(page, demo):
    say(page, "Hello")
    expect(page.locator(".bubble:visible")).to_have_count(2)
    sent = []

    def answer_slowly(route):
        """The first request has arrived, and the page has not changed yet."""
        if route.request.method != "POST":
            return route.continue_()
        sent.append(route.fetch(max_redirects=0))
        return route.fulfill(status=204) if len(sent) == 1 else route.fulfill(response=sent[-1])

    page.route("**/chats/*", answer_slowly)
    page.get_by_label("Your message").fill("Refund $5 of order 1002")
    page.get_by_role("button", name="Send").click(no_wait_after=True)
    page.wait_for_timeout(200)
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".bubble:visible").last).to_have_text("Refunded $5.00 of order 1002.")
    expect(page.locator(".bubble:visible")).to_have_count(4)
    refunded = demo.call_tool("find_order", number=1002)["structuredContent"]["refunded"]
    assert (len(sent), refunded) == (2, "5.00")


def test_a_review_appears_when_its_children_are_done(page):
    page.get_by_role("button", name="Review all my orders").click()
    expect(page.get_by_role("main")).to_contain_text("Orders checked: 4. Late: 1.")


def test_an_approval_in_the_admin_reaches_the_open_chat(page, demo):
    page.get_by_role("link", name="Where is order 1002?").click()
    expect(page.get_by_role("status")).to_contain_text("staff has to approve")

    admin = page.context.browser.new_page()
    admin.goto(f"{demo.site}/solidloop/approvals")
    admin.get_by_role("button", name="Approve", exact=True).click()

    expect(page.locator(".bubble:visible").last).to_have_text("Refunded $89.00 of order 1001.")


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
