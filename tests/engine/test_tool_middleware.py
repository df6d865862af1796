"""Tool middleware sees every result, and never costs a tool its writes."""

import re

import pytest
import sqlalchemy as sa

from flask_solidloop import CallContext, Image, Pause, Postpone, ToolError
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.docs.pages import ROOT

CARD = "4111111111111111"
PICTURE = Image(b"\x89PNG\r\n\x1a\n" * 20, "image/png")


@pytest.fixture
def masking(site):
    """The manual's own recipe."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/middleware.md").read_text(), re.S)
    exec(next(block for block in blocks if "mask_cards" in block), {"solidloop": site.solidloop})


def refuse(ctx):
    raise ToolError(f"Card {CARD} was declined.")


@pytest.mark.parametrize(
    "behaviour",
    [lambda ctx: CARD, refuse, lambda ctx: [CARD, PICTURE], lambda ctx: ctx.defer()],
    ids=["text", "error", "parts", "deferred"],
)
def test_the_recipe_masks_every_kind_of_result(site, masking, behaviour):
    @site.tools.tool
    def charge(ctx: CallContext):
        return behaviour(ctx)

    model = script(agent := site.agent(), call("charge"), "Done.")
    loop = site.run(agent)
    [made] = loop.tool_calls
    if made.status == "deferred":
        site.commit(made.complete({"card": CARD}))
        run_jobs()
    assert (loop.output, made.attempts, made.is_error) == ("Done.", 1, behaviour is refuse)
    assert "…1111" in made.result_message.text
    assert CARD not in str(model.requests)


def test_the_recipe_masks_a_childs_answer(site, masking):
    child = site.agent("Clerk")
    model = script(parent := site.agent(mcps=[child.as_tool("Ask.")]), call("clerk", task="?"), ".")
    script(child, f"It is {CARD}.")
    assert site.run(parent).tool_calls[0].result == "It is …1111."
    assert CARD not in str(model.requests)


@pytest.mark.parametrize("raised", [Pause("Look."), ToolError(f"Not {CARD}.")], ids=repr)
def test_an_inner_layer_that_raises_does_not_skip_an_outer_one(site, masking, raised):
    site.tools.tool(lambda: CARD, name="charge")

    @site.solidloop.tool_middlewares.use
    def object_afterwards(run, call_next):
        call_next(run)
        raise raised

    script(agent := site.agent(), call("charge"), "Done.")
    assert "…1111" in site.run(agent).tool_calls[0].result


def test_a_layer_still_catches_the_tools_exception(site):
    site.tools.tool(lambda: 1 / 0, name="act")

    @site.solidloop.tool_middlewares.use
    def explain(run, call_next):
        try:
            call_next(run)
        except ZeroDivisionError:
            raise ToolError("Not by zero.") from None

    script(agent := site.agent(), call("act"), "Done.")
    assert site.run(agent).tool_calls[0].result.startswith("Not by zero.")


def test_what_a_layer_writes_before_a_replay_is_dropped(site):
    replays = []

    @site.tools.tool
    def act(ctx: CallContext):
        refuse(ctx)

    @site.solidloop.tool_middlewares.use
    def charge_a_credit(run, call_next):
        replays.append(run.is_replay)
        site.note("credit")
        call_next(run)

    script(agent := site.agent(), call("act"), "Done.")
    site.run(agent)
    assert (replays, site.notes()) == ([False, True], ["credit"])


def test_a_rejected_call_reaches_no_layer(site):
    site.tools.tool(lambda: "Paid.", name="pay", requires_approval=True)
    site.solidloop.tool_middlewares.use(lambda run, call_next: site.note("reached"))
    script(agent := site.agent(), call("pay"), "Done.")
    loop = site.run(agent)
    site.commit(loop.pending_approvals[0].reject("No."))
    run_jobs()
    assert (loop.output, site.notes()) == ("Done.", [])


@pytest.fixture
def paying(site):
    """Starts a loop that pays, under a layer that does `afterwards` the first time."""
    keys = []

    @site.tools.tool
    def pay(ctx: CallContext):
        keys.append(ctx.idempotency_key)
        site.note("payment")
        ctx.loop.update_state(paid=True)
        return "Paid."

    def start(afterwards, *later_replies):
        once = [afterwards]

        @site.solidloop.tool_middlewares.use
        def layer(run, call_next):
            call_next(run)
            while once:
                once.pop()(site)

        script(agent := site.agent(), call("pay"), *later_replies, "Done.")
        return site.run(agent), keys

    return start


def raising(error):
    def afterwards(site):
        site.note("the layer's own")
        raise error

    return afterwards


def test_a_tool_error_after_the_tool_keeps_its_writes_and_its_key(site, paying):
    loop, keys = paying(raising(ToolError("Too long.")), call("pay"))
    first = loop.tool_calls[0]
    assert (first.is_error, site.notes()[:2], keys[0]) == (True, ["payment"] * 2, keys[1])
    assert re.match(r"Too long\. .*did run", first.result)


@pytest.mark.parametrize(
    "afterwards",
    [
        raising(KeyError()),
        raising(Postpone(60)),
        lambda site: site.db.session.execute(sa.text("SELECT 1 / 0")),
        lambda site: site.db.session.rollback(),
    ],
    ids=["exception", "postpone", "sql error", "rollback"],
)
def test_nothing_else_after_the_tool_loses_its_writes_or_runs_it_again(site, paying, afterwards):
    loop, keys = paying(afterwards)
    assert (site.notes(), loop.state) == (["payment"], {"paid": True})
    site.commit(loop.status == "failed" and loop.resume())
    skip_time(61)
    run_jobs()
    assert (loop.output, loop.tool_calls[0].result, len(keys)) == ("Done.", "Paid.", 1)
