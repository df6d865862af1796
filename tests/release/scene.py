"""The app whose database is kept as a dump: its tools, its agents and their model."""

import hashlib
import json
from pathlib import Path

import httpx
import sqlalchemy as sa
from pydantic import BaseModel

from flask_solidloop import (
    CallContext,
    Compaction,
    Event,
    Image,
    Loop,
    McpInboundSession,
    Price,
    Provider,
    Reply,
    bearer_token,
)
from flask_solidloop.testing import Script, call
from tests.mcp.host import SECRET, Caller

DUMPS = Path(__file__).with_name("dumps")
PICTURE = Image(bytes(range(256)), "image/png")


class Verdict(BaseModel):
    is_fine: bool


class Scene:
    def __init__(self, site):
        self.site, self.requests = site, []
        self.model_trouble, self.tool_trouble = [], []
        """Functions, each of which takes the place of the next reply, or of the next tool."""
        self._add_tools(site.tools)
        site.solidloop.admin_auth(lambda request: "admin")
        blueprint = site.tools.blueprint(auth=bearer_token(SECRET))
        site.app.register_blueprint(blueprint, url_prefix="/mcp")
        self.client = Caller(site.app.test_client(), "/mcp", SECRET)

        helper = self._agent("Helper")
        self.support = self._agent(
            "Support",
            system_prompt="You help customers.",
            mcps=[site.tools, helper.as_tool("Help.")],
            on_finished=lambda agent: site.note(f"{agent.loop.title}: {agent.loop.status}"),
        )
        self.forgetful = self._agent("Forgetful", compaction=Compaction(at_tokens=600))
        self.judge = self._agent("Judge", output_type=Verdict)
        self.thinker = self._agent("Thinker", dialect="anthropic")

    def _agent(self, name, dialect="openai", **settings):
        provider = Provider(
            "test",
            dialect=dialect,
            base_url="http://model.test/v1",
            price=Price(input=1, output=5),
            transport=Script(*[self._answer] * 100),
        )
        return self.site.agent(name, provider=provider, **settings)

    def _add_tools(self, tools):
        def act(ctx: CallContext) -> str:
            if self.tool_trouble:
                self.tool_trouble.pop()()
            self.site.note(f"{ctx.tool_call.name} {ctx.idempotency_key}")
            return "Acted."

        tools.tool(act, if_interrupted="retry")
        tools.tool(act, name="refund", requires_approval=True)
        tools.tool(act, name="wire", if_interrupted="ask")

        @tools.tool
        def book(ctx: CallContext) -> str:
            ctx.defer()

    def _answer(self, body):
        """It calls the tool that the user names, and is then done."""
        self.requests.append(body)
        if self.model_trouble:
            return self.model_trouble.pop()()
        last = body["messages"][-1]["content"]
        if not isinstance(last, str):
            return Reply(content="Done.", reasoning="Let me look.")
        if last.startswith("<transcript>"):
            return "A summary."
        if last.startswith("Judge"):
            return Verdict(is_fine=True)
        if last == "Call helper":
            return call("helper", task="Call book")
        return call(last.removeprefix("Call ")) if last.startswith("Call ") else "Done."


def refusal(status):
    return lambda: httpx.Response(status, json={"error": "No."}, headers={"Retry-After": "240"})


def reading(site):
    """All that is stored, through the public API, as JSON."""

    def every(model):
        return site.fresh(site.db.session).scalars(sa.select(model).order_by(model.id)).all()

    def pick(row, names):
        return {name: getattr(row, name) for name in names.split()}

    def of_loop(loop):
        return pick(loop, _OF_A_LOOP) | {
            "subject": loop.subject and loop.subject.name,
            "messages": [pick(each, "role content reasoning cost") for each in loop.messages],
            "pending": [each.content for each in loop.pending_messages],
            "calls": [pick(each, _OF_A_CALL) for each in loop.tool_calls],
            "tools": [tool.name for session in loop.mcp_sessions for tool in session.tools],
        }

    found = {
        "loops": [of_loop(loop) for loop in every(Loop)],
        "events": [f"{e.kind} {_digest(e.request)} {_digest(e.response)}" for e in every(Event)],
        "clients": [pick(each, "toolset by client_info") for each in every(McpInboundSession)],
    }
    return json.loads(json.dumps(found, default=_plain))


_OF_A_LOOP = "id title agent status waiting_for reason frozen state output steps tokens_total cost"
_OF_A_CALL = "name arguments status result attempts decided_by idempotency_key"


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _plain(value):
    if hasattr(value, "media_type"):
        return f"{value.media_type} {_digest(value.data.hex())}"
    return str(value)
