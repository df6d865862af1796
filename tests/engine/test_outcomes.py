"""Deciding a step's outcome needs no database, no app and no model."""

import pytest
from pydantic import BaseModel

from flask_solidloop import (
    ChatMessage,
    Compaction,
    Fault,
    Finish,
    McpInterrupted,
    McpUnavailable,
    ModelRequest,
    Postpone,
    Provider,
    ProviderError,
    Reply,
    ToolError,
)
from flask_solidloop.engine.runtime.agent_settings import TurnSettings
from flask_solidloop.engine.steps.tool import decide as tool
from flask_solidloop.engine.steps.turn import decide as turn
from flask_solidloop.engine.steps.turn import windows
from flask_solidloop.engine.steps.turn.outcome import Failed, Replied, Retry, Summarised
from flask_solidloop.mcp.tool import Policy
from flask_solidloop.testing import call

MAIN, FALLBACK = Provider("main"), Provider("fallback")
ASKED = ModelRequest(messages=[ChatMessage("user", "Hello")])


class Total(BaseModel):
    cents: int


def turn_attempt(output_type=None, **facts):
    settings = TurnSettings([MAIN, FALLBACK], 100, 60, 1, None, None, output_type, Compaction())
    return turn.Attempt(settings, **facts)


def after_text(text, **facts):
    return turn.after_reply(turn_attempt(model_text=text, **facts), ASKED, Reply(text))


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (Reply(finish=Finish.REFUSED), "refused"),
        (Reply("Half a", finish=Finish.LENGTH), "truncated"),
        (Reply(tool_calls=[call("pay")] * 1001), "provider_error"),
    ],
)
def test_a_reply_that_cannot_be_used_fails_the_loop(reply, reason):
    assert turn.after_reply(turn_attempt(), ASKED, reply).reason == reason


def test_a_reply_is_an_answer_a_summary_or_asked_for_again():
    assert after_text("Hi.") == Replied(Reply("Hi."))
    assert after_text("So far.", cut=7) == Summarised(Reply("So far."), 7, [])
    assert (type(after_text("")), after_text("").failures) == (Retry, 1)


@pytest.mark.parametrize(("earlier", "is_last_try"), [(2, False), (3, True)])
def test_an_answer_of_the_wrong_type_is_corrected_three_times(earlier, is_last_try):
    outcome = after_text("{}", output_type=Total, invalid_answers=earlier)
    assert ("cents" in outcome.correction, outcome.is_last_try) == (True, is_last_try)


def test_each_provider_gets_its_tries_and_the_next_one_is_asked_at_once():
    busy = ProviderError("Busy.", Fault.TRANSIENT)
    *retries, last = (
        turn.after_provider_error(turn_attempt(failures=n), MAIN, busy) for n in range(4)
    )
    assert [(each.failures, each.delay > 0) for each in retries] == [
        (1, True),
        (2, False),
        (3, True),
    ]
    assert last == Failed("retries_exhausted", "Busy.")


def test_an_overflow_teaches_a_window_once():
    overflow = ProviderError("Too long.", Fault.OVERFLOW)
    retry = turn.after_provider_error(turn_attempt(estimate=1000), MAIN, overflow)
    assert [windows.learned(retry.quirks, each) for each in (MAIN, FALLBACK)] == [900, None]
    again = turn_attempt(estimate=1000, quirks=retry.quirks)
    assert turn.after_provider_error(again, MAIN, overflow).reason == "context_overflow"


def tool_attempt(*, repeatable=False, **facts):
    policy = Policy(60, atomic=False, if_interrupted=None, repeatable=repeatable)
    return tool.Attempt("pay", policy, was_called=True, max_retries=1, **facts)


@pytest.mark.parametrize(
    ("error", "facts", "status", "tells_model", "in_doubt"),
    [
        (ToolError("No."), {}, "pending", True, False),
        (KeyError(), {}, "pending", True, True),
        (KeyError(), {"is_approved": True}, "interrupted", False, True),
        (Postpone(5), {}, "pending", False, True),
        (McpUnavailable("Refused."), {"is_remote": True}, "pending", False, None),
        (McpInterrupted("Cut."), {"is_remote": True}, "pending", True, True),
        (McpInterrupted("Cut."), {"is_remote": True, "repeatable": True}, "pending", False, True),
    ],
)
def test_what_follows_a_tools_error(error, facts, status, tells_model, in_doubt):
    outcome = tool.after_error(tool_attempt(**facts), error)
    assert (outcome.status, bool(outcome.settlement), outcome.in_doubt) == (
        status,
        tells_model,
        in_doubt,
    )


def test_an_outcome_prints_without_what_was_said():
    outcomes = after_text("Card 4242."), tool.after_result(tool_attempt(), "Card 4242.", False)
    assert "4242" not in repr(outcomes)
    assert repr(outcomes).startswith("(Replied(")
