"""What a turn comes to: an answer, calls, a checkpoint, another try, or a failure."""

from __future__ import annotations

import logging
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from flask_solidloop.content import storable
from flask_solidloop.engine.runtime.failures import back_off
from flask_solidloop.engine.state import call_transitions, transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.steps.base import Outcome
from flask_solidloop.engine.steps.turn import output, prompt_history
from flask_solidloop.llm.chat import Call, Finish, Reply, is_paused
from flask_solidloop.llm.omissions import is_omission_quirk
from flask_solidloop.llm.provider import Provider
from flask_solidloop.llm.provider_errors import (
    Fault,
    ModelUnavailable,
    PromptBlocked,
    ProviderError,
)
from flask_solidloop.llm.responses_switch import is_switch_quirk
from flask_solidloop.llm.xml_calls import tool_called_in
from flask_solidloop.mcp.server_errors import McpFault, McpUnavailable
from flask_solidloop.store.queries.loops import LoopRow
from flask_solidloop.store.states import Reason

if TYPE_CHECKING:
    from flask_solidloop.engine.steps.turn.step import TurnStep
    from flask_solidloop.middleware.turn import Turn

logger = logging.getLogger("flask_solidloop")

MAX_CALLS = 1000
MAX_INVALID_ANSWERS = 3
LONGEST_WAIT = 300
"""A provider that asks for a longer wait is passed over for a fallback."""
LONGEST_LAST_WAIT = 86_400


def of_reply(step: TurnStep, turn: Turn, reply: Reply) -> Outcome[LoopRow]:
    reply.model = reply.model or turn.provider.model
    if reply.finish is Finish.REFUSED:
        return step.failing(Reason.REFUSED, f"The model refused: {reply.refusal or reply.content}")
    if reply.finish is Finish.LENGTH and not reply.tool_calls:
        what = "answer" if step.cut is None else "summary of the history"
        why = f"The {what} was cut off at the limit of output tokens. Raise it in params=."
        return step.failing(Reason.TRUNCATED, why)
    if step.cut is not None:
        if not _is_by_model(step, reply):
            reply.content = step.model_text or ""
        if not reply.content.strip():
            return step.failing(Reason.CONTEXT_OVERFLOW, "The model wrote an empty summary.")
        return partial(_checkpoint, step, reply, step.cut)
    if len(reply.tool_calls) > MAX_CALLS:
        why = f"The model made {len(reply.tool_calls):,} calls at once. The limit is {MAX_CALLS:,}."
        return step.failing(Reason.PROVIDER_ERROR, why)
    if reply.tool_calls or is_paused(reply):
        return partial(_answer, step, reply, None, None)
    if (flaw := _why_no_answer(turn, reply)) and _is_by_model(step, reply):
        return of_provider_error(step, turn.provider, ProviderError(flaw, Fault.TRANSIENT))
    value, objection = output.validate(step.settings.output_type, reply.content)
    if objection and not _is_by_model(step, reply):
        return step.failing(Reason.REFUSED, f"A middleware answered: {reply.content}")
    return partial(_answer, step, reply, value, objection)


def of_provider_error(step: TurnStep, provider: Provider, error: ProviderError) -> Outcome[LoopRow]:
    loop, settings, why = step.loop, step.settings, str(error)
    tries, each = len(settings.providers) * settings.tries_each, settings.tries_each
    if error.quirk and error.quirk not in loop.quirks:
        if is_switch_quirk(error.quirk):
            step.runtime.history_cache.quirks |= {error.quirk}
        return step.ending(why, partial(_learn, error.quirk))
    if isinstance(error, ModelUnavailable) and loop.failures < tries - each:
        logger.warning("The turn goes to a fallback. %s: %s", provider.model, why)
        return step.ending(why, partial(_retry, (loop.failures // each + 1) * each, 0))
    if error.fault is Fault.PERMANENT:
        reason = Reason.REFUSED if isinstance(error, PromptBlocked) else Reason.PROVIDER_ERROR
        return step.ending(why, partial(_give_up, reason, why))
    if error.fault is Fault.OVERFLOW:
        return step.ending(why, partial(_overflow, step, provider, error))

    failures, asked = loop.failures + 1, error.retry_after
    if asked and asked > (LONGEST_WAIT if failures <= tries - each else LONGEST_LAST_WAIT):
        failures += -failures % each
    if failures >= tries:
        return step.failing(Reason.RETRIES_EXHAUSTED, why)
    seconds = back_off(loop.failures % each, asked) if failures % each else 0
    return step.ending(why, partial(_retry, failures, seconds))


def of_mcp_fault(step: TurnStep, fault: McpFault) -> Outcome[LoopRow]:
    failures, why = step.loop.failures, str(fault)
    if not isinstance(fault, McpUnavailable):
        return step.failing(Reason.MCP_ERROR, why)
    if failures >= step.settings.max_retries:
        return step.failing(Reason.RETRIES_EXHAUSTED, why)
    seconds = min(back_off(failures, fault.retry_after), LONGEST_WAIT)
    return step.ending(why, partial(_retry, failures + 1, seconds))


def of_outage(step: TurnStep, why: str) -> Outcome[LoopRow]:
    """It may be another database than ours, and for good, so replies that it loses are counted."""

    def again(change: Change, loop: LoopRow) -> None:
        loop.reclaims += step.draft.was_sent
        if loop.reclaims < change.runtime.settings.max_reclaims:
            return wait(change, loop, 1)
        return transitions.fail(change, loop, Reason.EXCEPTION, why)

    return step.ending(why, again)


def wait(change: Change, loop: LoopRow, seconds: float) -> None:
    loop.not_before = change.after(seconds)


def _retry(failures: int, seconds: float, change: Change, loop: LoopRow) -> None:
    loop.failures = failures
    wait(change, loop, seconds)


def _learn(quirk: str, change: Change, loop: LoopRow) -> None:
    loop.quirks = [*loop.quirks, quirk]


def _give_up(reason: Reason, why: str, change: Change, loop: LoopRow) -> None:
    """Leaving attachments out has not helped, so the next try has them again."""
    loop.quirks = [line for line in loop.quirks if not is_omission_quirk(line)]
    transitions.fail(change, loop, reason, why)


def _overflow(
    step: TurnStep, provider: Provider, error: ProviderError, change: Change, loop: LoopRow
) -> None:
    """The window is smaller than this exchange. If that was known, nothing more can be cut."""
    known = prompt_history.learned_window(loop.quirks, provider)
    size = step.estimate + (error._usage.completion if error._usage else 0)
    if step.settings.compaction and (known is None or size < known):
        window = max(1, min(int(0.9 * size), error._window or size))
        loop.quirks = prompt_history.with_window(loop.quirks, provider, window)
        return
    why = str(error)
    if not step.may_compact:
        why += " A middleware answered the request for a summary. Let turn.is_compaction pass."
    loop.quirks = prompt_history.with_window(loop.quirks, provider, None)
    transitions.fail(change, loop, Reason.CONTEXT_OVERFLOW, why)


def _is_by_model(step: TurnStep, reply: Reply) -> bool:
    """A layer that kept one passage, or most of the words, has only edited the model's reply."""
    if step.model_text is None:
        return False
    if reply.content == step.model_text or (reply.content and reply.content in step.model_text):
        return True
    before, after = (
        Counter(re.findall(r"\w+", t.lower())) for t in (step.model_text, reply.content)
    )
    return (before & after).total() > before.total() / 2


def _why_no_answer(turn: Turn, reply: Reply) -> str | None:
    """Why a reply that has no calls cannot complete the loop either."""
    text, request = reply.content.strip(), turn.request
    if tool := tool_called_in(text or reply.reasoning, request.tools):
        return (
            f"The model wrote a <tool_call> of {tool!r} as text, and the tool did not run. Turn on "
            "the server's tool parser, or use the middleware parse_xml_tool_calls."
        )
    # After its tools' results, a model may have nothing to add.
    if not text and request.messages and request.messages[-1].role != "tool":
        return "The model's reply was empty."
    return None


def _checkpoint(step: TurnStep, reply: Reply, cut: int, change: Change, loop: LoopRow) -> None:
    step.draft.complete(change, reply, is_checkpoint=True)
    loop.checkpoint_id, loop.history_from, loop.briefed_at = step.draft.id, cut, None
    if step.plan and step.plan.summarises_files:
        # A file's tokens are only guessed, so a window learned with it may be far too small.
        loop.quirks = [line for line in loop.quirks if not prompt_history.is_window_quirk(line)]
    loop.failures = loop.reclaims = 0


def _answer(
    step: TurnStep,
    reply: Reply,
    value: object,
    objection: str | None,
    change: Change,
    loop: LoopRow,
) -> None:
    step.draft.complete(change, reply, output=value)
    change.new_messages.append((loop, step.draft.id))
    loop.steps += 1
    loop.recent_steps += 1
    loop.failures = loop.reclaims = 0
    loop.needs_turn = bool(reply.tool_calls) or is_paused(reply)
    call_transitions.open_calls(
        change,
        loop,
        step.draft.id,
        map(_storable, reply.tool_calls),
        step.settings.sequential_tool_calls,
        step.memory.sessions,
    )

    if objection:
        loop.misfits += 1
        transitions.tell_model(change, loop, objection, meta={"generated": True})
        if loop.misfits > MAX_INVALID_ANSWERS:
            transitions.fail(change, loop, Reason.INVALID_OUTPUT, objection)
    elif not loop.needs_turn:
        loop.answer_id = step.draft.id


def _storable(call: Call) -> Call:
    """A middleware may have made it, so it has not been through a dialect's checks."""
    name = storable(call.name[:500])
    return replace(call, id=storable(call.id), name=name, arguments=storable(call.arguments))
