"""The AI SDK's own client, against gunicorn and worker processes."""

import base64
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from flask_solidloop import Loop
from flask_solidloop.testing import call
from tests.docs.pages import ROOT, blocks
from tests.harness.model import Gate
from tests.harness.processes import Workers
from tests.harness.waiting import until
from tests.mcp.programs import Program

pytestmark = pytest.mark.slow

NODE = ROOT / "tests/mcp/node"
DONE = {"state": "output-available"}
HOOK = next(each.source for each in blocks("docs/chat.md", "js") if "useChat" in each.source)


class Client(ExitStack):
    def __init__(self, url, hook=""):
        super().__init__()
        if not (NODE / "node_modules/ai").exists():
            pytest.skip("Run tests/mcp/node/install.")
        env = os.environ | {"PATH": f"{NODE}/.runtime/bin:{os.environ['PATH']}"}
        command = ["node", NODE / "chat_driver.mjs", url, "one", "visitor 1", hook]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._node = self.enter_context(subprocess.Popen(command, env=env, **pipes))
        self.callback(self._node.kill)

    def do(self, code=""):
        print(code, file=self._node.stdin, flush=True)
        self.state = json.loads(self._node.stdout.readline())
        return self.state

    def texts(self):
        messages = self.do()["messages"]
        return [
            part["text"] for each in messages for part in each["parts"] if part["type"] == "text"
        ]

    def shows(self, *texts, status="ready"):
        try:
            until(
                lambda: (*self.texts()[-len(texts) :], self.state["status"]) == (*texts, status), 40
            )
        finally:
            print(self.state)

    def part(self, state):
        def find():
            parts = [part for each in self.do()["messages"][-1:] for part in each["parts"]]
            found = (part for part in parts if part.get("state") == state)
            return self.state["status"] == "ready" and next(found, None)

        return until(find, 40)


@pytest.fixture
def shop(site, model, tmp_path):
    workers = site.enter_context(Workers("tests.chat.app", site.url, tmp_path, MODEL_URL=model.url))

    def shop(threads, *options):
        command = [
            sys.executable,
            "-m",
            "gunicorn",
            "--bind=127.0.0.1:{port}",
            "tests.chat.app:app",
        ]
        options = f"--threads={threads}", "--graceful-timeout=0", "--log-level=error", *options
        shop.web = site.enter_context(Program(*command, *options, **workers.env))
        return shop.web.url

    shop.workers, shop.worker = workers, workers.start()
    return shop


@pytest.mark.parametrize("threads", [1, 8])
def test_the_manuals_hook_holds_a_whole_conversation(site, model, shop, threads):
    url = f"{shop(threads)}/support"
    client = site.enter_context(Client(url, HOOK))
    model.says(["One moment.", call("move")], "Moved.")
    client.do("chat.sendMessage({text: 'Move it'})")
    question = client.part("input-available")
    assert question["input"]["schema"]["enum"] == ["home", "work"]
    client.do(
        f"chat.addToolOutput({json.dumps(question | {'tool': 'ask', 'output': 'work'} | DONE)})"
    )
    client.shows("One moment.", "Moved.")

    model.says(call("cancel", number=7), call("refund", number=7), "Refunded.")
    client.do("chat.sendMessage({text: 'Cancel it'})")
    approval = client.part("approval-requested")["approval"]
    assert approval["requestReason"] == "It cannot be undone."
    client.do(f"chat.addToolApprovalResponse({{id: '{approval['id']}', approved: true}})")
    loop = site.db.session.query(Loop).one()
    site.until(lambda: [made.name for made in loop.pending_approvals] == ["refund"])
    client.part("output-available")
    client.do("chat.sendMessage({text: 'Any news?'})")
    site.until(lambda: loop.pending_messages)
    site.commit(loop.pending_approvals[0].approve(by="staff"))
    client.shows("Cancel it", "Any news?", "Refunded.")

    model.says("Paid back.")
    client.do("chat.regenerate()")
    client.shows("Any news?", "Paid back.")

    pdf = base64.b64encode(b"%PDF-1.4 a receipt").decode()
    file = {
        "type": "file",
        "mediaType": "application/pdf",
        "url": f"data:application/pdf;base64,{pdf}",
    }
    model.says(call("disputes"), "Settled.", ["Half", Gate()])
    client.do(f"chat.sendMessage({{text: 'It is wrong', files: [{json.dumps(file)}]}})")
    client.shows("It is wrong", "Settled.")
    assert model.requests[-1]["messages"][0]["content"] == "Disputes"
    assert pdf in json.dumps(model.requests[-1])
    assert site.enter_context(Client(url)).texts() == client.texts()

    client.do("chat.sendMessage({text: 'More'})")
    client.shows("Half", status="streaming")
    client.do("chat.stop()")
    site.until(lambda: loop.status == "stopped")
    assert [(made.name, made.attempts) for made in loop.tool_calls] == [
        (name, 1) for name in ("move", "cancel", "refund", "disputes")
    ]
    assert "INTERNAL" not in json.dumps(client.state)
    assert "tool-refund" not in json.dumps(client.state)


@pytest.mark.parametrize("killed", ["worker", "web", "tab"])
def test_the_text_is_there_once_after_a_kill_in_mid_answer(site, model, shop, killed):
    url = f"{shop(8)}/support"
    client = site.enter_context(Client(url, HOOK))
    model.says(["First half. ", gate := Gate(), "Second half."], "First half. Second half.")
    client.do("chat.sendMessage({text: 'Hi'})")
    client.shows("First half. ", status="streaming")
    if killed == "worker":
        shop.workers.ready()
        shop.worker.kill()
    elif killed == "web":
        os.kill(psutil.Process(shop.web.process.pid).children()[0].pid, signal.SIGKILL)
        gate.open()
    else:
        client.close()
        client = site.enter_context(Client(url, HOOK))
        client.shows("Hi", "First half. ", status="streaming")
        gate.open()
    client.shows("Hi", "First half. Second half.")
    assert len(client.texts()) == len(client.state["messages"]) == 2


def test_the_default_transport_alone_on_a_sync_worker_past_its_timeout(site, model, shop, tmp_path):
    url = shop(1, "--timeout=4")
    client = site.enter_context(Client(f"{url}/support"))
    model.says(call("look", until_exists=str(tmp_path / "done")), "Seen.")
    client.do("chat.sendMessage({text: 'Look'})")
    assert until(lambda: client.do()["data"], 40)[0]["message"] == "Looking"
    site.sql("SELECT pg_sleep(6)")
    (tmp_path / "done").touch()
    client.shows("Look", "Seen.")

    model.says("Edited.", [{"reasoning_content": "Hm."}, call("cancel", number=7)], "Kept.")
    client.do("chat.sendMessage({text: 'Other', messageId: chat.messages[0].id})")
    client.shows("Other", "Edited.")
    client = site.enter_context(Client(f"{url}/open"))
    client.do("chat.sendMessage({text: 'Cancel'})")
    approval = client.part("approval-requested")["approval"]["id"]
    client.do(
        f"chat.addToolApprovalResponse({{id: '{approval}', approved: false}})"
        ".then(() => chat.sendMessage())"
    )
    client.shows("Other", "Edited.", "Cancel", "Kept.")
    kinds = [(part["type"], part.get("state")) for part in client.state["messages"][-1]["parts"]]
    assert kinds[1:3] == [("reasoning", "done"), ("tool-cancel", "output-denied")]
    assert len(kinds) == 5
    assert len(site.enter_context(Client(f"{url}/open")).texts()) == 4
