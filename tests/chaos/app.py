"""Agents that between them go through every state, and a model's rule that drives them."""

import json
import time

from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop import Agent, CallContext, Compaction, Provider, SolidLoop, Toolset
from flask_solidloop.testing import call

db = SQLAlchemy()
solidloop = SolidLoop()
tools = Toolset("ledger")


class Entry(db.Model):
    """Nothing here is unique, so that a repeat would show."""

    id = db.Column(db.Integer, primary_key=True)
    kind = db.Column(db.Text)
    ref = db.Column(db.BigInteger)


def enter(ctx, seconds):
    db.session.add(Entry(kind="call", ref=ctx.tool_call.id))
    db.session.flush()
    time.sleep(seconds)


@tools.tool(if_interrupted="retry")
def book(round: int, seconds: float, ctx: CallContext) -> str:
    enter(ctx, seconds)
    return "Booked. " * 100


@tools.tool(atomic=True, if_interrupted="retry")
def book_and_commit(round: int, seconds: float, ctx: CallContext) -> None:
    enter(ctx, 0)
    db.session.commit()
    time.sleep(seconds)


@tools.tool(requires_approval=True)
def refund(round: int, seconds: float, ctx: CallContext) -> None:
    enter(ctx, seconds)


@tools.tool(if_interrupted="retry")
def order(round: int, seconds: float, ctx: CallContext) -> None:
    enter(ctx, seconds)
    ctx.defer()


class Base(Agent):
    max_retries = 100

    @property
    def provider(self):
        return Provider(
            "test", base_url=self.loop.state.get("url") or self.loop.parent.state["url"]
        )

    def on_message(self, message):
        db.session.add(Entry(kind="message", ref=message.id))

    def on_finished(self):
        db.session.add(Entry(kind="finished", ref=self.loop.id))


@solidloop.agent
class Child(Base):
    mcps = [tools]


@solidloop.agent
class Parent(Base):
    mcps = [tools, Child.as_tool("Delegate.")]
    compaction = Compaction(at_tokens=400, keep_tokens=10)


def create_app(**config):
    app = Flask(__name__)
    app.config.from_prefixed_env()
    app.config.update(config)
    db.init_app(app)
    solidloop.init_app(app)
    return app


def plan(rounds, seconds):
    """A first message: for each turn, the names of the tools to call."""
    return json.dumps({"rounds": rounds, "seconds": seconds})


def rule(body):
    """Follows the plan in the first message, which a summary repeats."""
    first = body["messages"][-1 if body["messages"][0]["role"] == "system" else 0]["content"]
    task, _ = json.JSONDecoder().raw_decode(first[first.index('{"rounds"') :])
    if first.startswith("<transcript>"):
        return json.dumps(task)
    made = [each for message in body["messages"] for each in message.get("tool_calls", [])]
    last = json.loads(made[-1]["function"]["arguments"]) if made else {"round": -1}
    done, seconds = last["round"] + 1, task["seconds"]
    words = ["Think", lambda: time.sleep(seconds), "ing. "]
    if done == len(task["rounds"]):
        return [*words, "Done."]
    delegated = call("child", task=plan([["book", "refund"]], seconds))
    # The last call carries the round's number, which a child's call has no place for.
    names = [*task["rounds"][done], "book"]
    return words + [
        delegated if n == "child" else call(n, round=done, seconds=seconds) for n in names
    ]
