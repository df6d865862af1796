"""Chats that take an unusual course, or run in an unusual host."""

import pytest
from flask import render_template_string
from pydantic import BaseModel

from flask_solidloop import CallContext, Compaction, HttpServer, OAuth
from flask_solidloop.testing import call, run_jobs, script
from tests.chat.conftest import user
from tests.chat.test_trust import PNG, upload
from tests.harness.site import sent
from tests.mcp.authorization_server import Tracker

AGAIN = {"trigger": "regenerate-message"}


@pytest.mark.parametrize("key", [None, "from the shop"])
def test_a_message_of_the_hosts_is_a_title_and_is_answered_again_but_not_edited(site, serve, key):
    agent = site.agent()
    script(agent, "A1", "A2", "A3")
    customer = serve(agent, include=["text", "user"])
    site.commit(site.run(agent, "Q1", subject="visitor 1", key="one").send("Q2", key=key))
    run_jobs()
    asked = customer.history()["messages"][2]
    assert asked["metadata"] == {"isReadOnly": True}
    assert customer.say("Mine", asked["id"], messageId=asked["id"]).status_code == 409
    customer.post(asked, **AGAIN)
    assert customer.texts() == ["Q1", "A1", "Q2", "A3"]
    assert customer.http.get("/support/chats").json["chats"][0]["title"] == "Q1"


def test_an_edit_of_a_pending_message_replaces_those_after_it_too(site, serve):
    site.tools.tool(lambda: 1, name="refund", requires_approval=True)
    agent = site.agent()
    script(agent, call("refund"))
    customer = serve(agent)
    for text in "Q1", "Q2", "Q3", "Q4":
        customer.say(text, text)
    customer.say("Edited", "Q3", messageId="Q3")
    assert (customer.texts(), customer.loop.waiting_for) == (["Q1", "Q2", "Edited"], "approval")


def test_an_edit_before_a_summary_leaves_nothing_of_that(site, serve):
    agent = site.agent(compaction=Compaction(at_tokens=1500, keep_tokens=300))
    model, customer = script(agent, "A1", "Summary", "A2", "A3"), serve(agent)
    for id in "m1", "m2":
        customer.say("word " * 700, id)
    assert customer.texts()[1::2] == ["A1", "A2"]
    customer.say("Edited", messageId="m1")
    assert (customer.texts(), sent(model.requests[-1])) == (["Edited", "A3"], [("user", "Edited")])


def test_nul_and_half_an_emoji_are_replaced(site, serve):
    agent = site.agent()
    script(agent, "A")
    customer = serve(agent)
    customer.say("\0 \ud83d \N{HOT BEVERAGE}\N{PACKAGE} \\ud83d \udce6")
    assert customer.texts()[0] == "\ufffd \ufffd \N{HOT BEVERAGE}\N{PACKAGE} \\ud83d \ufffd"


@pytest.mark.parametrize(
    ("typed", "read"),
    [("007", "7.0"), ("-.5", "-0.5"), ("+3.", "3.0"), ("0", "0.0"), ("1,5", None)],
)
def test_a_number_is_read_as_people_type_it_unless_it_is_unclear(site, serve, typed, read):
    class Parcel(BaseModel):
        weight: float

    @site.tools.tool
    def weigh(ctx: CallContext):
        return str(ctx.ask("How heavy?", Parcel).weight)

    agent = site.agent()
    script(agent, call("weigh"), "A")
    customer = serve(agent)
    customer.say("Q")
    answer = customer.history()["messages"][-1]
    answer["parts"][-1] |= {"state": "output-available", "typed": {"weight": typed}}
    assert customer.post(answer).status_code == (202 if read else 422)
    assert customer.loop.tool_calls[0].result == read


@pytest.mark.parametrize("whose", ["the customer's", "the shop's", "without a page"])
def test_a_link_is_offered_only_where_the_customer_can_use_it(site, serve, whose):
    if whose != "without a page":
        connect = site.solidloop.oauth_blueprint(principal=lambda: None)
        site.app.register_blueprint(connect, url_prefix="/connect")
    with Tracker() as tracker:
        settings = {"mcp_principal": "the shop"} if whose == "the shop's" else {}
        agent = site.agent(mcps=[HttpServer("tracker", tracker.url, oauth=OAuth())], **settings)
        customer = serve(agent)
        customer.say("Q")
    history, stream = customer.history(), customer.http.get("/support/chat/one/stream").text
    assert history["waitingFor"] == "authorization"
    if whose == "the customer's":
        link = f"http://localhost{customer.loop.authorization_url}"
        assert (history["authorizationUrl"], history["authorizationServer"]) == (link, "tracker")
        assert f'"authorizationUrl": "{link}"' in stream
    else:
        assert "/connect" not in customer.everything()


def test_a_stop_that_meets_a_workers_change_under_repeatable_read(make_site):
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": "REPEATABLE READ"})
    agent, row = site.agent(), site.add(site.Customer())
    loop = site.start(agent, subject=row, key="one")
    changes = [lambda loop: loop.update_state(step=1)]

    def auth(token, request):
        found = site.db.session.query(site.Customer).one()
        if changes:
            site.elsewhere(loop.id, changes.pop())
        return found

    site.app.register_blueprint(agent.blueprint(auth=auth), url_prefix="/support")
    assert site.app.test_client().post("/support/chat/one/stop").status_code == 204
    assert site.fresh(loop).status == "stopped"


def test_one_connection_a_script_root_and_a_prefix_with_a_variable_will_do(make_site):
    pool = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 5}
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS=pool)
    agent, _ = site.agent(), site.add(site.Customer())
    chats = agent.blueprint(
        auth=lambda *_: site.db.session.query(site.Customer).one(), uploads=True
    )
    site.app.register_blueprint(chats, url_prefix="/<shop>/support")
    http, root = site.app.test_client(), "http://localhost/app"
    script(agent, "A")

    def send(method, path, **options):
        with site.app.app_context():
            return http.open(path, method=method, base_url=root, buffered=True, **options)

    body = {"id": "one", "messages": [user("Q", files=[upload(PNG)])]}
    send("POST", "/tea/support/chat", json=body, headers={"Accept": "application/json"})
    assert send("GET", "/tea/support/chat/one?widget").json["status"] == "queued"
    run_jobs()
    assert '"delta": "A"' in send("POST", "/tea/support/chat", json=body).text
    url = send("GET", "/tea/support/chat/one").json["messages"][0]["parts"][0]["url"]
    assert url.startswith("/app/tea/support/")
    assert send("GET", url.removeprefix("/app")).data == PNG
    assert send("GET", "/tea/support/widget/chat.js").status_code == 200
    assert send("DELETE", "/tea/support/chat/one").status_code == 204
    with site.app.test_request_context(base_url=root):
        widget = render_template_string("{{ solidloop_chat('/tea/support') }}")
    assert 'src="/app/tea/support/widget/chat.js"' in widget
