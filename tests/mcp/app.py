"""The app that gunicorn and the workers of these tests run."""

import os

from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from pydantic import BaseModel

from flask_solidloop import (
    Agent,
    CallContext,
    HttpServer,
    Provider,
    SolidLoop,
    StdioServer,
    Toolset,
    bearer_token,
)
from tests.harness.waiting import until
from tests.mcp.host import SECRET

app = Flask(__name__)
app.config.from_prefixed_env()
db = SQLAlchemy(app)
solidloop = SolidLoop(app)
shop = Toolset("shop", version="1.2.3")


class Served(BaseModel):
    number: int
    process: int
    principal: str


@shop.tool(read_only=True)
def find(number: int, ctx: CallContext) -> Served:
    """Finds an order."""
    return Served(number=number, process=os.getpid(), principal=ctx.principal)


@shop.prompt
def apologise(number: int):
    return f"Apologise for order {number}."


@shop.resource("shop://policy")
def policy():
    return "Thirty days."


app.register_blueprint(shop.blueprint(auth=bearer_token(SECRET)), url_prefix="/mcp/shop")

asking = Toolset("asking")


@asking.tool
def where(ctx: CallContext) -> str:
    return f"{ctx.ask('Where?')} {os.getppid()}"


app.register_blueprint(asking.blueprint(auth=bearer_token(SECRET)), url_prefix="/mcp/asking")


@solidloop.agent
class Support(Agent):
    """Each call waits for an approval, which lets a test change the workers in between."""

    @property
    def provider(self):
        return Provider("test", base_url=self.loop.state["model"])

    @property
    def mcps(self):
        return [
            (HttpServer if "url" in options else StdioServer)(
                name, prefix=name, requires_approval=True, **options
            )
            for name, options in self.loop.state["servers"].items()
        ]

    def configure_tool_middlewares(self, stack):
        stack.use(signing)


def signing(run, call_next):
    if "duration" in run.arguments:  # One of four calls that are to overlap.
        unclaimed = db.text("SELECT count(*) FROM solid_loop.tool_calls WHERE status = 'pending'")
        until(lambda: not db.session.scalar(unclaimed))
    call_next(run)
    run.result += f" @{os.getpid()}"
