"""The customer's pages: their orders, a chat with the support agent, and a review."""

from uuid import uuid4
from zlib import crc32

from flask import Blueprint, abort, g, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from sqlalchemy import select

from demo_app.agents import AccountReview, Support
from demo_app.extensions import db, solidloop
from demo_app.models import Customer
from flask_solidloop import InvalidTransition, Loop

MAX_MESSAGE = 4000

pages = Blueprint("shop", __name__)


@pages.before_request
def require_customer() -> ResponseReturnValue | None:
    g.customer = db.session.get(Customer, session.get("customer", 0))
    if g.customer is None and request.endpoint != "shop.sign_in":
        return redirect(url_for(".sign_in"))
    return None


@pages.route("/sign-in", methods=["GET", "POST"])
def sign_in() -> ResponseReturnValue:
    """The demo has no passwords: pick a customer."""
    if request.method == "GET":
        customers = db.session.scalars(select(Customer).order_by(Customer.id))
        return render_template("sign_in.html", customers=customers)
    chosen = select(Customer).filter_by(email=request.form["email"].replace("\0", ""))
    session["customer"] = db.one_or_404(chosen).id
    return redirect(url_for(".account"))


@pages.get("/")
def account() -> ResponseReturnValue:
    latest = Loop.for_subject(g.customer).limit(20)
    return render_template("account.html", chats=db.session.scalars(latest).all())


@pages.post("/chats")
def ask() -> ResponseReturnValue:
    question = typed_message()
    loop = Support.start(question, subject=g.customer, title=question[:80], key=form_key())
    db.session.commit()  # The loop and its first job commit together.
    return redirect(url_for(".chat", loop_id=loop.id))


@pages.post("/reviews")
def review() -> ResponseReturnValue:
    loop = AccountReview.start(
        "Review my orders.", subject=g.customer, title="Review of my orders", key=form_key()
    )
    db.session.commit()
    return redirect(url_for(".chat", loop_id=loop.id))


@pages.get("/chats/<int(max=999999999):loop_id>")
def chat(loop_id: int) -> ResponseReturnValue:
    loop = own_loop(loop_id)
    return render_template("review.html" if is_review(loop) else "chat.html", chat=loop)


@pages.post("/chats/<int(max=999999999):loop_id>")
def reply(loop_id: int) -> ResponseReturnValue:
    try:
        own_loop(loop_id).send(typed_message(), key=form_key())
    except InvalidTransition:
        abort(409, "This conversation is closed. Start a new one.")
    db.session.commit()
    return redirect(url_for(".chat", loop_id=loop_id))


@pages.get("/chats/<int(max=999999999):loop_id>/stream")
def stream(loop_id: int) -> ResponseReturnValue:
    loop = own_loop(loop_id)
    # A review's text is JSON, which is not for a customer's eyes.
    include = ["status"] if is_review(loop) else ["status", "text", "user"]
    return solidloop.stream_response(loop, include=include)


def is_review(loop: Loop) -> bool:
    return loop.agent == AccountReview.name


def own_loop(loop_id: int) -> Loop:
    loop: Loop = db.one_or_404(Loop.for_subject(g.customer).where(Loop.id == loop_id))
    return loop


def typed_message() -> str:
    message = request.form["message"].strip()
    if not 0 < len(message) <= MAX_MESSAGE:
        abort(400, f"Write a message of up to {MAX_MESSAGE} characters.")
    return message


@pages.app_template_global()
def new_form_key() -> str:
    return uuid4().hex


def form_key() -> str | None:
    """The same for a form that is sent twice, as by a double click, so that it acts once."""
    key = request.form.get("key", "")[:32]
    # With the text, since the Back button brings the same form for another message.
    return f"{key}-{crc32(request.form.get('message', '').encode())}" if key else None
