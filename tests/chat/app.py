"""The app that the chat tests' workers and web servers run. A bearer token names a visitor."""

import time
from pathlib import Path
from typing import Literal

from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from flask_wtf import CSRFProtect

from flask_solidloop import Agent, CallContext, Provider, SolidLoop, Toolset

app = Flask(__name__)
app.config["SECRET_KEY"] = "only for tests"
app.config.from_prefixed_env()
db = SQLAlchemy(app)
solidloop = SolidLoop(app)
CSRFProtect(app)
tools = Toolset("shop")


@tools.tool(read_only=True)
def look(until_exists: str, ctx: CallContext) -> str:
    ctx.progress("Looking", done=1, total=2)
    while not Path(until_exists).exists():
        time.sleep(0.02)
    return "INTERNAL"


@tools.tool
def move(ctx: CallContext) -> str:
    return ctx.ask("Where to?", Literal["home", "work"])


@tools.tool(requires_approval=True, preview=lambda arguments, ctx: "It cannot be undone.")
def cancel(number: int) -> str:
    return "INTERNAL"


@tools.tool(requires_approval=True)
def refund(number: int) -> str:
    return "INTERNAL"


@solidloop.agent
class Disputes(Agent):
    provider = Provider("test", base_url=app.config["MODEL_URL"])
    system_prompt = "Disputes"


@solidloop.agent
class Support(Agent):
    provider = Disputes.provider
    mcps = [tools, Disputes.as_tool("Disputes", hand_over=True)]


options = {"auth": lambda token, request: token, "approvals": ["cancel"], "uploads": True}
app.register_blueprint(Support.blueprint(**options), url_prefix="/support")
staff = Support.blueprint(**options, include=("text", "tools", "reasoning"))
app.register_blueprint(staff, url_prefix="/open", name="open")
