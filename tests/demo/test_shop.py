"""The shop's rules, in this process. Its stand-in answers over HTTP, and jobs run inline."""

from decimal import Decimal

import flask_migrate
import pytest
from sqlalchemy import select

from demo_app import create_app, services
from demo_app.agents import AccountReview, Support
from demo_app.extensions import db
from demo_app.models import Customer, Order, Refund
from demo_app.provider import CHOICES, real_provider
from demo_app.seed import seed
from demo_app.stand_in.server import create_stand_in
from flask_solidloop.testing import run_jobs
from tests.demo.mcp_client import call_tool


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


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Where is order 1005?", "There is no order 1005 on this account."),
        ("Refund $5 of order 1007", "There is no order 1007 on this account."),
        ("Refund $13 of order 1003", "Order 1003 has $12.50 left to refund."),
        ("Refund $0.001 of order 1003", "amount"),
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
    assert len(ask("show my ORDERS").output.splitlines()) == 4
    ask("Send order #1004 to 1200 Sample Road.")
    ask("cancel 1004 please")
    order = db.session.get(Order, 1004)
    assert (order.address, order.status) == ("1200 Sample Road", "cancelled")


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


def test_a_customer_reaches_only_their_own_conversations(shop):
    chat = signed_in(shop, 1).post("/chats", data={"message": "Hello"}).location
    assert shop.test_client().get(chat).location == "/sign-in"
    other = signed_in(shop, 2)
    assert other.get(chat).status_code == other.get(f"{chat}/stream").status_code == 404
    assert other.post(chat, data={"message": "Mine now"}).status_code == 404


@pytest.mark.parametrize(
    ("message", "status"),
    [(" ", 400), ("x" * 4001, 400), ("a\0b", 302)],
    ids=["blank", "long", "nul"],
)
def test_an_odd_message_is_no_server_error(shop, message, status):
    assert signed_in(shop, 1).post("/chats", data={"message": message}).status_code == status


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
