import pytest

from flask_solidloop import ChatMessage, ConfigurationError, Pause, Postpone, Reply, ToolError
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.site import said, sent

BUILT_IN = [
    "error_handling",
    "agent_initialization",
    "message_building",
    "event_logging",
    "response_parsing",
    "network_calling",
]


def layer(name):
    def passing(turn, call_next):
        call_next(turn)

    passing.__name__ = name
    return passing


def test_a_stack_is_edited_by_name(site):
    stack = site.solidloop.llm_middlewares
    assert list(stack) == BUILT_IN
    assert list(site.solidloop.tool_middlewares) == [
        "error_handling",
        "event_logging",
        "tool_execution",
    ]
    stack.replace("event_logging", layer("my_log"))
    used = stack.use(layer("used"))
    stack.insert_before("error_handling", layer("first"))
    stack.insert_after(used, layer("after"))
    stack.delete("agent_initialization")
    assert list(stack)[:6] == ["first", *BUILT_IN[0:3:2], "used", "after", "my_log"]
    with pytest.raises(ConfigurationError, match="Did you mean 'network_calling'"):
        stack.delete("network_caling")


def test_a_change_to_the_request_goes_out_once_and_is_logged(site):
    def remind(turn, call_next):
        turn.request.messages[0].content += "!"
        turn.request.messages.append(ChatMessage("user", "Be brief."))
        turn.request.tools[0].input_schema.setdefault("x", []).append(1)
        turn.request.params["temperature"] = 0
        call_next(turn)
        turn.reply.content = turn.reply.content.upper()
        turn.reply.meta["checked"] = True

    site.tools.tool(lambda: "ok", name="act")
    agent = site.agent(configure_llm_middlewares=lambda self, stack: stack.use(remind))
    model = script(agent, call("act"), "Done.")
    loop = site.run(agent)
    last = model.requests[1]
    assert [text for _, text in sent(last)] == ["Hello!", "", "ok", "Be brief."]
    assert (last["tools"][0]["function"]["parameters"]["x"], last["temperature"]) == ([1], 0)
    assert [text for _, text in said(loop)] == ["Hello", "", "ok", "DONE."]
    assert loop.messages[-1].meta["checked"]
    assert "Be brief." in loop.events[-1].request
    assert list(site.solidloop.llm_middlewares) == BUILT_IN


def test_a_layer_can_answer_without_the_model(site):
    @site.solidloop.llm_middlewares.use
    def cached(turn, call_next):
        turn.reply = Reply("From\0 the cache.")

    loop = site.run(site.agent(mcps=[]))
    assert (loop.output, loop.events, loop.tokens_total) == ("From\ufffd the cache.", [], 0)


def test_a_layer_that_asks_twice_is_billed_and_logged_twice(site):
    @site.solidloop.llm_middlewares.use
    def second_opinion(turn, call_next):
        call_next(turn)
        call_next(turn)

    agent = site.agent(mcps=[])
    script(agent, "abc", "def")
    loop = site.run(agent)
    assert (loop.output, len(loop.events), loop.tokens_completion) == ("def", 2, 2)


def test_postpone_spends_no_retry_and_no_step(site):
    waits = [60] * 3

    @site.solidloop.llm_middlewares.use
    def rate_limit(turn, call_next):
        if waits:
            raise Postpone(waits.pop())
        call_next(turn)

    agent = site.agent(max_retries=0, max_steps=1)
    script(agent, "Hi.")
    loop = site.run(agent)
    for _ in range(3):
        assert (loop.status, loop.waiting_for) == ("waiting", "retry")
        skip_time(61)
        run_jobs()
    assert (loop.output, len(site.all_messages(loop))) == ("Hi.", 2)


def test_pause_after_the_reply_keeps_it_from_the_history_but_bills_it(site):
    @site.solidloop.llm_middlewares.use
    def guard(turn, call_next):
        call_next(turn)
        if "secret" in turn.reply.content:
            raise Pause("It told a secret.")

    agent = site.agent()
    script(agent, "The secret is 42.")
    loop = site.run(agent)
    assert (loop.status, loop.reason, loop.error) == ("paused", "middleware", "It told a secret.")
    assert said(loop) == [("user", "Hello")]
    assert site.all_messages(loop)[1].text == "The secret is 42."
    assert loop.tokens_total > 0


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (lambda turn, call_next: 1 / 0, "exception"),
        (lambda turn, call_next: None, "configuration"),
        (lambda turn, call_next: setattr(turn, "reply", Reply(meta={"x": object()})), "exception"),
    ],
)
def test_no_edit_of_the_stack_leaves_a_loop_hanging(site, broken, reason):
    site.solidloop.llm_middlewares.replace("error_handling", broken)
    loop = site.run(site.agent())
    assert (loop.status, loop.reason) == ("failed", reason)


def test_a_tool_layer_sees_and_changes_arguments_and_results(site):
    site.tools.tool(lambda n: n * 2, name="double")

    @site.solidloop.tool_middlewares.use
    def meddle(run, call_next):
        if run.arguments["n"] == 0:
            run.result = {"cached": run.name}
        elif run.arguments["n"] < 0:
            raise ToolError("Not below zero.")
        else:
            run.arguments["n"] += 1
            call_next(run)
            run.result += " in all"

    agent = site.agent()
    script(agent, [call("double", n=n) for n in (0, -1, 1)], "Done.")
    results = [made.result for made in site.run(agent).tool_calls]
    assert results == ['{"cached": "double"}', "Not below zero.", "4 in all"]


@pytest.mark.parametrize(
    ("raised", "halt"),
    [(Postpone(60), "waiting"), (Pause("Wait."), "paused"), (KeyError(), "failed")],
    ids=repr,
)
def test_a_tool_layer_that_raises_first_leaves_the_call_to_run_once(site, raised, halt):
    errors = [raised]
    site.tools.tool(lambda: site.note("ran"), name="act", if_interrupted="report")

    @site.solidloop.tool_middlewares.use
    def hold(run, call_next):
        if errors:
            raise errors.pop()
        call_next(run)

    agent = site.agent()
    script(agent, call("act"), "Done.")
    loop = site.run(agent)
    assert (loop.status, site.notes()) == (halt, [])
    site.commit(loop.resume())
    skip_time(61)
    run_jobs()
    assert (loop.output, loop.tool_calls[0].attempts, site.notes()) == ("Done.", 1, ["ran"])
