"""The app that worker processes and web servers run. FLASK_MODEL_URL names its model."""

from flask import Flask, redirect, request
from flask_sqlalchemy import SQLAlchemy
from flask_wtf import CSRFProtect

from flask_solidloop import Agent, Loop, Price, Provider, SolidLoop, Toolset

app = Flask(__name__)
app.config["SECRET_KEY"] = "only for tests"
app.config.from_prefixed_env()
db = SQLAlchemy(app)
solidloop = SolidLoop(app)
CSRFProtect(app)
solidloop.admin_auth(lambda request: "staff@example.com")

orders = Toolset("orders", version="1.0.0")


@orders.tool
def find_order(number: int, with_history: bool = False) -> dict:
    """Look an order up by its number."""
    return {"number": number, "status": "shipped", "with_history": with_history}


@orders.tool(requires_approval=True)
def refund(number: int, note: str = "") -> str:
    """Refund an order."""
    if not number:
        raise ConnectionError("The bank hung up.")
    return f"Order {number} is paid back."


@orders.prompt
def apologise(number: str) -> str:
    """Draft an apology."""
    return f"Say sorry for order {number}."


@orders.resource("shop://policy")
def policy() -> str:
    """What the shop promises."""
    return "Thirty days."


@solidloop.agent
class Support(Agent):
    provider = Provider("test", base_url=app.config["MODEL_URL"], price=Price(input=3, output=15))
    mcps = [orders]


@app.before_request
def require_sign_in():
    """A cookie stands for a sign-in that has expired. It holds where to go, or "form"."""
    if (login := request.cookies.get("login")) and request.endpoint != "sign_in":
        return sign_in() if login == "form" else redirect(login)
    return None


@app.get("/sign-in")
def sign_in():
    return '<link rel="icon" href="data:,"><form><label>Password <input></label></form>'


@app.get("/")
def home():
    return f"{db.session.query(Loop).count()} chats"


@app.get("/chats/<int:loop_id>/stream")
def stream(loop_id):
    return solidloop.stream_response(db.get_or_404(Loop, loop_id))
