"""The app that the worker processes of these tests run."""

import ctypes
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
def exit_now() -> None:
    os._exit(1)


@tools.tool(if_interrupted="retry")
def write_slowly(text: str, seconds: float) -> None:
    db.session.execute(db.text("INSERT INTO note (text) VALUES (:text)"), {"text": text})
    time.sleep(seconds)


@tools.tool
def hold_the_gil() -> None:
    ctypes.PyDLL(None).sleep(600)


@tools.tool(read_only=True, timeout=0.1)
def hang() -> None:
    time.sleep(600)


@tools.tool
def mail_and_work(outbox: str) -> None:
    with open(outbox, "a") as mails:
        mails.write("mail\n")
    time.sleep(600)


@tools.tool(requires_approval=True)
def refund() -> str:
    return "Refunded."


@tools.tool(
    requires_approval=app.config.get("APPROVES_PAYMENTS", False),
    key=lambda arguments, ctx: f"invoice:{arguments['invoice']}",
)
def pay(invoice: int, bank: str) -> str:
    """Waits until the file `bank`.open exists."""
    with open(bank, "a") as payments:
        payments.write(f"{os.getpid()}\n")
    while not Path(f"{bank}.open").exists():
        time.sleep(0.02)
    return f"Paid {invoice}."


@solidloop.agent
class Support(Agent):
    provider = Provider("test", base_url=app.config["MODEL_URL"], **app.config.get("PROVIDER", {}))
    mcps = [tools]


if app.config.get("CRON"):
    Support.schedule(app.config["CRON"], "Tick.")

if app.config.get("CHECKS"):

    def check_output(self, output):
        if "SECRET" in output:
            os.kill(os.getpid(), signal.SIGKILL)

    Support.check_output = check_output


if app.config.get("OWN_BROKER"):
    import dramatiq
    from dramatiq.brokers.stub import StubBroker

    dramatiq.set_broker(own_broker := StubBroker())

    @tools.tool
    def own_broker_is_untouched() -> bool:
        return dramatiq.get_broker() is own_broker and not own_broker.get_declared_actors()
