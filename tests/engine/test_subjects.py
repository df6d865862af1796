"""A subject's loops stay its own: through a delete, a new row with its key, and an erasure."""

import pytest
import sqlalchemy as sa

from flask_solidloop import Loop, SolidLoopError
from flask_solidloop.testing import run_jobs, script


@pytest.fixture
def account(site):
    class Account(site.db.Model):
        name = site.db.Column(site.db.Text, primary_key=True)

    site.db.create_all()
    return Account


@pytest.mark.parametrize("past_the_orm", ["neither", "the delete", "the insert"])
def test_a_new_row_with_an_old_key_gets_none_of_the_old_loops(site, account, past_the_orm):
    script(agent := site.agent(), "Your secret is 42.", "Hello.")
    old = site.run(agent, subject=(ann := site.add(account(name="ann"))), key="chat")
    if past_the_orm == "the delete":
        site.db.session.expunge(ann)
        site.sql("DELETE FROM account")
    else:
        site.commit(site.db.session.delete(ann))
    if past_the_orm == "the insert":
        site.sql("INSERT INTO account VALUES ('ann')")
    else:
        site.add(account(name="ann"))

    other = site.db.session.get(account, "ann")
    new = site.run(agent, subject=other, key="chat")
    assert site.db.session.scalars(Loop.for_subject(other)).all() == [new] != [old]
    site.commit(old.send("Who am I?"))
    run_jobs()
    assert (old.subject, old.reason, new.output) == (None, "subject_deleted", "Hello.")


def test_a_delete_that_is_rolled_back_changes_nothing(site, account):
    script(agent := site.agent(), "Hello.")
    loop = site.run(agent, subject=(ann := site.add(account(name="ann"))))
    site.db.session.delete(ann)
    site.db.session.flush()
    site.db.session.rollback()
    assert site.db.session.scalars(Loop.for_subject(ann)).all() == [loop]


def test_rows_with_generated_keys_cost_no_statement(site):
    statements = []
    sa.event.listen(
        site.runtime.engine, "before_cursor_execute", lambda *a: statements.append(a[2])
    )
    site.commit(site.db.session.delete(site.add(site.Customer())))
    assert statements
    assert not [each for each in statements if "solid_loop" in each]


def test_the_host_can_write_before_our_tables_exist(site, account):
    site.sql("ALTER SCHEMA solid_loop RENAME TO hidden")
    assert site.add(account(name="ann")).name == "ann"
    site.commit()
    site.sql("ALTER SCHEMA hidden RENAME TO solid_loop")


@pytest.mark.parametrize("cascade", ["in the database", "in the orm"])
def test_erasing_a_row_reaches_the_rows_that_are_deleted_with_it(site, cascade):
    db, rule = site.db, "CASCADE" if cascade == "in the database" else None

    class Ticket(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        customer_id = db.Column(db.ForeignKey("customer.id", ondelete=rule))

    class Reply(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        ticket_id = db.Column(db.ForeignKey("ticket.id", ondelete="CASCADE"))

    if not rule:
        site.Customer.tickets = db.relationship(Ticket, cascade="all, delete")
    db.create_all()
    agent, owners = site.agent(), {}
    for name in "leaves", "stays":
        owners[name] = site.add(site.Customer())
        ticket = site.add(Ticket(customer_id=owners[name].id))
        for subject in ticket, site.add(Reply(ticket_id=ticket.id)):
            site.start(agent, subject=subject, title=name)
    site.commit(site.solidloop.erase(owners["leaves"]), db.session.delete(owners["leaves"]))
    assert site.sql("SELECT title FROM solid_loop.loops") == [("stays",)] * 2


def test_erase_is_refused_if_its_snapshot_hides_a_loop(make_site):
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": "REPEATABLE READ"})
    agent, customer = site.agent(), site.add(site.Customer())
    key = site.start(agent, subject=customer) and customer.id
    site.meanwhile(
        lambda: agent.start("Hi", subject=site.db.session.get(site.Customer, key))
    ).result()
    with pytest.raises(SolidLoopError, match="Roll back"):
        site.solidloop.erase(customer)
    site.commit()
    assert len(site.sql("SELECT id FROM solid_loop.loops")) == 2
    site.commit(site.solidloop.erase(customer), site.solidloop.erase(customer))
    assert site.sql("SELECT id FROM solid_loop.loops") == []
