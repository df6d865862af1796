"""Decides the outcome of a model turn. Nothing here reads or writes the database."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import datetime

from flask_solidloop.engine.runtime.agent_settings import TurnSettings
from flask_solidloop.engine.runtime.failures import back_off
from flask_solidloop.engine.steps.turn import output, windows
from flask_solidloop.engine.steps.turn.outcome import (
    Failed,
    Replied,
    Retry,
    Summarised,
    TurnOutcome,
    Waitlisted,
)
from flask_solidloop.engine.throttling.outages import Down
from flask_solidloop.llm.chat import Finish, ModelRequest, Reply, is_paused
from flask_solidloop.llm.omissions import is_omission_quirk
from flask_solidloop.llm.provider import Provider
from flask_solidloop.llm.provider_errors import (
    Fault,
    ModelUnavailable,
    PromptBlocked,
    ProviderError,
    discarded_reply,
)
from flask_solidloop.llm.xml_calls import tool_called_in
from flask_solidloop.mcp.server_errors import AuthorizationRequired, McpFault, McpUnavailable
from flask_solidloop.store.states import Reason

MAX_CALLS = 1000
MAX_INVALID_ANSWERS = 3
LONGEST_WAIT = 300
"""A provider that asks for a longer wait is passed over for a fallback."""
LONGEST_LAST_WAIT = 86_400
"""If the last provider asks for a longer wait, the loop fails."""


@dataclass(slots=True)
class Attempt:
    """The facts that a turn's outcome depends on. The layers fill in the second group."""

    settings: TurnSettings
    failures: int = 0
    """The failed requests of this turn so far, to all providers."""
    invalid_answers: int = 0
    quirks: list[str] = field(default_factory=list)
    outage_since: datetime | None = None

    estimate: int = 0
    """The tokens of the request."""
    cut: int | None = None
    """In a compaction, the first position that the summary does not stand for."""
    summarises_files: bool = False
    may_compact: bool = True
    model_text: str | None = None
    """What the model wrote, before any layer changed it. `None` if it was not asked."""


def after_reply(attempt: Attempt, request: ModelRequest, reply: Reply) -> TurnOutcome:
    if reply.finish is Finish.REFUSED:
        return Failed(Reason.REFUSED, f"The model refused: {reply.refusal or reply.content}")
    if reply.finish is Finish.LENGTH and not reply.tool_calls:
        what = "answer" if attempt.cut is None else "summary of the history"
        why = f"The {what} was cut off at the limit of output tokens. Raise it in params=."
        return Failed(Reason.TRUNCATED, why)
    if attempt.cut is not None:
        return _after_summary(attempt, reply, attempt.cut)
    if (calls := len(reply.tool_calls)) > MAX_CALLS:
        why = f"The model made {calls:,} calls at once. The limit is {MAX_CALLS:,}."
        return Failed(Reason.PROVIDER_ERROR, why)
    if calls or is_paused(reply):
        return Replied(reply, attempt.settings.sequential_tool_calls)
    if (flaw := _why_no_answer(request, reply)) and _is_by_model(attempt, reply):
        return _after_transient_error(attempt, flaw, None)
    value, correction = output.validate(attempt.settings.output_type, reply.content)
    if correction and not _is_by_model(attempt, reply):
        return Failed(Reason.REFUSED, f"A middleware answered: {reply.content}")
    is_last_try = attempt.invalid_answers >= MAX_INVALID_ANSWERS
    return Replied(reply, output=value, correction=correction, is_last_try=is_last_try)


def revising(attempt: Attempt, replied: Replied, why: str) -> TurnOutcome:
    """`check_output` has sent the answer back."""
    if not _is_by_model(attempt, replied.reply):
        return Failed(Reason.REFUSED, f"A middleware's answer did not pass check_output: {why}")
    return replace(replied, correction=f"{why}\nThe user has not seen that answer. Answer again.")


def after_provider_error(attempt: Attempt, provider: Provider, error: ProviderError) -> TurnOutcome:
    why = str(error)
    if error.quirk and error.quirk not in attempt.quirks:
        return Retry(why, quirks=[*attempt.quirks, error.quirk])
    if isinstance(error, ModelUnavailable) and has_fallback(attempt):
        return _to_fallback(attempt, why)
    if error.fault is Fault.PERMANENT:
        reason = Reason.REFUSED if isinstance(error, PromptBlocked) else Reason.PROVIDER_ERROR
        # Leaving attachments out has not helped, so the next try has them again.
        return Failed(reason, why, [line for line in attempt.quirks if not is_omission_quirk(line)])
    if error.fault is Fault.OVERFLOW:
        return _after_overflow(attempt, provider, error)
    return _after_transient_error(attempt, why, error.retry_after)


def in_outage(attempt: Attempt, down: Down, why: str = "") -> TurnOutcome:
    """The provider is down for all loops, so this one spends no retry on it."""
    why = why or f"{down.label} is down."
    if has_fallback(attempt):
        return _to_fallback(attempt, why)
    waited = (down.now - (attempt.outage_since or down.now)).total_seconds()
    if (left := attempt.settings.max_outage - waited) <= 0:
        why += f" The turn has waited {attempt.settings.max_outage:g} s, the agent's max_outage."
        return Failed(Reason.RETRIES_EXHAUSTED, why)
    if len(attempt.settings.providers) == 1:
        return Waitlisted(why, down.waitlist, min(left, 600))
    # It starts again with the first provider, and soon, since that one may return first.
    return Waitlisted(why, down.waitlist, min(left, 30), failures=0)


def _to_fallback(attempt: Attempt, why: str) -> Retry:
    each = attempt.settings.tries_each
    return Retry(why, failures=(attempt.failures // each + 1) * each)


def after_mcp_error(attempt: Attempt, error: McpFault) -> TurnOutcome:
    """A server has failed while its tools were listed, or in `on_mcp_session`."""
    if isinstance(error, AuthorizationRequired):
        return Waitlisted(str(error), error.waitlist, LONGEST_LAST_WAIT)
    if not isinstance(error, McpUnavailable):
        return Failed(Reason.MCP_ERROR, str(error))
    if attempt.failures >= attempt.settings.max_retries:
        return Failed(Reason.RETRIES_EXHAUSTED, str(error))
    delay = min(back_off(attempt.failures, error.retry_after), LONGEST_WAIT)
    return Retry(str(error), delay, attempt.failures + 1)


def _after_summary(attempt: Attempt, reply: Reply, cut: int) -> TurnOutcome:
    if not _is_by_model(attempt, reply):
        reply.content = attempt.model_text or ""
    if not reply.content.strip():
        return Failed(Reason.CONTEXT_OVERFLOW, "The model wrote an empty summary.")
    # A file's tokens are only guessed, so a window learned with it may be far too small.
    quirks = windows.without_any(attempt.quirks) if attempt.summarises_files else attempt.quirks
    return Summarised(reply, cut, quirks)


def _after_transient_error(attempt: Attempt, why: str, retry_after: float | None) -> TurnOutcome:
    failures, each = attempt.failures + 1, attempt.settings.tries_each
    longest = LONGEST_WAIT if has_fallback(attempt) else LONGEST_LAST_WAIT
    if retry_after and retry_after > longest:
        failures += -failures % each  # This uses up the provider's tries.
    if failures >= len(attempt.settings.providers) * each:
        return Failed(Reason.RETRIES_EXHAUSTED, why)
    is_same_provider = failures % each > 0
    delay = back_off(attempt.failures % each, retry_after) if is_same_provider else 0
    return Retry(why, delay, failures)


def _after_overflow(attempt: Attempt, provider: Provider, error: ProviderError) -> TurnOutcome:
    """The window is smaller than this exchange. If that was known, nothing more can be cut."""
    why, known = str(error), windows.learned(attempt.quirks, provider)
    reply = discarded_reply(error)
    size = attempt.estimate + (reply.usage.completion if reply.usage else 0)
    if attempt.settings.compaction and (known is None or size < known):
        window = max(1, min(int(0.9 * size), reply.window or size))
        return Retry(why, quirks=windows.with_window(attempt.quirks, provider, window))
    if not attempt.may_compact:
        why += " A middleware answered the request for a summary. Let turn.is_compaction pass."
    return Failed(Reason.CONTEXT_OVERFLOW, why, windows.with_window(attempt.quirks, provider, None))


def has_fallback(attempt: Attempt) -> bool:
    return attempt.failures // attempt.settings.tries_each + 1 < len(attempt.settings.providers)


def _is_by_model(attempt: Attempt, reply: Reply) -> bool:
    """A layer that kept one passage, or most of the words, has only edited the model's reply."""
    if (original := attempt.model_text) is None:
        return False
    if reply.content == original or (reply.content and reply.content in original):
        return True
    before, after = (Counter(re.findall(r"\w+", t.lower())) for t in (original, reply.content))
    return (before & after).total() > before.total() / 2


def _why_no_answer(request: ModelRequest, reply: Reply) -> str | None:
    """Why a reply that has no calls cannot complete the loop either."""
    text = reply.content.strip()
    if tool := tool_called_in(text or reply.reasoning, request.tools):
        return (
            f"The model wrote a <tool_call> of {tool!r} as text, and the tool did not run. Turn on "
            "the server's tool parser, or use the middleware parse_xml_tool_calls."
        )
    # After its tools' results, a model may have nothing to add.
    if not text and not reply.files and request.messages and request.messages[-1].role != "tool":
        return "The model's reply was empty."
    return None
