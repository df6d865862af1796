"""The app that the workers of `tenants.py` and `fleet.py` run. A loop's state has its limit."""

from flask import Flask, current_app
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop import Agent, Limit, Price, Provider, SolidLoop, Toolset
from tests.benchmarks.runners.work import lookup

db, solidloop, tools = SQLAlchemy(), SolidLoop(), Toolset("tools")


@tools.tool(read_only=True)
def look() -> str:
    return "Nothing."


@solidloop.agent
class Clerk(Agent):
    mcps = [tools]

    @property
    def provider(self):
        price = Price(input=100, output=1000)
        return Provider("test", base_url=current_app.config["MODEL_URL"], price=price)

    @property
    def limits(self):
        return [Limit(**given)] if (given := self.loop.state["limit"]) else []


@solidloop.agent
class FleetClerk(Clerk):
    mcps = [Toolset("bench")]
    mcps[0].tool(lookup, read_only=True)
    limits = [Limit("provider", requests=100_000, tokens=10**9, per=60)]


def create_app(**config):
    app = Flask(__name__)
    app.config.from_prefixed_env()
    app.config.update(config)
    db.init_app(app)
    solidloop.init_app(app)
    return app
