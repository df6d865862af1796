"""Previews, checks, questions, rewinds, hand-overs, business keys and schedules in the admin."""

from datetime import date, timedelta

from pydantic import BaseModel

from flask_solidloop import CallContext, Hold, Refuse, Revise
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.admin.scene import MARKUP
from tests.admin.visitor import STAFF
from tests.harness.site import said


class Slot(BaseModel):
    day: date
    parcels: int = 1
    evening: bool = False


def version(page):
    return next(own["value"] for _, own in page.elements if own.get("name") == "version")


def vet(self, output):
    for word, verdict in ("revise", Revise), ("refuse", Refuse), ("hold", Hold):
        if word in output:
            raise verdict(f"Because of the {word[0].upper()}.\n\nSee the rules.")


def test_a_card_shows_both_previews_and_a_stale_one_approves_nothing(site, admin):
    accounts = ["NO11" + "." * 30_000]
    site.tools.tool(
        lambda: site.note("paid"),
        name="pay",
        requires_approval=True,
        preview=lambda arguments, ctx: f"To {accounts[-1]}",
    )
    script(agent := site.agent(approval_timeout=60), call("pay"), "Done.")
    [made] = site.run(agent).pending_approvals
    card = admin.page("/approvals")
    assert "Preview To NO11" in card.text
    assert "If nobody decides, it is rejected at" in card.text
    assert f"/solidloop/calls/{made.id}/preview" in card.values("href")
    assert admin.get(f"/solidloop/calls/{made.id}/preview").text == made.preview

    accounts.append("XX99")
    admin.act(f"/calls/{made.id}/approve", version=version(card))
    run_jobs()
    status, told = admin.problem(f"/calls/{made.id}/approve", version=version(card))
    assert (status, "Its preview has changed" in told, site.notes()) == (409, True, [])
    card = admin.page("/approvals")
    assert "approved earlier To NO11" in card.text
    assert "The new preview To XX99" in card.text
    admin.act(f"/calls/{made.id}/approve", version=version(card))
    run_jobs()
    assert site.notes() == ["paid"]


def test_a_held_answer_is_rejected_or_released_and_has_no_editor(site, admin):
    script(agent := site.agent(check_output=vet), f"First hold {MARKUP}", "Second hold")
    loop = site.run(agent)
    card = admin.page("/approvals")
    assert "Why it is held Because of the H. See the rules. The answer First hold" in card.text
    for page in card, admin.page(f"/loops/{loop.id}"):
        assert "Release" in page.text
        assert "arguments" not in page.values("name")
        assert "<marquee" not in page.html
    admin.act(f"/calls/{loop.pending_approvals[0].id}/reject", text="Softer.")
    run_jobs()
    held = loop.pending_approvals[0]
    admin.act(f"/calls/{held.id}/approve", version=version(admin.page(f"/calls/{held.id}")))
    run_jobs()
    assert loop.output == "Second hold"
    assert f"{STAFF} approved the held answer #{held.id}" in admin.page("/actions").text
    assert f"Released by {STAFF}" in admin.page("/approvals", shown=held.id).text


def test_what_checks_made_of_each_message_is_said_and_is_no_failed_turn(site, admin):
    def check_input(self, message):
        if message.text == "Abuse":
            raise Refuse("No.")

    agent = site.agent(check_input=check_input, check_output=vet)
    script(agent, "To revise", "To refuse", "To hold")
    loop = site.run(agent)
    for text in "Abuse", "More":
        site.commit(loop.send(text))
        run_jobs()
    listed = admin.page("/messages").text
    for line in "To revise assistant withheld", "To refuse assistant refused", "Abuse user refused":
        assert line in listed
    assert "To hold assistant held" in listed
    site.commit(loop.stop())
    page = admin.page(f"/loops/{loop.id}")
    assert "To revise The model reads it. The user does not" in page.text
    assert "To hold It was held, and never released." in page.text
    assert page.text.count("written by the agent's check") == 2
    assert "failed" not in page.html
    charts = admin.page("/charts").text
    assert "Turns3" in charts
    assert "Failed turns0" in charts


def test_a_question_is_a_form_that_waits_for_the_user_and_not_for_staff(site, admin):
    @site.tools.tool
    def move(ctx: CallContext) -> str:
        site.note(repr(ctx.ask("When?", Slot, timeout=60)))
        return str(ctx.ask("Sure?", bool))

    script(agent := site.agent(), call("move"), "Done.")
    loop = site.run(agent)
    path, page = f"/calls/{loop.pending_questions[0].id}", admin.page(f"/loops/{loop.id}")
    assert "It waits for the user to answer a question, not for staff." in page.text
    assert "If nobody answers, the tool goes on without at" in page.text
    assert "Need a person0" in admin.page("/").text
    assert "not for staff: 1" in admin.page("/approvals").text

    form = {"version": version(page), "field.0": "2027-03-01", "field.1": "2", "field.2": "yes"}
    status, told = admin.problem(f"{path}/answer", **form | {"field.1": "two"})
    assert (status, "parcels" in told) == (400, True)
    admin.act(f"{path}/answer", **form)
    run_jobs()
    assert "Its question has changed" in admin.problem(f"{path}/decline", **form)[1]
    page = admin.page(path)
    assert '"parcels": 2' in page.text
    assert f"Last question answered by {STAFF}" in page.text
    admin.act(f"{path}/decline", version=version(page))
    run_jobs()
    assert "Sure? The user declined" in admin.page(path).text
    assert (loop.output, admin.problem(f"{path}/answer")[0]) == ("Done.", 409)


def test_a_rewind_passes_only_the_calls_that_the_operator_has_seen(site, admin):
    site.tools.tool(lambda: "Paid.", name="pay")
    script(agent := site.agent(), call("pay"), "A1", call("pay"), "A2")
    loop = site.run(agent)
    path = f"/messages/{loop.messages[0].id}/rewind"
    [changes] = admin.page(f"/loops/{loop.id}").values("data-changes")

    def passes():
        page = admin.page(admin.act(path).headers["HX-Redirect"])
        assert "Rewinding undoes none of that" in page.text
        return next(own["value"] for _, own in page.elements if own.get("name") == "passes")

    seen = passes()
    admin.act(f"/messages/{loop.messages[-1].id}/rewind")
    assert admin.get(changes).headers["HX-Retarget"] == "#history"
    page = admin.page(f"/loops/{loop.id}")
    assert "Paused: it was rewound" in page.text
    assert page.values("class").count("badge rewound") == 1
    assert "HX-Retarget" not in admin.get(*page.values("data-changes")).headers

    site.commit(loop.resume())
    run_jobs()
    admin.act(path, passes=seen)
    assert loop.output == "A2"
    admin.act(path, passes=passes())
    assert said(loop) == []
    assert ", by force" in admin.page("/actions").text
    assert admin.problem(path)[0] == 409


def test_a_call_says_that_it_waits_for_its_key_or_has_reused_a_result(site, admin):
    site.tools.tool(lambda: "Paid.", name="pay", requires_approval=True, key=lambda *_: "7")
    script(agent := site.agent(), call("pay"), call("pay"), "Done.", "Done.")
    first, second = site.run(agent), site.run(agent)
    [owner] = first.tool_calls
    assert f"It waits for call {owner.id} of loop" in admin.page(f"/loops/{second.id}").text
    site.commit(owner.approve())
    run_jobs()
    assert "It did not run, since an earlier call" in admin.page(f"/loops/{second.id}").text
    assert "It did not run" not in admin.page(f"/loops/{first.id}").text


def test_a_hand_over_and_a_subject_that_is_text(site, admin):
    disputes = site.agent("Disputes")
    triage = site.agent("Triage", mcps=[disputes.as_tool("Disputes", hand_over=True)])
    script(triage, call("disputes"))
    script(disputes, "Settled.", "Other.")
    admin.act("/loops", agent="Triage", content="Hello", subject="text:#guest: 7")
    run_jobs()
    site.run(disputes, subject="guest: 7")
    [loop_id] = admin.page("/loops", subject="text:#guest: 7").ids("loops")
    page = admin.page(f"/loops/{loop_id}")
    assert "Agent Disputes Started as Triage" in page.text
    [link] = [each for each in page.values("href") if "subject=" in each]
    assert admin.page(link).ids("loops") == [loop_id]


def test_the_overview_and_the_doctor_show_each_schedule(site, admin):
    def doctor():
        result = site.app.test_cli_runner().invoke(args=["solidloop", "doctor", "schedules"])
        return result.exit_code, " ".join(result.output.split())

    script(agent := site.agent(), "Done.")
    agent.schedule("0 3 1 1 *", "Reconcile.", name="yearly")
    assert "never no worker has seen it yet" in admin.page("/").text
    assert "has not been seen by any worker" in doctor()[1]
    run_jobs()
    skip_time(timedelta(days=400))
    assert "overdue since" in admin.page("/").text
    code, told = doctor()
    assert (code, "'yearly' of Support was due at" in told) == (1, True)
    run_jobs()
    assert "UTC #1 completed Jan 01 03:00:00 UTC" in admin.page("/").text
    code, told = doctor()
    assert (code, "(loop 1, completed), and runs next at" in told) == (0, True)
