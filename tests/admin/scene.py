"""Fills a site with loops in every state, by running them, and lists the admin's addresses."""

from datetime import timedelta
from types import SimpleNamespace
from typing import Literal

import httpx
import sqlalchemy as sa

from flask_solidloop import (
    Budget,
    CallContext,
    Event,
    Image,
    McpInboundSession,
    Price,
    Provider,
    Reply,
    ToolError,
    bearer_token,
)
from flask_solidloop.testing import call, run_jobs, script

KEY = "sk-never-to-be-shown"
MARKUP = (
    """<script>alert(1)</script>"'></textarea></title></pre><marquee onstart=alert(1)>"""
    " [link](javascript:alert(1)) ![](https://images.example/a.png) <img src=x onerror=alert(1)>"
)

ANSWER = """Order **1042** left our warehouse on Monday, and is two days late.

| Item | Total |
|---|--:|
| Burr grinder | $129.00 |

- The carrier expects to deliver it tomorrow.
- You can follow it at [the carrier's page](https://example.com/track).
"""


def stage(site, extra=""):
    """`extra` is added to whatever a user, a model, a tool or a client writes."""
    tools = site.tools

    @tools.tool(description=f"Look an order up by its number.{extra}")
    def find_order(number: int, note: str = "") -> dict:
        if number == 9999:
            raise ToolError(f"There is no order {number}.{extra}")
        return {"number": number, "item": f"Burr grinder{extra}", "status": "shipped", "total": 129}

    @tools.tool(
        requires_approval=True,
        preview=lambda arguments, ctx: (
            f"${arguments['amount']:.2f} to the card ending in 4242{extra}"
        ),
    )
    def refund(number: int, amount: float, reason: str) -> str:
        """Pay back all or part of an order."""
        if number == 1077:
            raise ConnectionError(f"The bank hung up.{extra}")
        return f"Refunded ${amount:.2f}."

    @tools.tool
    def book_courier(ctx: CallContext) -> str:
        """Ask the carrier to collect a parcel."""
        ctx.defer()

    @tools.tool
    def reschedule(ctx: CallContext) -> str:
        """Move a delivery."""
        day = ctx.ask(f"On which day?{extra}")
        return ctx.ask(f"When on {day}?", Literal["morning", f"evening{extra}"])

    tools.prompt(
        lambda number: f"Say sorry.{extra}", name="apologise", description=f"Draft.{extra}"
    )
    tools.resource("shop://policy", name="policy")(lambda: f"Thirty days.{extra}")
    site.app.register_blueprint(tools.blueprint(auth=bearer_token(KEY)), url_prefix="/mcp")

    price = Price(input=3, output=15)
    provider = Provider("gpt-5", base_url="http://model.test/v1", api_key=KEY, price=price)
    checker = site.agent("OrderCheck", provider=provider)
    support = site.agent(
        provider=provider,
        system_prompt=f"You help customers with their orders.{extra}",
        mcps=[tools, checker.as_tool("Check one order.")],
        budget=Budget(tokens=20_000, cost=0.5),
    )
    thrifty = site.agent("Digest", provider=provider, budget=Budget(tokens=100))
    customer = site.add(site.Customer(name="A customer"))

    def run(question, *replies, agent=support, **options):
        script(agent, *replies)
        content = question + extra if isinstance(question, str) else question
        return site.run(agent, content, subject=customer, **options)

    def paying(number):
        return call("refund", number=number, amount=129, reason=f"It arrived broken.{extra}")

    lookup = call("find_order", number=1042, **({"note": extra} if extra else {}))
    thought = f"They ask about one order. I should look it up before I say anything.{extra}"
    script(checker, f"It is two days late.{extra}")
    scene = SimpleNamespace(support=support)
    scene.completed = run(
        ["Is this photo of my grinder enough?", Image(b"<svg onload='x'/>", "image/svg+xml")],
        [call("order_check", task=f"Check order 1042.{extra}"), call("find_order", number=9999)],
        Reply(ANSWER + extra, reasoning=thought),
        title=f"A photo of a grinder{extra}",
        state={"channel": f"e-mail{extra}"},
        key=f"ticket-7{extra}",
    )
    scene.failed = run("Summarise my orders.", httpx.Response(400, text=f"No such model.{extra}"))
    scene.paused = run("Write the weekly digest.", lookup, agent=thrifty)
    scene.deferred = run("Please collect the parcel.", call("book_courier"))
    scene.asking = run("Can it come later?", call("reschedule"))
    site.commit(scene.asking.pending_questions[0].answer(f"Friday{extra}", by=f"user 7{extra}"))
    scene.interrupted = run("Refund order 1077.", paying(1077))
    site.commit(scene.interrupted.pending_approvals[0].approve(by=f"staff@example.com{extra}"))
    run_jobs()
    scene.waiting = run(
        "Where is my order 1042?",
        Reply(reasoning=thought, tool_calls=[lookup]),
        ANSWER + extra,
    )
    script(support, [f"I am sorry about that. I will refund it in full.{extra}", paying(1042)])
    site.commit(scene.waiting.send(f"It came, but the hopper is cracked.{extra}"))
    run_jobs()
    site.commit(scene.waiting.send(f"Ask whether all is well.{extra}", at=timedelta(days=2)))
    site.sql(
        """INSERT INTO solid_loop.callbacks (loop_id, hook, attempts, error)
           VALUES (:loop, 'on_finished', 12, :error)""",
        loop=scene.failed.id,
        error=f"SMTPServerDisconnected{extra}",
    )

    client = {"protocolVersion": "2025-11-25", "clientInfo": {"name": f"Help desk{extra}"}}
    opening = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client}
    with site.app.app_context():
        site.app.test_client().post(
            "/mcp", json=opening, headers={"Authorization": f"Bearer {KEY}"}
        )
    return scene


def pages(site, scene):
    """Every page, by a name, and each that has states in several."""
    session = site.fresh(site.db.session)
    found = {name: f"/{name}" for name in ("loops", "approvals", "calls", "messages", "events")}
    found |= {"spend": "/spend", "limits": "/limits", "actions": "/actions"}
    found |= {"overview": "/", "new": "/loops/new", "servers": "/servers", "clients": "/clients"}
    for state in "completed", "failed", "paused", "deferred", "asking", "interrupted", "waiting":
        found[f"loop-{state}"] = f"/loops/{getattr(scene, state).id}"
    for kind in "model", "mcp", "inbound":
        latest = sa.select(sa.func.max(Event.id)).where(Event.kind == kind)
        found[f"event-{kind}"] = f"/events/{session.scalar(latest)}"
    found |= {
        "event-failed": f"/events/{scene.failed.events[-1].id}",
        "message": f"/messages/{scene.completed.messages[-1].id}",
        "message-result": f"/messages/{scene.waiting.messages[2].id}",
        "call": f"/calls/{scene.waiting.tool_calls[0].id}",
        "call-interrupted": f"/calls/{scene.interrupted.tool_calls[0].id}",
        "server": f"/servers/{scene.waiting.mcp_sessions[0].id}",
        "client": f"/clients/{session.scalar(sa.select(McpInboundSession.id))}",
    }
    return {name: f"/solidloop{path}" for name, path in found.items()}
