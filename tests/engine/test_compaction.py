"""Long histories, against a model whose window is small."""

import json
from itertools import pairwise

import httpx
import pytest

from flask_solidloop import Compaction, Document, Finish, Image, Provider, Reply
from flask_solidloop.testing import call, run_jobs, script
from tests.harness.site import die, sent
from tests.llm.bodies import texts_in

WINDOW = 8000


class SmallModel:
    """It calls `act` until it has been told the last number, and summarises by that number."""

    def __init__(self, turns):
        self.turns, self.refusals, self.summaries = turns, 0, 0
        self.before_summary = []

    def __call__(self, body):
        if len(json.dumps(body)) // 4 > WINDOW:
            self.refusals += 1
            return httpx.Response(400, json={"error": {"code": "context_length_exceeded"}})
        last = body["messages"][-1]["content"]
        if last.startswith("<transcript>"):
            if self.before_summary:
                self.before_summary.pop()()
            self.summaries += 1
            return f"Summary {self.summaries}."
        done = int(last.split()[0]) if body["messages"][-1]["role"] == "tool" else 0
        return call("act", n=done + 1) if done + 1 < self.turns else "Done."


def start(site, turns, result_size=1000, **settings):
    site.tools.tool(lambda n: f"{n} " + "x" * result_size, name="act")
    agent, rule = site.agent(max_steps=None, **settings), SmallModel(turns)
    return site.start(agent), rule, script(agent, *[rule] * (2 * turns + 20))


def is_summary(request):
    return request["messages"][-1]["content"].startswith("<transcript>")


@pytest.mark.parametrize(("window", "turns"), [(None, 300), (WINDOW, 60)], ids=["learned", "known"])
def test_a_long_loop_finishes_with_a_death_during_a_compaction(site, window, turns):
    loop, rule, model = start(site, turns, provider=Provider("test", context_window=window))
    rule.before_summary.append(die)
    site.run_until_death()
    site.reap_later()
    run_jobs()
    assert (loop.output, loop.steps, len(loop.messages)) == ("Done.", turns, 2 * turns)
    assert rule.refusals == (window is None)
    checkpoints = [message for message in site.all_messages(loop) if message.is_checkpoint]
    assert turns / 40 < len(checkpoints) == rule.summaries < turns / 10

    for before, after in pairwise(model.requests):
        if is_summary(before) and not is_summary(after):
            (_, summary), (role, _), *tail = sent(after)
            assert (role, tail[-1][0], "Summary" in summary) == ("assistant", "tool", True)
        elif not is_summary(after):
            assert after["messages"][: len(before["messages"])] == before["messages"]
    assert f"Summary {rule.summaries - 1}." in sent([*filter(is_summary, model.requests)][-1])[1][1]


def test_the_limits_can_be_set_and_the_request_passes_through_middleware(site):
    seen = []
    site.solidloop.llm_middlewares.use(lambda turn, go: [seen.append(turn.is_compaction), go(turn)])
    loop, rule, model = start(site, 12, compaction=Compaction(at_tokens=2000, keep_tokens=700))
    run_jobs()
    assert (loop.output, sum(seen)) == ("Done.", rule.summaries)
    after = model.requests[seen.index(True) + 1]
    assert [role for role, _ in sent(after)] == ["user", "assistant", "tool", "assistant", "tool"]


@pytest.mark.parametrize("window", [None, WINDOW], ids=["learned", "known"])
def test_a_result_too_large_for_the_window_is_cut_for_the_model_and_stored_whole(site, window):
    provider = Provider("test", context_window=window)
    loop, _, model = start(site, 2, result_size=1_000_000, provider=provider)
    run_jobs()
    assert (loop.output, len(loop.tool_calls[0].result)) == ("Done.", 1_000_002)
    assert "of 1,000,002 characters were cut here" in sent(model.requests[-1])[-1][1]


def test_a_prompt_that_nothing_can_shorten_fails_soon(site):
    agent, rule = site.agent(), SmallModel(1)
    script(agent, *[rule] * 5)
    loop = site.run(agent, "word " * 10_000)
    assert (loop.status, loop.reason, rule.refusals) == ("failed", "context_overflow", 2)


def test_without_compaction_an_overflow_fails_the_loop(site):
    loop, rule, _ = start(site, 60, compaction=None)
    run_jobs()
    assert (loop.reason, rule.summaries) == ("context_overflow", 0)


@pytest.mark.parametrize("index", [2, -2], ids=["before the checkpoint", "after it"])
def test_a_compacted_loop_can_be_forked(site, index):
    loop, _, model = start(site, 12, compaction=Compaction(at_tokens=2000))
    run_jobs()
    fork, asked = loop.fork(loop.messages[index]), len(model.requests)
    site.commit(fork.resume())
    run_jobs()
    assert ("Summary" in sent(model.requests[asked])[0][1]) == (index < 0)
    assert (fork.output, len(fork.messages)) == ("Done.", 24)


def test_parallel_results_share_the_window(site):
    site.tools.tool(lambda size: "x" * size, name="act")
    agent = site.agent(provider=Provider("test", context_window=WINDOW))
    calls = [call("act", size=size) for size in [7000] * 8 + [500]]
    model = script(agent, calls, "Done.")
    assert site.run(agent).output == "Done."
    assert len(json.dumps(model.requests[-1])) // 4 < 0.7 * WINDOW
    assert sent(model.requests[-1])[-1] == ("tool", "x" * 500)


def test_a_text_file_in_a_result_is_cut_like_any_text(site):
    site.tools.tool(lambda: Document(b"x" * 100_000, name="a.txt"), name="act")
    agent = site.agent(provider=Provider("test", context_window=WINDOW))
    model = script(agent, call("act"), "Done.")
    assert site.run(agent).output == "Done."
    assert len(json.dumps(model.requests[-1])) // 4 < WINDOW


def test_an_overflow_on_a_fallback_says_nothing_of_the_main_model(site):
    site.tools.tool(lambda: "x" * 40_000, name="act")
    main = Provider("main", context_window=1_000_000)
    agent = site.agent(provider=main, fallbacks=[Provider("small")], max_retries=0)
    overflow = httpx.Response(400, json={"error": {"code": "context_length_exceeded"}})
    model = script(agent, call("act"), httpx.Response(529), overflow, "Done.", "Again.")
    loop = site.run(agent)
    site.commit(loop.send("More."))
    run_jobs()
    whole = [(r["model"], ("tool", "x" * 40_000) in sent(r)) for r in model.requests[2:]]
    assert whole == [("small", True), ("small", False), ("main", True)]


def test_a_file_that_overflowed_leaves_no_small_window_behind(site):
    site.tools.tool(lambda: "x" * 40_000, name="act")
    pdf, agent = Document(b"%PDF-of a thousand pages"), site.agent()
    answers = iter([call("act"), "Done."])

    def rule(body):
        if pdf.base64 in json.dumps(body):
            return httpx.Response(400, json={"error": {"code": "context_length_exceeded"}})
        return next(answers) if "tools" in body else "A summary."

    model = script(agent, *[rule] * 9)
    loop = site.run(agent, [pdf])
    site.commit(loop.send("Never mind."))
    run_jobs()
    assert (loop.output, sent(model.requests[-1])[-1][1]) == ("Done.", "x" * 40_000)


def test_a_reply_that_fills_the_window_counts_towards_its_size(site):
    site.tools.tool(lambda: "x" * 40_000, name="act")
    usage = {"prompt_tokens": 50, "completion_tokens": 100_000}
    filled = {"choices": [{"message": {}, "finish_reason": "model_length"}], "usage": usage}
    agent = site.agent()
    model = script(agent, httpx.Response(200, json=filled), call("act"), "Done.")
    assert site.run(agent).output == "Done."
    assert sent(model.requests[-1])[-1][1] == "x" * 40_000


def test_a_summary_is_written_from_the_files_too(site):
    agent = site.agent(compaction=Compaction(at_tokens=200, keep_tokens=20))
    model = script(agent, "Noted. " * 20, "A summary.", "Done.")
    files = [Document(b"Total: 77", name="a.txt"), Document(b"%PDF-1"), Image(b"..", "image/png")]
    loop = site.run(agent, ["Read these. " * 100, *files])
    site.commit(loop.send("Go on."))
    run_jobs()
    asked = "".join(texts_in(model.requests[1]))
    assert all(text in asked for text in ("Total: 77", files[1].base64, files[2].base64))
    assert loop.output == "Done."


def test_a_summary_that_was_cut_off_replaces_nothing(site):
    agent = site.agent(compaction=Compaction(at_tokens=200, keep_tokens=20))
    script(agent, "Noted.", Reply("The user wan", finish=Finish.LENGTH))
    loop = site.run(agent, "Order 77 was refunded. " * 100)
    site.commit(loop.send("Go on."))
    run_jobs()
    assert loop.reason == "truncated"
    assert not any(message.is_checkpoint for message in site.all_messages(loop))
