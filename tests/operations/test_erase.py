"""`solidloop.erase`, `loop.delete` and `Loop.for_subject`."""

from datetime import timedelta

import pytest
import sqlalchemy as sa

from flask_solidloop import CallContext, Image, Loop, SolidLoopError
from flask_solidloop.store.models import metadata
from flask_solidloop.store.queries import live
from flask_solidloop.testing import call, run_jobs, script
from tests.harness.model import Gate
from tests.harness.waiting import until
from tests.mcp.host import Caller


@pytest.fixture
def ada(site):
    return site.add(site.Customer(id=4711, name="Ada"))


@pytest.fixture
def bob(site):
    return site.add(site.Customer(id=47, name="Bob"))


def stored(site):
    """The rows of each of our tables that has any, as text. The ledger stays."""
    names = {table.name for table in metadata.tables.values()} - {"workers", "last_reap", "charges"}
    rows = {name: site.sql(f"SELECT t::text FROM solid_loop.{name} t ORDER BY 1") for name in names}
    return {name: found for name, found in rows.items() if found}


def erase(site, subject):
    site.commit(site.solidloop.erase(subject))


@pytest.mark.usefixtures("still_clock")
def test_it_leaves_nothing_of_one_subject_and_all_of_another(site, ada, bob):
    @site.tools.tool(requires_approval=True)
    def refund() -> str: ...

    def auth(token, request):
        return site.db.session.get(site.Customer, int(token))

    site.app.register_blueprint(site.tools.blueprint(auth=auth), url_prefix="/mcp")
    child = site.agent("Child", on_finished=lambda self: 1 / 0)
    agent = site.agent(mcps=[site.tools, child.as_tool("Help.")])

    def busy_life(subject):
        script(agent, call("child", task="Go."), "Done.", call("refund"))
        script(child, "Helped.")
        done = site.run(agent, ["Look.", Image(b"x" * 200, "image/png")], subject=subject)
        site.commit(done.fork(done.messages[-1]), done.freeze())
        site.run(agent, subject=subject).send("And?")
        site.start(agent, subject=subject, at=timedelta(days=1))
        caller = Caller(site.app.test_client(), "/mcp", str(subject.id))
        assert caller.modern("tools/list").status_code == caller.initialize().status_code == 200

    busy_life(bob)
    before = stored(site)
    assert {table.name for table in metadata.tables.values()} - set(before) == {
        *("business_keys", "schedules", "live_progress"),
        *("workers", "last_reap", "live_text", "charges"),
        *("limits", "limit_slots", "limit_buckets", "outages"),
        *("actions", "bulk_actions"),  # See tests/admin/test_record.py.
        "mcp_inbound_calls",  # They go with their session.
        *("oauth_grants", "oauth_consents", "oauth_registrations"),  # See tests/mcp/test_oauth.py.
    }
    busy_life(ada)
    erase(site, ada)
    assert stored(site) == before
    erase(site, bob)
    assert stored(site) == {}


def test_its_name_goes_from_what_it_did_in_other_loops(site, ada, bob):
    @site.tools.tool(requires_approval=True)
    def refund() -> str:
        return "Refunded."

    script(agent := site.agent(), [call("refund"), call("refund")])
    loop = site.run(agent, subject=bob)
    for tool_call, person in zip(loop.tool_calls, (ada, bob), strict=True):
        tool_call.approve(by=person)
        loop.mcp_sessions[0].call_tool("refund", by=person)
    erase(site, ada)
    assert [it.decided_by for it in loop.tool_calls] == ["[erased]", "customer 47"]
    assert [it.by for it in loop.events if it.by] == ["[erased]", "customer 47"]


@pytest.mark.parametrize("when", ["before", "with", "after", "by its key"])
def test_the_row_itself_may_be_deleted(site, ada, when):
    site.start(site.agent(), subject=ada)
    if when == "before":
        site.solidloop.erase(ada)
    site.db.session.delete(ada)
    if when in ("after", "by its key"):
        site.commit()
    if when != "before":
        site.solidloop.erase(site.Customer(id=4711) if when == "by its key" else ada)
    site.commit()
    assert (stored(site), site.sql("SELECT FROM customer")) == ({}, [])


def test_it_joins_the_callers_transaction(site, ada):
    site.start(site.agent(), subject=ada)
    before = stored(site)
    site.solidloop.erase(ada)
    site.db.session.rollback()
    assert stored(site) == before


def test_what_names_no_row_is_refused(site):
    site.start(site.agent())
    with pytest.raises(TypeError, match="A subject is a row"):
        site.solidloop.erase(None)
    with pytest.raises(ValueError, match="no primary key"):
        site.solidloop.erase(site.Customer())
    assert len(stored(site)["loops"]) == 1


def test_a_foreign_key_stops_it_and_the_callers_work_stands(site, ada):
    site.sql("CREATE TABLE ticket (loop_id bigint REFERENCES solid_loop.loops)")
    loop = site.start(site.agent(), subject=ada)
    site.sql("INSERT INTO ticket VALUES (:id)", id=loop.id)
    site.note("kept")
    with pytest.raises(SolidLoopError, match="a row of ticket refers to"):
        site.solidloop.erase(ada)
    with pytest.raises(SolidLoopError, match=f"a row of ticket refers to loop {loop.id}"):
        loop.delete()
    site.commit()
    assert (site.notes(), len(stored(site)["loops"])) == (["kept"], 1)


@pytest.mark.parametrize("how", ["erase", "delete"])
def test_steps_in_flight_leave_nothing_behind(site, model, ada, how):
    in_turn, in_tool = Gate(), Gate()

    @site.tools.tool
    def slow() -> str:
        site.note("written by the tool")
        in_tool.wait()
        return "Ada's address"

    worker, agent = site.worker(), site.agent(provider=model.provider())
    model.says(call("slow"), ["Dear Ada", in_turn])
    loops = [site.start(agent, subject=ada)]
    in_tool.reached()
    loops.append(site.start(agent, subject=ada))
    until(lambda: "live_text" in stored(site))
    site.solidloop.erase(ada) if how == "erase" else [loop.delete() for loop in loops]
    site.commit()
    assert stored(site) == {}
    in_tool.open()
    assert in_turn.hung_up.wait(30)
    until(lambda: not worker._executor.steps)
    assert (stored(site), site.notes()) == ({}, [])


def test_text_that_is_broadcast_before_the_commit_is_not_kept(site, ada):
    site.start(site.agent(), subject=ada)
    chunk = live.Chunk(site.claim().draft.id, "content", 0, "Dear Ada")
    site.solidloop.erase(ada)
    with site.runtime.engine.begin() as connection:
        live.append(connection, [chunk])
    site.commit()
    assert stored(site) == {}


def test_a_fork_that_it_had_to_wait_for_goes_too(site, ada):
    script(agent := site.agent(), "Done.")
    loop = site.run(agent, subject=ada)
    loop.fork(loop.messages[-1])
    erasing = site.meanwhile(site.solidloop.erase, site.Customer(id=4711))
    site.until_blocked()
    site.commit()
    erasing.result(30)
    assert stored(site) == {}


@pytest.mark.parametrize("in_child", [False, True])
def test_it_waits_for_a_tool_whose_writes_refer_to_the_loop(site, ada, in_child):
    site.sql("CREATE TABLE ticket (loop_id bigint REFERENCES solid_loop.loops ON DELETE CASCADE)")
    gate = Gate()

    @site.tools.tool
    def file(ctx: CallContext) -> None:
        site.db.session.execute(sa.text("INSERT INTO ticket VALUES (:id)"), {"id": ctx.loop.id})
        gate.wait()

    script(agent := site.agent("Child"), call("file"), "Filed.")
    if in_child:
        script(agent := site.agent(mcps=[agent.as_tool("File.")]), call("child", task="Go."), "OK.")
    site.start(agent, subject=ada)
    running = site.meanwhile(run_jobs)
    gate.reached()
    erasing = site.meanwhile(site.solidloop.erase, site.Customer(id=4711))
    site.until_blocked()
    gate.open()
    erasing.result(30), running.result(30)
    assert (stored(site), site.sql("SELECT FROM ticket")) == ({}, [])


def test_a_tool_may_erase_the_subject_of_its_own_loop(site, ada):
    @site.tools.tool
    def close_account(ctx: CallContext) -> str:
        site.db.session.delete(ctx.principal)
        site.solidloop.erase(ctx.principal)
        return "Closed."

    script(agent := site.agent(on_finished=lambda self: None), "Hello.", call("close_account"))
    site.run(agent, subject=ada), site.run(agent, subject=ada)
    assert (stored(site), site.sql("SELECT FROM customer"), site.jobs()) == ({}, [], [])


def test_a_hook_may_erase_when_its_loop_has_finished(site, ada):
    script(agent := site.agent(on_finished=lambda self: site.solidloop.erase(self.subject)), "Bye.")
    site.run(agent, subject=ada)
    assert (stored(site), site.jobs()) == ({}, [])


def test_delete_takes_children_along_and_leaves_forks(site, ada):
    child = site.agent("Child")
    script(agent := site.agent(mcps=[child.as_tool("Help.")]), call("child", task="Go."), "Done.")
    script(child, "Helped.")
    loop = site.run(agent, subject=ada)
    fork = loop.fork(loop.messages[-1])
    site.commit(loop.delete())
    assert site.db.session.scalars(sa.select(Loop)).all() == [fork]
    assert fork.messages[-1].text == "Done."


def test_for_subject_selects_that_rows_loops_the_newest_first(site, ada, bob):
    agent, same_key = site.agent(), site.add(site.Note(id=ada.id))
    loops = [site.start(agent, subject=it) for it in (ada, bob, same_key, None, ada)]
    assert site.db.session.scalars(Loop.for_subject(ada)).all() == [loops[4], loops[0]]
