"""The app that the worker processes of these tests run."""

import os
import signal
import time
from pathlib import Path

from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop import Agent, CallContext, Provider, SolidLoop, Toolset

app = Flask(__name__)
app.config.from_prefixed_env()
db = SQLAlchemy(app)
solidloop = SolidLoop(app)
tools = Toolset("shop")


@tools.tool(read_only=True)
def pid() -> int:
    return os.getpid()


@tools.tool(if_interrupted="retry")
def wait_for(path: str, ctx: CallContext) -> int:
    """The first attempt waits until that file exists."""
    db.session.execute(db.text("INSERT INTO note (text) VALUES ('once')"))
    Path(f"{path}.waiting").touch()
    while ctx.attempt == 1 and not Path(path).exists():
        time.sleep(0.02)
    return os.getpid()


@tools.tool(if_interrupted="retry")
def poison() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


@tools.tool
def mail_and_work(outbox: str) -> None:
    with open(outbox, "a") as mails:
        mails.write("mail\n")
    time.sleep(600)


@tools.tool(requires_approval=True)
def refund() -> str:
    return "Refunded."


@solidloop.agent
class Support(Agent):
    provider = Provider("test", base_url=app.config["MODEL_URL"])
    mcps = [tools]


if app.config.get("OWN_BROKER"):
    import dramatiq
    from dramatiq.brokers.stub import StubBroker

    dramatiq.set_broker(own_broker := StubBroker())

    @tools.tool
    def own_broker_is_untouched() -> bool:
        return dramatiq.get_broker() is own_broker and not own_broker.get_declared_actors()
