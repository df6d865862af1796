"""What a server remembers for a loop lasts, or the model is told that it is lost."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from flask_solidloop import HttpServer, McpError, StdioServer
from flask_solidloop.mcp import child_pool
from flask_solidloop.mcp.transport import SessionState
from flask_solidloop.store.queries import sessions
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.processes import Workers
from tests.harness.site import die
from tests.harness.waiting import until
from tests.mcp.peer import hang_up, tool

COMMAND = [sys.executable, str(Path(__file__).with_name("stateful_server.py"))]
LOST = "The call was not sent."


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


def results(loop):
    return [LOST if LOST in made.result else made.result for made in loop.tool_calls]


def then(action, reply):
    return lambda body: action() or reply


@pytest.fixture
def bank(site, peer):
    peer.tools += [tool("use_staging"), tool("wipe")]
    return lambda settings=(), **options: site.agent(
        mcps=[HttpServer("bank", peer.url, **options)], **dict(settings)
    )


def test_an_approved_call_does_not_go_to_a_fresh_session(site, peer, bank):
    script(agent := bank(requires_approval=["wipe"]), call("use_staging"), call("wipe"), "Done.")
    loop = site.run(agent)
    peer.sessions.clear()
    site.commit(loop.pending_approvals[0].approve())
    run_jobs()
    assert (results(loop), loop.output) == (["Done in s1.", LOST], "Done.")


def test_every_call_of_the_turn_is_held_back_and_may_then_be_repeated(site, peer, bank):
    both = [call("wipe"), call("look")]
    script(agent := bank(), call("use_staging"), then(peer.sessions.clear, both), both, "Done.")
    assert results(site.run(agent)) == ["Done in s1.", LOST, LOST, "Done in s2.", "Done in s2."]


def test_a_loss_that_is_found_at_a_reopen_is_told_at_the_next_call(site, peer, bank):
    agent = bank({"on_mcp_session": lambda self, session: session.call_tool("look")})
    script(agent, call("use_staging"), "Done.", "Hello.", call("wipe"), call("wipe"), "Done.")
    loop = site.run(agent)
    peer.sessions.clear()
    for text in "Hello?", "Wipe it.":
        site.commit(loop.send(text))
        run_jobs()
    assert results(loop) == ["Done in s1.", LOST, "Done in s2."]


def test_a_write_with_an_unknown_outcome_counts(site, peer, bank):
    peer.will("tools/call", hang_up)
    script(agent := bank(), call("use_staging"), then(peer.sessions.clear, call("wipe")), "Done.")
    assert results(site.run(agent))[1] == LOST


def test_a_write_whose_worker_died_counts(site, peer, bank):
    def die_once(self, stack):
        stack.use(lambda run, call_next: call_next(run) or (deaths and deaths.pop()()))

    deaths, agent = [die], bank({"configure_tool_middlewares": die_once})
    script(agent, call("use_staging"), call("wipe"), "Done.")
    loop = site.start(agent)
    site.run_until_death()
    peer.sessions.clear()
    site.reap_later()
    run_jobs()
    assert (results(loop)[1], loop.output) == (LOST, "Done.")


def test_a_call_that_is_held_back_is_not_said_to_have_had_an_effect(site, peer, bank):
    script(agent := bank(), call("use_staging"), then(peer.sessions.clear, call("wipe")), "Done.")
    told = site.run(agent).tool_calls[1].result
    assert told.startswith(LOST)
    assert "taken effect" not in told


def test_a_retry_that_is_held_back_does_not_hide_the_first_attempt(site, peer, bank):
    peer.will("tools/call", lambda message: peer.sessions.clear() or hang_up(message))
    script(agent := bank(if_interrupted="retry"), call("pay"), call("pay"), "Done.")
    loop = site.run(agent)
    skip_time(3600)
    run_jobs()
    held_back, repeat = loop.tool_calls
    assert "An earlier attempt may have taken effect" in held_back.result
    assert (repeat.result, repeat.idempotency_key) == ("Done in s2.", held_back.idempotency_key)


@pytest.mark.parametrize(
    ("first", "options", "second"),
    [
        ("look", {"trusted": True}, "Done in s2."),
        ("look", {}, LOST),
        ("use_staging", {"stateless": True}, "Done in s2."),
    ],
)
def test_a_session_that_held_nothing_is_replaced_in_silence(
    site, peer, bank, first, options, second
):
    script(agent := bank(**options), call(first), then(peer.sessions.clear, call("wipe")), "Done.")
    assert results(site.run(agent)) == ["Done in s1.", second]


def test_a_refused_request_does_not_cost_a_live_session(site, peer, bank):
    refuse = then(lambda: peer.will("tools/call", ("Bad amount", 400)), call("pay"))
    script(agent := bank(), call("use_staging"), refuse, call("wipe"), "Done.")
    assert results(site.run(agent))[2] == "Done in s1."
    assert len(peer.got("tools/call")) == 3


def test_the_host_and_the_model_are_each_told(site, peer, bank):
    script(agent := bank(), call("use_staging"), "Done.", call("wipe"), "Done.")
    loop = site.run(agent)
    peer.sessions.clear()
    [session] = loop.mcp_sessions
    with pytest.raises(McpError, match=LOST):
        session.call_tool("wipe")
    assert session.call_tool("wipe")["content"][0]["text"] == "Done in s2."
    site.commit(loop.send("Wipe it."))
    run_jobs()
    assert results(loop)[1] == LOST


@pytest.mark.parametrize(
    ("second_wrote", "expected"), [(False, ("a", True, False)), (True, ("b", True, True))]
)
def test_parallel_calls_in_two_sessions_lose_no_write_unseen(site, bank, second_wrote, expected):
    script(agent := bank(), "Hello.")
    loop = site.run(agent)
    connection, row = site.db.session.connection(), loop.mcp_sessions[0].id
    for name, wrote in ("a", True), ("b", second_wrote):
        sessions.save_state(connection, row, SessionState("legacy", "", name, has_writes=wrote))
    state = sessions.read(connection, loop.id)[0].state
    assert (state.session_id, state.has_writes, state.was_lost) == expected


def using_stdio(site, **options):
    return site.agent(mcps=[StdioServer("db", COMMAND, **options)])


def test_a_child_lives_on_for_its_loop_and_for_no_other(site):
    agent = using_stdio(site)
    script(agent, call("use_staging"), "Done.", *[call("wipe"), "Done."] * 2)
    first, second = site.run(agent), site.run(agent)
    site.commit(first.send("Wipe it."))
    run_jobs()
    assert (results(first)[1], results(second)) == ("Wiped staging.", ["Wiped production."])


def test_parallel_calls_share_the_child(site):
    script(agent := using_stdio(site), [call("meet", who="a"), call("meet", who="b")], "Done.")
    site.worker()
    assert results(site.start(agent).wait(30)) == ["a", "b"]


@pytest.mark.parametrize("bound", ["IDLE_SECONDS", "MAX_CHILDREN"])
def test_a_child_past_a_bound_is_ended_and_the_model_is_told(site, monkeypatch, bound):
    script(agent := using_stdio(site), call("use_staging"), "Done.", *[call("wipe")] * 2, "Done.")
    loop = site.run(agent)
    with monkeypatch.context() as patch:
        patch.setattr(child_pool, bound, 0)
        until(lambda: not is_alive(results(loop)[0]))
    site.commit(loop.send("Wipe it."))
    run_jobs()
    assert results(loop)[1:] == [LOST, "Wiped production."]


def test_a_call_that_times_out_is_cancelled_and_the_child_is_kept(site):
    script(agent := using_stdio(site, timeout=2), call("ignore"), call("cancelled"), "Done.")
    assert results(site.run(agent))[1] == "1 of 1, True"


def test_a_stuck_child_is_replaced(site):
    script(agent := using_stdio(site, timeout=2), call("hang"), *[call("wipe")] * 2, "Done.")
    assert results(site.run(agent))[1:] == [LOST, "Wiped production."]


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_child_ends_with_its_worker_and_the_next_one_says_so(site, model, tmp_path, ending):
    model.says(call("db_use_staging"), call("db_wipe"), "Done.")
    loop = site.start(
        site.agent(), state={"model": model.url, "servers": {"db": {"command": COMMAND}}}
    )
    with Workers("tests.mcp.app", site.url, tmp_path) as workers:
        first = workers.ready()
        site.commit(loop.wait(60).pending_approvals[0].approve())
        [wipe] = loop.wait(60).pending_approvals
        pid = loop.tool_calls[0].result.partition(" @")[0]
        assert is_alive(pid)
        getattr(first, ending)()
        until(lambda: not is_alive(pid))
        workers.ready()
        site.commit(wipe.approve())
        assert loop.wait(60).output == "Done."
    assert LOST in wipe.result
