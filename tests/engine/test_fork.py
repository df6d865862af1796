import pytest

from flask_solidloop import Image
from flask_solidloop.testing import call, run_jobs, script
from tests.harness.site import said, sent

PICTURE = Image(b"pixels", "image/png")


@pytest.fixture
def agent(site):
    site.tools.tool(lambda n: site.note(str(n)) or n, name="act")
    site.tools.tool(lambda: site.note("refunded"), name="refund", requires_approval=True)
    return site.agent()


@pytest.mark.parametrize(("index", "kept"), [(0, 1), (1, 4), (2, 4), (3, 4), (4, 5)])
def test_a_fork_has_the_history_up_to_there_and_runs_no_past_tool(site, agent, index, kept):
    model = script(agent, [call("act", n=1), call("act", n=2)], "First.", "Second.")
    loop = site.run(agent, ["Look", PICTURE], subject=site.add(site.Customer()), state={"a": 1})
    original = said(loop)
    fork = loop.fork(loop.messages[index])
    site.commit(loop.delete())
    assert (fork.status, fork.reason, said(fork)) == ("paused", "forked", original[:kept])
    assert (fork.subject.id, fork.state, fork.tokens_total) == (1, {"a": 1}, 0)
    assert fork.messages[0].content == ["Look", PICTURE]

    site.commit(fork.send("Instead"), fork.resume())
    run_jobs()
    assert sent(model.requests[2])[1:] == [*original[1:kept], ("user", "Instead")]
    assert (fork.output, site.notes()) == ("Second.", ["1", "2"])


def test_an_open_call_is_not_run_in_the_fork(site, agent):
    script(agent, call("refund"), "Fine.")
    loop = site.run(agent)
    fork = loop.fork(loop.messages[-1])
    site.commit(fork.resume())
    run_jobs()
    assert (fork.output, fork.tool_calls[0].status, site.notes()) == ("Fine.", "cancelled", [])
    assert len(loop.pending_approvals) == 1


def test_a_fork_needs_one_of_the_loops_own_messages(site, agent):
    loop, other = site.start(agent), site.start(agent)
    for message in other.messages[0], loop.send("Pending"):
        with pytest.raises(ValueError, match="its own"):
            loop.fork(message)
