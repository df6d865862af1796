"""What the overview and a loop's page tell."""

from flask_solidloop import Compaction
from flask_solidloop.admin import charts
from flask_solidloop.store.queries.queue import Queue
from flask_solidloop.testing import call, script
from tests.admin.bulk import fill
from tests.admin.scene import stage
from tests.admin.visitor import STAFF, Visitor


def test_a_loops_page_tells_its_story(site, admin):
    scene = stage(site)
    (child,) = scene.completed.children

    def text(loop):
        return admin.page(f"/loops/{loop.id}").text

    page, turn = admin.page(f"/loops/{scene.waiting.id}"), scene.waiting.messages[1]
    for fact in (
        "assistant gpt-5",
        f"Reasoning, {len(turn.reasoning)} characters",
        f"{turn.tokens_prompt} in {turn.tokens_completion} out 0 cached ${turn.cost:.4f}",
        "tokens/s",
        "to first token",
        f"{scene.waiting.tokens_total:,} of 20,000 tokens",
        "Cancel Ask whether all is well.",
    ):
        assert fact in page.text
    assert "<strong>1042</strong>" in page.html
    assert page.ids("calls") == [made.id for made in scene.waiting.tool_calls]
    assert "find_order" in page.text.partition("Timeline")[2]
    assert "refund" not in page.text.partition("Timeline")[2]  # It has not run.

    assert f"Children #{child.id} OrderCheck" in text(scene.completed)
    assert f"Parent #{scene.completed.id}" in text(child)
    assert "Failed: provider error. HTTP 400: No such model." in text(scene.failed)
    assert "on_finished of loop" in text(scene.failed)
    assert "Paused: budget. It has spent" in text(scene.paused)
    assert "ConnectionError: The bank hung up." in text(scene.interrupted)

    overview = admin.page("/").text
    assert "person2 queued0 running0 waiting4 paused1 completed2 failed1 stopped0" in overview
    assert "not for staff: 1" in overview


def test_a_parent_points_to_the_child_that_holds_it_up(site, admin):
    site.tools.tool(lambda: "Paid.", name="refund", requires_approval=True)
    cashier = site.agent("Cashier")
    agent = site.agent(mcps=[cashier.as_tool("Pays.")])
    script(agent, call("cashier", task="Pay."))
    script(cashier, call("refund"))
    loop = site.run(agent)
    told = f"Its child #{loop.children[0].id} Cashier needs a person."
    assert told in admin.page(f"/loops/{loop.id}/changes").text


def test_a_checkpoint_is_shown_as_one(site, admin):
    def reply(request):
        if request["messages"][-1]["content"].startswith("<transcript>"):
            return "The story so far."
        return "Done." if "The story so far." in str(request) else call("read")

    site.tools.tool(lambda: "word " * 300, name="read")
    agent = site.agent(compaction=Compaction(at_tokens=1000))
    script(agent, *[reply] * 20)
    text = admin.page(f"/loops/{site.run(agent).id}").text
    assert "in place of the older messages. The story so far." in text


def test_a_loop_opens_though_its_agent_is_broken_or_gone(site, admin):
    broken = property(lambda self: site.db.session.execute(site.db.text("SELECT 1 / 0")))
    loop = site.start(site.agent(budget=broken))
    assert "Hello" in admin.page(f"/loops/{loop.id}").text
    del site.runtime.agents["Support"]
    assert "Hello" in admin.page(f"/loops/{loop.id}").text


def test_the_overview_warns_of_what_no_worker_serves(site, admin):
    site.start(site.agent())
    assert "llm backlog 1, the oldest for" in admin.page("/").text
    assert "last reap never" in admin.page("/").text

    worker = site.worker(queues=[Queue.TOOL])
    site.until(lambda: "No worker serves the llm queue" in admin.page("/alerts").text)
    assert "alive tool 0 of 4" in admin.page("/").text
    worker.stop()
    site.solidloop.reap()
    assert "No worker is alive" in admin.page("/alerts").text
    assert "last reap never" not in admin.page("/").text


def test_charts_add_up_their_range_and_sample_a_large_one(make_site, monkeypatch):
    site = make_site()
    site.solidloop.admin_auth(lambda request: STAFF)
    admin = Visitor(site)
    assert "Turns0 " in admin.page("/charts").text
    fill(site.sql, loops=100, turns=10)
    site.sql("UPDATE solid_loop.messages SET created_at = now() - interval '3 hours'")
    fill(site.sql, loops=2, turns=5)
    site.sql("UPDATE solid_loop.messages SET status = 'failed', hidden = true WHERE id = 2102")

    hour, day = admin.page("/charts", range="hour").text, admin.page("/charts").text
    for total in "Turns10 ", "Cost$0.10 ", "Failed turns1 ", "median2.0 s":
        assert total in hour
    assert "Turns1,010 peak 1,000" in day

    monkeypatch.setattr(charts, "MAX_MESSAGES", 600)
    sampled = admin.page("/charts").text
    assert "estimated from 1 message in 4" in sampled
    assert "Failed turns1 " in sampled
    assert 900 < int(sampled.partition("Turns≈ ")[2].split()[0].replace(",", "")) < 1120
