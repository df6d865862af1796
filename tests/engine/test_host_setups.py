"""Options that a host may have on its database, and habits of the code that its tools call."""

import json
import threading
from datetime import timedelta
from decimal import Decimal
from functools import partial

import pytest
import sqlalchemy as sa

from flask_solidloop import CallContext, InvalidTransition, Loop
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.model import Gate
from tests.harness.waiting import until


def server_option(setting):
    return {"connect_args": {"options": f"-c {setting}"}}


@pytest.fixture
def with_bind(make_site, solidloop_database):
    """Makes a site whose model `Ledger` is on a second bind."""

    def make(table="ledger", options=None, **config):
        bind = {"url": solidloop_database, **(options or {})}
        site = make_site(SQLALCHEMY_BINDS={"other": bind}, **config)
        site.callback(site.db.engines["other"].dispose)
        site.callback(site.db.session.remove)
        site.sql("CREATE TABLE ledger (id serial)")

        class Ledger(site.db.Model):
            __bind_key__, __tablename__ = "other", table
            id = sa.Column(sa.Integer, primary_key=True)

        return site, Ledger

    return make


@pytest.mark.parametrize("ending", ["close", "remove"])
def test_an_atomic_tool_may_close_the_session(site, ending):
    @site.tools.tool(atomic=True)
    def pay():
        site.note("committed")
        site.db.session.commit()
        site.note("dropped")
        getattr(site.db.session, ending)()
        site.note("left open")

    agent = site.agent()
    script(agent, call("pay"), "Done.")
    site.run(agent)
    assert site.notes() == ["committed", "left open"]


def test_a_host_may_have_every_statement_prepared(make_site, model, caplog):
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"prepare_threshold": 0}})
    gate = Gate()

    @site.tools.tool(atomic=True)
    def pay():
        site.note("paid")
        gate.wait()

    model.says(call("pay"), [hangs := Gate(), "Never."])
    loop = site.start(site.agent(provider=model.provider()))
    worker = site.worker()
    gate.reached()
    loop.update_state(locked=True)
    gate.open()
    until(lambda: any(step.has_waited_for_lock for step in list(worker._executor.steps)))
    site.until_blocked()
    site.commit()
    hangs.reached()
    site.commit(loop.stop())
    until(hangs.hung_up.is_set)  # The heartbeat has found the claim gone.
    assert site.notes() == ["paid"]
    assert "multiple commands" not in caplog.text


def test_a_lock_that_outlasts_statement_timeout_costs_no_result(make_site):
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS=server_option("statement_timeout=1000"))
    locked, requests = threading.Event(), []

    def hold(loop_id):
        site.db.session.get(Loop, loop_id).update_state(seen=True)
        locked.set()
        until(lambda: any(step.has_waited_for_lock for step in list(site.executor.steps)))

    @site.tools.tool
    def pay(ctx: CallContext):
        requests.append(site.meanwhile(hold, ctx.loop.id))
        locked.wait(30)
        return "Paid."

    agent = site.agent()
    script(agent, call("pay"), "Done.")
    loop = site.start(agent)
    site.executor.perform(site.jobs()[0])
    [made] = site.fresh(loop).tool_calls
    requests[0].result()
    assert (made.result, made.attempts) == ("Paid.", 1)


def test_times_do_not_follow_the_wall_clock_of_the_servers_zone(make_site):
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS=server_option("timezone=Europe/Berlin"))

    @site.tools.tool
    def later(days: int, ctx: CallContext):
        ctx.defer(timedelta(days=days))

    agent = site.agent()
    script(agent, [call("later", days=days) for days in (120, 240)])  # One spans a change.
    site.run(agent)
    hours = "SELECT round(extract(epoch FROM expires_at - now()) / 3600) FROM solid_loop.tool_calls"
    assert sorted(site.sql(hours)) == [(120 * 24,), (240 * 24,)]


def test_the_hosts_json_settings_change_no_request(make_site):
    options = {
        "json_serializer": partial(json.dumps, sort_keys=True),
        "json_deserializer": partial(json.loads, parse_float=Decimal),
    }
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS=options)
    site.tools.tool(lambda why, amount=1.5: "Paid.", name="pay", requires_approval=True)
    agent = site.agent()
    model = script(agent, call("pay", why="Late."), "Done.")
    loop = site.run(agent)
    site.runtime.history_cache.forget(loop.id)  # As in another worker.
    site.commit(loop.pending_approvals[0].approve())
    run_jobs()
    first, second = (json.dumps(request["tools"]) for request in model.requests)
    assert first == second


def test_waiting_does_not_drop_writes_to_another_bind(with_bind):
    site, Ledger = with_bind()
    loop = site.start(site.agent())
    site.db.session.add(Ledger())
    with pytest.raises(InvalidTransition, match="commit"):
        loop.wait(0)


def test_a_result_is_lost_with_its_writes_to_another_bind(with_bind):
    site, Ledger = with_bind()

    @site.tools.tool(if_interrupted="retry")
    def pay(ctx: CallContext):
        site.db.session.add(Ledger())
        backend = site.db.session.scalar(sa.select(sa.func.pg_backend_pid()).select_from(Ledger))
        if ctx.attempt == 1:
            site.sql("SELECT pg_terminate_backend(:pid, 10000)", pid=backend)

    agent = site.agent()
    script(agent, call("pay"), "Done.")
    loop = site.run(agent)
    skip_time(5)
    run_jobs()
    assert (loop.tool_calls[0].attempts, len(site.sql("TABLE ledger"))) == (2, 1)


def test_subjects_in_tables_of_one_name_are_kept_apart(with_bind):
    site, Namesake = with_bind(table="customer")
    rows = site.add(site.Customer(id=1)), site.db.session.get(Namesake, 1)
    agent = site.agent()
    assert [type(site.start(agent, subject=row).subject) for row in rows] == [*map(type, rows)]


def test_a_bind_that_stays_down_costs_a_bounded_number_of_replies(with_bind):
    site, Ledger = with_bind()

    @site.solidloop.llm_middlewares.use
    def meter(turn, call_next):
        call_next(turn)
        ending = sa.select(sa.func.pg_terminate_backend(sa.func.pg_backend_pid()))
        site.db.session.execute(ending, bind_arguments={"mapper": Ledger})

    agent = site.agent()
    model = script(agent, *["Done."] * 10)
    loop = site.run(agent)
    for _ in range(9):
        skip_time(1)
        run_jobs()
    assert (loop.status, len(model.requests)) == ("failed", 5)
    assert "terminating connection" in loop.error


def test_a_hook_whose_bind_is_down_fails_its_loop_and_no_other(with_bind):
    site, Ledger = with_bind(options=server_option("default_transaction_read_only=on"))

    def on_status(self, previous):
        if self.loop.status == "completed":
            site.db.session.add(Ledger())
            site.db.session.flush()

    agent = site.agent(on_status=on_status)
    script(agent, "Done.")
    loop = site.run(agent)
    assert (loop.reason, loop.messages[-1].text) == ("hook_error", "Done.")


def test_a_hooks_delete_that_a_foreign_key_refuses_fails_the_loop(site):
    site.sql("CREATE TABLE ticket (loop_id bigint REFERENCES solid_loop.loops)")
    agent = site.agent(on_status=lambda self, _: self.loop.status.has_ended and self.loop.delete())
    script(agent, "Done.")
    loop = site.start(agent)
    site.sql("INSERT INTO ticket VALUES (:id)", id=loop.id)
    run_jobs()
    assert (loop.reason, loop.messages[-1].text) == ("hook_error", "Done.")
    assert "a row of ticket" in loop.error


def test_a_hook_that_breaks_a_deferred_constraint_fails_the_loop(site):
    site.sql("ALTER TABLE note ADD UNIQUE (text) DEFERRABLE INITIALLY DEFERRED")
    site.commit(site.note("ended"))
    agent = site.agent(on_status=lambda self, _: self.loop.status.has_ended and site.note("ended"))
    script(agent, "Done.")
    loop = site.run(agent)
    assert (loop.status, "note_text_key" in loop.error) == ("failed", True)
