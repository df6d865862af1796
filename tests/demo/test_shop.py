"""The shop's rules, in this process. Its stand-in answers over HTTP, and jobs run inline."""

import json
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal

import flask_migrate
import pytest
from flask import abort
from sqlalchemy import select

from demo_app import create_app, services
from demo_app.agents import AccountReview, Support
from demo_app.extensions import db, solidloop
from demo_app.models import Customer, Order, Refund
from demo_app.provider import CHOICES, real_provider
from demo_app.seed import seed
from demo_app.stand_in import rules, server
from demo_app.stand_in.server import create_stand_in
from flask_solidloop.testing import run_jobs, skip_time
from tests.demo.mcp_client import call_tool
from tests.harness.site import Died


@pytest.fixture(autouse=True)
def _no_real_model(monkeypatch):
    for variable in "DEMO_MODEL", *(choice[0] for choice in CHOICES):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(scope="module")
def stand_in():
    with services.serve(create_stand_in(seconds_per_word=0), port=0) as address:
        yield f"{address}/v1"


@pytest.fixture
def shop(solidloop_database, stand_in):
    config = {"SECRET_KEY": "only for tests", "MCP_TOKEN": "staff", "WTF_CSRF_ENABLED": False}
    app = create_app(SQLALCHEMY_DATABASE_URI=solidloop_database, STAND_IN_URL=stand_in, **config)
    with app.app_context():
        flask_migrate.upgrade()
        seed()
        yield app
        db.session.remove()
        db.engine.dispose()


def ask(question, agent=Support, customer=1):
    loop = agent.start(question, subject=customer and db.session.get(Customer, customer))
    db.session.commit()
    run_jobs()
    return loop


def refunds():
    return db.session.execute(select(Refund.amount, Refund.approved_by).order_by(Refund.id)).all()


def signed_in(shop, customer):
    client = shop.test_client()
    client.post("/sign-in", data={"email": f"customer{customer}@example.com"})
    return client


def test_the_migrations_match_the_models(shop):
    assert shop.test_cli_runner().invoke(args="db check").exit_code == 0


def test_refunds_need_approval_once_they_add_up_to_more_than_fifty_dollars(shop):
    assert ask("Refund $50 of order 1001").output == "Refunded $50.00 of order 1001."
    loop = ask("Refund $0.01 of order 1001")
    assert refunds() == [(50, None)]

    loop.pending_approvals[0].approve(by="staff")
    db.session.commit()
    run_jobs()
    assert refunds() == [(50, None), (Decimal("0.01"), "staff")]
    assert db.session.get(Refund, 2).loop == loop


@pytest.mark.parametrize("name", ["find_order", "refund"])
def test_a_worker_that_dies_in_a_call_needs_nobody_and_refunds_once(shop, monkeypatch, name):
    deaths = [Died]

    def die_once(run, call_next):
        call_next(run)
        if run.tool_call.name == name and deaths:
            raise deaths.pop()

    monkeypatch.setattr(Support, "configure_tool_middlewares", lambda _, stack: stack.use(die_once))
    loop = Support.start("Refund order 1001", subject=db.session.get(Customer, 1))
    for _ in range(3):
        db.session.commit()
        with suppress(Died):
            run_jobs()
        skip_time(3600)
        solidloop.reap()
        for waiting in loop.pending_approvals:
            waiting.approve(by="staff")
    assert (deaths, loop.output) == ([], "Refunded $89.00 of order 1001.")
    assert refunds() == [(89, "staff")]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Where is order 1005?", "There is no order 1005 on this account."),
        ("Refund $5 of order 1007", "There is no order 1007 on this account."),
        ("Refund $13 of order 1003", "Order 1003 has $12.50 left to refund."),
        ("Refund $0.001 of order 1003", "amount"),
        ("Refund $90 of order 1001", "Order 1001 has $89.00 left to refund."),
        ("Refund $60 of order 1004", "the card was not charged"),
        ("Reschedule order 1001", "Order 1001 is already delivered."),
        ("Refund order 1004", "the card was not charged"),
        ("Cancel order 1002", "Order 1002 is already shipped."),
    ],
)
def test_what_the_shop_does_not_allow_is_refused_whatever_the_model_asks(shop, question, answer):
    assert answer in ask(question).output
    assert refunds() == []


def test_a_conversation_with_no_customer_reaches_no_order(shop):
    assert "has no customer" in ask("Where is order 1001?", customer=None).output


def test_the_stand_in_understands_what_it_says_it_does(shop):
    assert "not a model" in ask("Hello").output
    assert ask("show my ORDERS").output.count("Order 100") == 4
    ask("Send order #1004 to 1200 Sample Road.")
    ask("cancel 1004 please")
    order = db.session.get(Order, 1004)
    assert (order.address, order.status) == ("1200 Sample Road", "cancelled")


@pytest.mark.parametrize(
    ("said", "calls"),
    [
        ("Do not cancel order 1004", []),
        ("Please don\u2019t refund order 1003", []),
        ("What happens if I cancel order 1004?", []),
        ("Cancel order 1004. No, wait!", []),
        ("Refund -$5 of order 1003", []),
        ("Refund $-5 of order 1003", []),
        ("Refund $5,50 of order 1003", []),
        ("Refund 5 of order 1003", []),
        ("Refund half of order 1003", []),
        ("Refund $.50 of order 1003", [("refund", 1003, ".50")]),
        ("Refund 1000 dollars of order 1003", [("refund", 1003, "1000")]),
        ("Order 1003 did not come. I want my money back", [("refund", 1003, "12.50")]),
        ("Cancel order 1004, not 1003", [("cancel_order", 1004, None)]),
        (
            "Cancel 1004 and refund $2 of 1003",
            [("cancel_order", 1004, None), ("refund", 1003, "2")],
        ),
    ],
)
def test_the_stand_in_changes_only_what_is_plainly_asked(said, calls):
    order = {"item": "Jug", "status": "shipped", "total": "12.50", "refunded": "0", "late": False}
    found = [json.dumps(order | {"number": number}) for number in (1003, 1004)]
    reply = rules.support(said, [found])
    made = [] if isinstance(reply, str) else reply
    assert [(name, given["number"], given.get("amount")) for name, given in made] == calls


@pytest.mark.parametrize(
    ("decide", "told"),
    [
        (
            lambda c: c.approve(by="staff", arguments=c.arguments | {"amount": 60}),
            "Refunded $60.00 of order 1001.",
        ),
        (lambda c: c.reject("Looks like fraud."), "Our staff has declined that."),
    ],
)
def test_a_customer_who_asks_for_news_hears_the_outcome_and_no_note(shop, decide, told):
    loop = ask("Refund order 1001")
    loop.send("Any news?")
    loop.send("Hello?")
    decide(loop.pending_approvals[0])
    db.session.commit()
    run_jobs()
    assert loop.output == told


def test_rescheduling_asks_for_a_day_that_is_yet_to_come(shop):
    loop = ask("Reschedule order 1002")
    errors = []
    for day in date.today(), date.today() + timedelta(3):
        errors.append(loop.pending_questions[0].question.error)
        loop.pending_questions[0].answer({"day": day.isoformat()})
        db.session.commit()
        run_jobs()
    assert errors == [None, "day: Choose a day from tomorrow on, within 30 days."]
    assert (loop.output, db.session.get(Order, 1002).due_on) == (
        f"Order 1002 will come on {day}.",
        day,
    )


def test_a_review_names_an_order_whose_check_failed(shop, monkeypatch):
    def refuse_one(messages, tools):
        return (
            abort(400) if "order 1003" in messages[1]["content"] else rules.decide(messages, tools)
        )

    monkeypatch.setattr(server, "decide", refuse_one)
    report = ask("Review my orders.", AccountReview).output
    assert report.summary == "Orders checked: 3 of 4. Late: 1."
    notes = [each.note for each in report.findings if each.needs_attention]
    assert notes[1:] == ["Order 1003 could not be checked."]


def test_a_review_has_a_child_check_each_order_and_returns_a_report(shop):
    loop = ask("Review my orders.", AccountReview)
    assert [child.status for child in loop.children] == ["completed"] * 4
    assert [each.order for each in loop.output.findings if each.needs_attention] == [1002]


def test_an_outside_client_cannot_go_round_an_approval(shop):
    arguments = {"number": 1001, "amount": 89, "reason": "Cracked"}
    with services.serve(shop, port=0) as site:
        reply = call_tool(f"{site}/mcp/orders", "Bearer staff", "refund", **arguments)
    assert "refund" in reply["error"]["message"]
    assert refunds() == []


def visit(client, method, path, **options):
    """In a context of its own, as each request to a server has."""
    with client.application.app_context():
        return client.open(path, method=method, follow_redirects=True, **options)


def test_another_accounts_review_and_an_expired_form_lead_back_to_the_shop(shop):
    review = visit(signed_in(shop, 1), "POST", "/reviews").request.path
    assert visit(shop.test_client(), "GET", review).request.path == "/sign-in"
    other = signed_in(shop, 2)
    page = visit(other, "GET", review).text
    assert ("not on this account" in page, "Milk jug" in page) == (True, True)

    shop.config["WTF_CSRF_ENABLED"] = True
    page = visit(other, "POST", "/reviews", data={"csrf_token": "old"}).text
    assert ("had expired" in page, "Earlier reviews" in page) == (True, False)
    assert "had expired" in visit(shop.test_client(), "POST", "/sign-in").text


def test_the_account_lists_every_review_once(shop):
    client = signed_in(shop, 1)
    for key in [*range(21), 0]:
        client.post("/reviews", data={"key": key})
    assert client.get("/").text.count("Review of") == 21


@pytest.mark.parametrize(
    ("variable", "dialect"),
    [
        ("OPENAI_API_KEY", "openai"),
        ("ANTHROPIC_API_KEY", "anthropic"),
        ("GEMINI_API_KEY", "gemini"),
    ],
)
def test_a_key_picks_its_provider(monkeypatch, variable, dialect):
    monkeypatch.setenv("OPENAI_BASE_URL", "")
    assert real_provider() is None
    monkeypatch.setenv(variable, "only-for-tests")
    provider = real_provider()
    provider.check()
    assert provider.dialect.name == dialect
    assert provider.is_priced
