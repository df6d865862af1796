"""The app that the workers of `tenants.py` run. A loop's state has its limit."""

from flask import Flask, current_app
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop import Agent, Limit, Price, Provider, SolidLoop, Toolset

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


def create_app(**config):
    app = Flask(__name__)
    app.config.from_prefixed_env()
    app.config.update(config)
    db.init_app(app)
    solidloop.init_app(app)
    return app
