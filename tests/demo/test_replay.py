"""The demo's refund conversation as a regression test."""

import sqlalchemy as sa

from demo_app.agents import Support
from demo_app.extensions import db
from demo_app.stand_in import rules, server
from flask_solidloop.testing import run_jobs
from tests.demo.test_shop import _no_real_model, ask, refunds, shop, stand_in
from tests.replay.test_replay import command

__all__ = ["_no_real_model", "shop", "stand_in"]

RULE = "Never refund more than $20."


def obey_the_rule(messages, tools):
    """The stand-in reads no prompt, so here it learns to follow this one sentence."""
    reply = rules.decide(messages, tools)
    if RULE in messages[0]["content"] and reply[0][0] == "refund":
        reply[0][1]["amount"] = "20"
    return reply


def the_shops_rows():
    db.session.rollback()
    return [db.session.execute(sa.select(table)).all() for table in db.metadata.sorted_tables]


def test_a_changed_prompt_shows_in_a_replay_that_writes_nothing(shop, monkeypatch):
    monkeypatch.setattr(server, "decide", obey_the_rule)
    loop = ask("Refund $60 of order 1001")
    loop.pending_approvals[0].approve(by="staff")
    db.session.commit()
    run_jobs()
    before = the_shops_rows()
    assert refunds() == [(60, "staff")]
    same = command(shop, "replay", loop.id)
    assert (same.exit_code, "the same in 3 turns" in same.stdout) == (0, True)

    monkeypatch.setattr(Support, "system_prompt", f"{Support.system_prompt} {RULE}")
    changed = command(shop, "replay", "--agent", "Support")
    assert (changed.exit_code, "other arguments in turn 2 of 3" in changed.stdout) == (3, True)
    assert 'stored  calls refund {"number": 1001, "amount": "60"' in changed.stdout
    assert 'replay  calls refund {"number": 1001, "amount": "20"' in changed.stdout
    assert the_shops_rows() == before
