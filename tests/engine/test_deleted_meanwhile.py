"""A loop that is deleted while its step runs is no error of the worker's."""

import pytest

from flask_solidloop import CallContext, Loop
from flask_solidloop.testing import call, run_jobs, script

PLACES = ["prompt", "session", "before turn", "after turn", "rule", "tool", "after tool", "hook"]


@pytest.mark.parametrize("has_read_it", [True, False])
@pytest.mark.parametrize("place", PLACES)
def test_code_that_then_reads_the_loop_leaves_no_traceback(site, caplog, place, has_read_it):
    def reach(here, owner):
        if here == place:
            if has_read_it:
                site.commit(owner.loop)
            site.elsewhere(loop_id, Loop.delete)
            site.db.session.expire_all()
            return owner.loop.title
        return None

    @site.tools.tool(requires_approval=lambda arguments, ctx: bool(reach("rule", ctx)))
    def look(ctx: CallContext) -> str:
        return reach("tool", ctx) or "Seen."

    @site.solidloop.llm_middlewares.use
    def around_turn(turn, call_next):
        reach("before turn", turn), call_next(turn), reach("after turn", turn)

    @site.solidloop.tool_middlewares.use
    def around_tool(run, call_next):
        call_next(run), reach("after tool", run)

    agent = site.agent(
        system_prompt=property(lambda self: reach("prompt", self) or "Help."),
        on_mcp_session=lambda self, session: reach("session", self),
        on_finished=lambda self: reach("hook", self),
    )
    script(agent, call("look"), "Done.")
    loop_id = site.start(agent).id
    run_jobs()
    assert site.sql("SELECT id FROM solid_loop.loops") == []
    assert caplog.text == ""
