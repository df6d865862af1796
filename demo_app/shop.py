"""The customer's pages: their orders, the chat with the support agent, and reviews."""

from uuid import uuid4

from flask import Blueprint, flash, g, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import CSRFError
from sqlalchemy import Select, select
from werkzeug.exceptions import NotFound

from demo_app.agents import AccountReview, Support
from demo_app.extensions import db
from demo_app.models import Customer
from flask_solidloop import Loop

pages = Blueprint("shop", __name__)


def current_customer() -> Customer | None:
    return db.session.get(Customer, session.get("customer", 0))


# "user" shows the first conversation's questions too, which the demo has sent for the customer.
chats = Support.blueprint(
    auth=lambda token, request: current_customer(), include=("text", "progress", "user")
)


@pages.before_request
def require_customer() -> ResponseReturnValue | None:
    g.customer = current_customer()
    if g.customer is None and request.endpoint != "shop.sign_in":
        return redirect(url_for(".sign_in"))
    return None


@pages.route("/sign-in", methods=["GET", "POST"])
def sign_in() -> ResponseReturnValue:
    """The demo has no passwords: pick a customer."""
    if request.method != "POST":
        customers = db.session.scalars(select(Customer).order_by(Customer.id))
        return render_template("sign_in.html", customers=customers)
    chosen = select(Customer).filter_by(email=request.form["email"].replace("\0", ""))
    session["customer"] = db.one_or_404(chosen).id
    return redirect(url_for(".account"))


@pages.get("/")
def account() -> ResponseReturnValue:
    return render_template("account.html", reviews=db.session.scalars(own_reviews()).all())


@pages.get("/support")
def support() -> ResponseReturnValue:
    return render_template("support.html")


@pages.post("/reviews")
def start_review() -> ResponseReturnValue:
    # The key is the same for a form that is sent twice, as by a double click, so it acts once.
    key = request.form.get("key", "")[:32] or None
    loop = AccountReview.start("Review my orders.", subject=g.customer, key=key)
    db.session.commit()  # The loop and its first job commit together.
    return redirect(url_for(".review", loop_id=loop.id))


@pages.get("/reviews/<int(max=999999999):loop_id>")
def review(loop_id: int) -> ResponseReturnValue:
    loop = db.one_or_404(own_reviews().where(Loop.id == loop_id))
    return render_template("review.html", review=loop)


@pages.errorhandler(CSRFError)
def form_expired(error: CSRFError) -> ResponseReturnValue:
    flash("That page had expired, so nothing was done. Please try again.")
    return redirect(url_for(".account"))


@pages.errorhandler(NotFound)
def not_on_this_account(error: NotFound) -> ResponseReturnValue:
    flash("That is not on this account.")
    return redirect(url_for(".account"))


@pages.app_template_global()
def new_form_key() -> str:
    return uuid4().hex


def own_reviews() -> Select[Loop]:
    return Loop.for_subject(g.customer).filter_by(agent=AccountReview.name)
