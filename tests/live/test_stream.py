import json
import os
from contextlib import ExitStack

import pytest
from flask import request
from pydantic import BaseModel

from flask_solidloop import CallContext, InvalidTransition, Loop, Pause
from flask_solidloop.engine.streaming import follow
from flask_solidloop.testing import call, script
from flask_solidloop.web import sse
from tests.harness.model import Gate
from tests.harness.waiting import until
from tests.live.events import THREADED, Poller, names, pairs, texts

LISTENERS = """SELECT pid FROM pg_stat_activity
               WHERE datname = current_database() AND query = 'LISTEN solidloop_live'"""


def serving(site):
    @site.app.get("/<int:loop_id>")
    def stream(loop_id):
        include = request.args.getlist("include") or ("text", "status")
        return site.solidloop.stream_response(site.db.get_or_404(Loop, loop_id), include=include)

    return site


@pytest.fixture
def site(site):
    return serving(site)


@pytest.fixture
def writing(site, model):
    """Starts a loop whose first turn has written "One " and waits at the first of two gates."""

    gates, workers = (Gate(), Gate()), []

    def start(**settings):
        model.says([{"reasoning_content": "Hm."}, "One ", gates[0], "twö 🙂 ", gates[1], "three"])
        workers.append(site.worker())
        loop = site.start(site.agent(provider=model.provider(), **settings))
        until(lambda: site.sql("SELECT 1 FROM solid_loop.live_text WHERE text = 'One '"))
        return loop, *gates

    yield start
    for gate in gates:
        gate.open()
    until(lambda: not any(worker._executor.steps for worker in workers))


def read_until(updates, text):
    seen = []
    while texts(seen) != [text]:
        seen += pairs([next(updates)])
    return seen


def open_stream(site, loop_id):
    with site.app.app_context():
        return site.app.test_client().get(f"/{loop_id}", environ_overrides=THREADED)


def test_text_comes_while_the_turn_runs_and_the_stream_ends_with_the_loop(
    site, writing, monkeypatch
):
    monkeypatch.setattr(follow, "LONGEST_SILENCE", 600)  # Only a notice can wake it.
    loop, first, second = writing()
    updates = loop.stream()
    seen = read_until(updates, "One ")
    first.open()
    while texts(seen) == ["One "]:
        seen += pairs([next(updates)])
    assert texts(seen) == ["One twö 🙂 "]
    second.open()
    seen += pairs(updates)

    answer = loop.messages[-1]
    assert texts(seen) == ["One twö 🙂 three"]
    assert seen[-2:] == [
        ("message", {"message": answer.id, "role": "assistant", "text": answer.text}),
        ("status", {"status": "completed", "waiting_for": None}),
    ]
    assert loop.status == "completed"


def test_a_viewer_that_reconnects_to_another_process_gets_each_character_once(
    site, make_site, writing
):
    loop, first, second = writing()
    viewer = Poller(f"/{loop.id}?include=text&include=reasoning")
    other = serving(make_site())
    assert texts(viewer.poll(site)) == ["One "]
    assert (viewer.poll(other), viewer.retry) == ([], sse.MID_TEXT)
    first.open()
    assert until(lambda: viewer.poll(other))[0][1]["text"] == "twö 🙂 "
    second.open()
    until(lambda: "end" in names(viewer.poll(site)))

    assert texts(viewer.events) == ["One twö 🙂 three"]
    assert texts(viewer.events, "reasoning") == ["Hm."]
    assert "reset" not in names(viewer.events)
    assert (viewer.poll(other), viewer.retry) == ([], sse.AT_REST)


def test_a_stream_may_break_after_any_event(site):
    site.tools.tool(lambda: "42", name="look")
    agent = site.agent()
    with script(agent, ["Looking.", call("look"), call("look")], "It is 42."):
        loop = site.run(agent)
    path = f"/{loop.id}?include=text&include=tools&include=status"
    whole = Poller(path).poll(site)
    assert names(whole) == ["text", "message", "tool", "tool", "text", "message", "status", "end"]

    for most in range(1, len(whole)):
        viewer = Poller(path)
        viewer.poll(site, most=most)
        viewer.poll(site)
        assert texts(viewer.events) == ["Looking.", "It is 42."]
        assert all(event in viewer.events for event in whole)


def test_a_turn_that_is_tried_again_is_reset(site, model, writing):
    loop, _, _ = writing()
    viewer = Poller(f"/{loop.id}")
    viewer.poll(site)
    model.says("Anew.")
    site.commit(loop.pause())
    site.commit(loop.resume())
    loop.wait(30)

    assert names(viewer.poll(site)) == ["reset", "text", "message", "status", "end"]
    assert texts(viewer.events) == ["Anew."]


def test_text_that_a_middleware_changed_is_reset(site, writing):
    def shout(turn, call_next):
        call_next(turn)
        turn.reply.content = turn.reply.content.upper()

    site.solidloop.llm_middlewares.use(shout, live_text=True)
    loop, first, second = writing()
    live, guarded = Poller(f"/{loop.id}"), Poller(f"/{loop.id}?include=answers")
    live.poll(site), guarded.poll(site), first.open(), second.open()
    loop.wait(30)
    live.poll(site), guarded.poll(site)

    assert texts(live.events) == ["ONE TWÖ 🙂 THREE"]
    assert names(guarded.events) == ["message", "end"]


@pytest.mark.parametrize("is_passed", [True, False])
def test_text_waits_for_a_layer_to_pass_it_but_the_admin_sees_it(site, writing, is_passed):
    @site.solidloop.llm_middlewares.use
    def no_promises(turn, call_next):
        call_next(turn)
        if not is_passed:
            raise Pause("The answer makes a promise.")

    site.solidloop.admin_auth(lambda request: "me")
    loop, first, second = writing()
    customer = Poller(f"/{loop.id}?include=text&include=reasoning")
    admin = Poller(f"/solidloop/loops/{loop.id}/stream")
    assert customer.poll(site) == []
    assert texts(admin.poll(site)) + texts(admin.events, "reasoning") == ["One ", "Hm."]
    first.open(), second.open(), loop.wait(30)
    customer.poll(site)
    for events in customer.events, pairs(loop.stream(include=["text", "reasoning"])):
        seen = texts(events) + texts(events, "reasoning")
        assert seen == (["One twö 🙂 three", "Hm."] if is_passed else [])


@pytest.mark.parametrize("how", ["insert_before", "insert_after", "replace", "delete"])
def test_text_is_live_when_no_layer_holds_it_back(site, writing, how):
    def tag(turn, call_next):
        call_next(turn)

    stack = site.solidloop.llm_middlewares
    if how == "delete":
        stack.delete(stack.use(tag))
    else:
        getattr(stack, how)("event_logging", tag, live_text=True)
    assert texts(Poller(f"/{writing()[0].id}").poll(site)) == ["One "]


def test_a_lost_chunk_is_made_up_for_by_the_final_text(site, writing):
    loop, first, second = writing()
    site.sql("TRUNCATE solid_loop.live_text")  # As a crash of PostgreSQL does.
    first.open()
    until(lambda: site.sql("SELECT 1 FROM solid_loop.live_text"))
    viewer = Poller(f"/{loop.id}")
    assert texts(viewer.poll(site)) == []
    second.open()
    loop.wait(30)
    assert texts(viewer.poll(site)) == ["One twö 🙂 three"]


def test_a_deleted_loop_ends_its_streams(site, writing):
    loop, _, _ = writing()
    loop_id, updates = loop.id, loop.stream(include="text")
    read_until(updates, "One ")
    site.elsewhere(loop_id, Loop.delete)
    assert [update.event for update in updates] == ["reset"]


def test_earlier_answers_come_whole_and_the_latest_as_text(site):
    agent = site.agent()
    with script(agent, "First.", "Second."):
        loop = site.run(agent, "One?")
        site.commit(loop.send("Two?"))
        site.worker()
        seen = pairs(loop.stream(include=["text", "user"]))
    said = [data["text"] for event, data in seen if event == "message"]
    assert (said, texts(seen)) == (["One?", "First.", "Two?", "Second."], ["Second."])


def test_a_customer_reads_only_what_the_model_said_to_them(site, model):
    class Answer(BaseModel):
        total: int

    def fail_at_last(turn, call_next):
        if turn.loop.steps == 2:
            raise RuntimeError("secret error")
        call_next(turn)

    site.tools.tool(lambda word: "secret result", name="secret_tool")
    site.solidloop.llm_middlewares.use(fail_at_last)
    model.says([{"reasoning_content": "secret thought"}, call("secret_tool", word="secret")], "No.")
    agent = site.agent(provider=model.provider(), output_type=Answer, system_prompt="secret prompt")
    loop = site.run(agent, "secret context")
    assert "secret error" in loop.error
    assert loop.messages[-1].meta == {"generated": True}

    seen = Poller(f"/{loop.id}").poll(site)
    assert texts(seen) == ["No."]
    assert "secret" not in json.dumps(seen)
    assert seen[-2] == ("status", {"status": "failed", "waiting_for": None})

    everything = pairs(loop.stream(include=["text", "reasoning", "tools", "user", "status"]))
    assert texts(everything, "reasoning") == ["secret thought"]
    assert "does not fit" not in json.dumps(everything)
    assert "secret error" not in json.dumps(everything)
    assert dict(everything)["tool"] == {
        "call": loop.tool_calls[0].id,
        "message": loop.messages[1].id,
        "name": "secret_tool",
        "status": "completed",
        "arguments": {"word": "secret"},
        "result": "secret result",
    }


def test_a_stream_rests_while_a_person_is_needed_and_goes_on_after(site):
    site.tools.tool(lambda: "Paid.", name="refund", requires_approval=True)
    agent = site.agent()
    with script(agent, call("refund"), "Done."):
        loop = site.run(agent)
        viewer = Poller(f"/{loop.id}?include=tools&include=text")
        assert [data.get("status") for _, data in viewer.poll(site)] == ["awaiting_approval", None]
        site.commit(loop.pending_approvals[0].approve())
        site.worker()
        loop.wait(30)
    assert names(viewer.poll(site)) == ["tool", "text", "message", "end"]


def test_progress_and_a_question_arrive_as_events(site):
    gate = Gate()

    @site.tools.tool
    def book(ctx: CallContext):
        ctx.progress("Booking", done=1, total=2)
        gate.wait()
        return ctx.ask("Today?", bool)

    agent = site.agent()
    script(agent, call("book"))
    site.worker()
    site.callback(gate.open)
    loop = site.start(agent)
    viewer = Poller(f"/{loop.id}?include=progress&include=questions")
    reported = until(lambda: viewer.poll(site))
    gate.open()
    [asked] = loop.wait(30).pending_questions
    assert reported == [
        ("progress", {"call": asked.id, "message": "Booking", "done": 1, "total": 2})
    ]
    question = {"call": asked.id, "message": "Today?", "schema": {"type": "boolean"}, "error": None}
    assert viewer.poll(site) == [("question", question), ("end", {})]


def test_text_cannot_pass_for_an_event(site):
    text = "a\n\nevent: end\r\ndata: {}\u2028\rid: 9\n\n<script>"
    agent = site.agent()
    with script(agent, text):
        loop = site.run(agent)
    seen = Poller(f"/{loop.id}").poll(site)
    assert (names(seen), texts(seen)) == (["text", "message", "status", "end"], [text])


@pytest.mark.parametrize(
    "last_id", ["x", "1.2", "9" * 99, "1.1.1.9999999999.1.1.1", "-1.0.0.0.0.0.0"]
)
def test_an_event_id_that_is_not_ours_starts_afresh(site, writing, last_id):
    viewer = Poller(f"/{writing()[0].id}")
    viewer.last_id = last_id
    assert texts(viewer.poll(site)) == ["One "]


def test_mistakes_are_named_at_the_call(site):
    loop = site.agent().start("Hello")
    with pytest.raises(InvalidTransition, match=r"commit\(\) before stream"):
        loop.stream()
    with pytest.raises(ValueError, match="Did you mean 'tools'"):
        loop.stream(include=["tool"])


def test_200_viewers_share_one_listener_and_hold_no_pooled_connection(site):
    loop = site.start(site.agent())
    loop_id = loop.id
    site.db.session.rollback()
    with ExitStack() as responses:
        for _ in range(200):
            responses.enter_context(open_stream(site, loop_id))
        assert len(until(lambda: site.sql(LISTENERS))) == 1
        assert site.runtime.engine.pool.checkedout() == 0
        assert f"retry: {sse.POLLING}\n" in open_stream(site, loop_id).text  # Past the cap.
    with open_stream(site, loop_id):
        assert site.runtime.app.extensions[f"solidloop.listener.{os.getpid()}"]._subscriptions


def test_a_response_does_not_last_for_ever(site, monkeypatch):
    monkeypatch.setattr(sse, "LONGEST_RESPONSE", 0)
    assert open_stream(site, site.start(site.agent()).id).text.endswith(f"retry: {sse.AT_ONCE}\n\n")


def test_viewers_outlast_the_loss_of_their_connections(site, writing, monkeypatch):
    monkeypatch.setattr(follow, "LONGEST_SILENCE", 600)
    loop, first, second = writing()
    updates = loop.stream()
    seen = read_until(updates, "One ")
    ((listener,),) = until(lambda: site.sql(LISTENERS))
    site.sql("SELECT pg_terminate_backend(:pid)", pid=listener)
    first.open(), second.open()
    assert texts(seen + pairs(updates)) == ["One twö 🙂 three"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_listens_for_itself(site):
    loop = site.start(site.agent())
    loop_id, updates = loop.id, loop.stream()
    next(updates)
    (parents,) = until(lambda: site.sql(LISTENERS))

    if not (child := os.fork()):
        try:
            site.runtime.engine.dispose(close=False)
            with open_stream(site, loop_id):
                until(lambda: len(site.sql(LISTENERS)) == 2)
                os._exit(0)
        finally:
            os._exit(1)

    assert os.waitpid(child, 0)[1] == 0
    site.elsewhere(loop_id, Loop.pause)
    assert [update.data["status"] for update in updates] == ["paused"]
    assert parents in site.sql(LISTENERS)
