import pytest

from flask_solidloop import CallContext, Image, InvalidTransition
from flask_solidloop.testing import call, run_jobs, script, skip_time


@pytest.fixture
def deferring(site):
    def start(timeout=None, first=lambda ctx: None):
        @site.tools.tool(atomic=True)
        def render(ctx: CallContext):
            site.note(f"ordered {ctx.tool_call.id}")
            first(ctx)
            try:
                ctx.defer(timeout)
            except Exception:
                return "A tool's own handler must not see it."

        agent = site.agent()
        script(agent, call("render"), "Done.")
        loop = site.run(agent)
        return loop, loop.tool_calls[0]

    return start


def test_a_deferred_call_keeps_its_writes_and_waits_with_no_job(site, deferring):
    loop, made = deferring()
    assert (loop.waiting_for, made.status, site.notes()) == ("result", "deferred", ["ordered 1"])
    assert site.reap_later() == site.jobs() == []
    picture = Image(b"pixels", "image/png")
    site.commit(made.complete(["Rendered:", picture]))
    run_jobs()
    assert (loop.output, made.result) == ("Done.", ["Rendered:", picture])


def test_a_webhook_that_comes_twice_settles_once(site, deferring):
    _, made = deferring()
    made.fail("Out of paper.")
    made.fail("Out of paper, again.")
    with pytest.raises(InvalidTransition, match="failed"):
        made.complete("Printed.", by="desk")
    made.complete("Printed after all.")
    assert made.outside_result["content"][0]["text"] == "Printed after all."
    assert (made.result, made.is_error) == ("Out of paper.", True)


def test_a_settlement_that_beats_the_deferral_is_kept(site, deferring):
    def answer_at_once(ctx):
        site.elsewhere(ctx.loop.id, lambda loop: loop.tool_calls[0].complete("Quick."))

    loop, made = deferring(first=answer_at_once)
    assert (loop.output, made.result, site.notes()) == ("Done.", "Quick.", ["ordered 1"])


@pytest.mark.parametrize("is_paused", [True, False])
def test_a_deferral_times_out(site, deferring, is_paused):
    loop, made = deferring(timeout=600)
    site.commit(is_paused and loop.pause())
    skip_time(590)
    assert run_jobs() == 0
    skip_time(11)
    run_jobs()
    assert made.result.startswith("No result came in time.")
    assert loop.status == ("paused" if is_paused else "completed")
