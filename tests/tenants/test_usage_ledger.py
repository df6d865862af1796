"""Every turn is in the ledger once, whatever becomes of its loop or its commit."""

from decimal import Decimal

import psycopg
import pytest
import sqlalchemy as sa

from flask_solidloop import Loop, Price, Provider
from flask_solidloop.store import host_session, migrations
from flask_solidloop.testing import call, run_jobs, skip_time
from flask_solidloop.testing.postgres import temporary_database
from tests.harness.invariants import check_ledger
from tests.harness.model import Gate
from tests.harness.site import Site
from tests.release.scene import DUMPS

PRICE = Price(input="0.123456789", output=3)
ONE_REPLY = Decimal("0.00001623456789")
"""The model server reports 10 tokens read and 5 written."""


@pytest.fixture
def agent(site, model):
    return site.agent(provider=model.provider(price=PRICE))


def total(site):
    [row] = site.fresh(site.solidloop).usage(by=())
    return row


def check(site):
    check_ledger(site.fresh(site.db.session).connection())


def test_it_equals_the_messages_and_a_fork_adds_nothing(site, model, agent):
    site.tools.tool(lambda: "ok", name="act")
    model.says(call("act"), "Done.")
    loop = site.run(agent, tenant="acme")
    site.commit(loop.fork(loop.messages[-1]))
    [row] = site.solidloop.usage(by=("tenant", "agent", "model"))
    assert (row.tenant, row.agent, row.model, row.requests) == ("acme", "Support", "test", 2)
    assert (row.cost, row.tokens_prompt, row.estimated) == (2 * ONE_REPLY, 20, 0)
    check(site)


def test_each_request_of_a_turn_is_a_row_and_one_with_no_price_is_not_free(site, model, agent):
    def ask_again(turn, call_next):
        call_next(turn)
        turn.provider = Provider("other", base_url=model.url)
        call_next(turn)

    site.solidloop.llm_middlewares.use(ask_again)
    model.says("First.", "Second.")
    site.run(agent)
    row = total(site)
    assert (row.requests, row.unpriced, row.cost, row.tokens_prompt) == (2, 1, ONE_REPLY, 20)


def test_a_failed_turn_counts(site, model, agent):
    def refuse(turn, call_next):
        call_next(turn)
        raise RuntimeError("No.")

    site.solidloop.llm_middlewares.use(refuse)
    model.says("Hi.")
    assert site.run(agent).status == "failed"
    assert total(site).cost == ONE_REPLY
    check(site)


def test_it_outlives_prune_delete_and_erase(make_site, model):
    site = make_site(loop_retention=60)
    agent, customer = site.agent(provider=model.provider(price=PRICE)), site.add(site.Customer())
    model.says("Hi.", "Hi.", "Hi.")
    deleted, *_ = site.run(agent), site.run(agent, subject=customer), site.run(agent)
    before = total(site)
    site.commit(deleted.delete(), site.solidloop.erase(customer))
    skip_time(3600)
    assert site.solidloop.prune().loops == 1
    assert site.sql("SELECT id FROM solid_loop.messages") == []
    assert (total(site), before.cost) == (before, 3 * ONE_REPLY)


@pytest.mark.parametrize("control", [Loop.stop, Loop.delete])
def test_a_turn_that_is_cut_off_is_not_free(site, model, agent, control):
    model.says(["Half of an answer", Gate(), "."])
    site.worker()
    loop = site.start(agent, tenant="acme")
    site.until(lambda: site.sql("SELECT text FROM solid_loop.live_text"))
    site.commit(control(loop))
    [row] = site.until(site.solidloop.usage)
    assert (row.tenant, row.requests, row.estimated) == ("acme", 1, 1)
    assert min(row.cost, row.tokens_prompt, row.tokens_completion) > 0
    if control is Loop.stop:
        check(site)


@pytest.mark.parametrize("went_through", [True, False])
@pytest.mark.parametrize("meanwhile", [id, Loop.stop, Loop.delete])
def test_a_commit_that_is_retried_counts_once(
    site, model, agent, monkeypatch, went_through, meanwhile
):
    commit = host_session.commit_keeping_rows

    def lose_the_answer(session):
        monkeypatch.undo()
        commit(session) if went_through else session.rollback()
        site.elsewhere(loop_id, lambda loop: loop.status.is_live and meanwhile(loop))
        if went_through and meanwhile is Loop.delete:
            site.elsewhere(loop_id, Loop.delete)
        raise sa.exc.OperationalError("COMMIT", None, psycopg.OperationalError(), True)

    model.says([lambda: monkeypatch.setattr(host_session, commit.__name__, lose_the_answer), "Hi."])
    loop_id = site.start(agent).id
    run_jobs()
    assert (total(site).requests, total(site).cost) == (1, ONE_REPLY)
    if meanwhile is not Loop.delete:
        check(site)


@pytest.fixture
def upgraded(solidloop_postgres):
    with temporary_database(solidloop_postgres) as url:
        with psycopg.connect(url.replace("+psycopg", "")) as connection:
            connection.execute((DUMPS / "0001.sql").read_text())
        with Site(url) as site:
            migrations.upgrade(site.runtime.engine)
            yield site


def test_the_upgrade_fills_it_and_may_run_again(upgraded):
    site, before = upgraded, total(upgraded)
    [(turns, checkpoints)] = site.sql(
        """SELECT count(*), count(*) FILTER (WHERE is_checkpoint)
           FROM solid_loop.messages WHERE tokens_prompt > 0"""
    )
    assert before.requests == turns > checkpoints > 0
    check(site)
    site.db.session.rollback()
    site.sql("DELETE FROM solid_loop.charges WHERE message_id > 20")
    site.sql("UPDATE solid_loop.solid_loop_version SET version_num = '0001'")
    migrations.upgrade(site.runtime.engine)
    assert total(site) == before


def test_the_upgrade_counts_a_reply_that_came_with_no_usage_as_unpriced(site, model):
    model.says("Hi.")
    loop = site.run(site.agent(provider=model.provider()))
    site.commit(loop.fork(loop.messages[-1]))
    site.sql("UPDATE solid_loop.loops SET tokens_prompt = 0, tokens_completion = 0")
    site.sql("UPDATE solid_loop.messages SET tokens_prompt = 0, tokens_completion = 0")
    site.sql("DELETE FROM solid_loop.charges")
    site.sql("UPDATE solid_loop.solid_loop_version SET version_num = '0001'")
    migrations.upgrade(site.runtime.engine)
    assert (total(site).requests, total(site).unpriced) == (1, 1)


def test_a_turn_that_the_first_release_commits_after_the_upgrade_counts(upgraded):
    site, before = upgraded, total(upgraded)
    site.sql(
        """UPDATE solid_loop.messages SET tokens_prompt = 7, tokens_completion = 2, cost = 0.5
           WHERE status = 'streaming'"""
    )
    after = total(site)
    assert (after.requests, after.tokens_prompt) == (before.requests + 1, before.tokens_prompt + 7)
    check(site)
