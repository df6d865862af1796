"""Decides the outcome of an attempt at a tool call. Nothing here reads or writes the database."""

from dataclasses import dataclass, replace
from typing import Any

from flask_solidloop.agent import Delegation
from flask_solidloop.content import Content, parts_of
from flask_solidloop.engine.runtime import failures
from flask_solidloop.engine.state.call_transitions import OUTCOME_UNKNOWN
from flask_solidloop.engine.steps.tool.outcome import ToolOutcome
from flask_solidloop.errors import Pause, Postpone, ToolError
from flask_solidloop.mcp.protocol import Code
from flask_solidloop.mcp.results import error_result
from flask_solidloop.mcp.serialization import UnsendableResult
from flask_solidloop.mcp.server_errors import McpError, McpInterrupted, McpTimeout, McpUnavailable
from flask_solidloop.mcp.servers import Policy
from flask_solidloop.store.states import CallStatus, Reason
from flask_solidloop.store.transactions import is_transient

MAX_INTERRUPTIONS = 10
DEEPEST_CHILD = 5
LONGEST_WAIT = 300


@dataclass(frozen=True, slots=True)
class Attempt:
    """The facts about a call, and about this attempt at it, that its outcome depends on."""

    name: str
    policy: Policy
    is_remote: bool = False
    is_approved: bool = False
    was_in_doubt: bool = False
    """An earlier attempt was interrupted."""
    failures: int = 0
    max_retries: int = 0
    has_begun: bool = True
    """The tool has been called, and may have had its effect."""
    returned: dict[str, Any] | None = None
    """The tool's MCP result, before middleware. The writes that go with it are safe."""
    tool_error: BaseException | None = None
    """What the tool or its server raised, as opposed to a middleware."""

    @property
    def may_repeat(self) -> bool:
        choice = self.policy.if_interrupted
        return choice == "retry" if choice else self.policy.repeatable

    @property
    def asks_person(self) -> bool:
        """Whether a person, and not the model, hears of an outcome that stays unknown."""
        choice = self.policy.if_interrupted
        return choice == "ask" if choice in ("ask", "report") else self.is_approved


def after_result(attempt: Attempt, result: Content, is_error: bool) -> ToolOutcome:
    """The middleware has ended with this result."""
    if not is_error:
        return ToolOutcome(CallStatus.COMPLETED, result, in_doubt=False)
    note, in_doubt = None, None
    if attempt.returned and not attempt.returned.get("isError"):
        note, in_doubt = "The call itself did run, and its effects stand.", True
    elif attempt.tool_error and not isinstance(attempt.tool_error, ToolError):
        note, in_doubt = OUTCOME_UNKNOWN, True
    elif attempt.has_begun:
        # Another server's error result may stand for an exception after the effect.
        in_doubt = attempt.is_remote
    elif attempt.was_in_doubt and not attempt.returned:
        note = f"An earlier attempt was interrupted. {OUTCOME_UNKNOWN}"
    if attempt.policy.read_only:
        note, in_doubt = None, False
    if note:
        result = f"{result} {note}" if isinstance(result, str) else [*parts_of(result), note]
    return ToolOutcome(CallStatus.FAILED, result, in_doubt=in_doubt)


def after_error(attempt: Attempt, error: BaseException) -> ToolOutcome:
    """The tool, its server or the commit has raised. The tool's writes have been rolled back."""
    details = failures.describe(error)
    # A local tool's own MCP client may raise these too, after the tool has had other effects.
    from_server = attempt.has_begun and attempt.is_remote
    match error:
        case ToolError() if attempt.has_begun:
            return _telling_model(details, in_doubt=False)
        case ToolError():
            return after_result(attempt, details, is_error=True)
        case Postpone():
            return replace(_again(attempt, error), delay=error.seconds)
        case Pause():
            return replace(_again(attempt, error), pause=error.why)
        case McpTimeout() if from_server:
            return after_timeout(attempt)
        case McpUnavailable() if from_server:
            return _after_refusal(attempt, error)
        case McpError() if from_server and error.code != Code.INTERNAL_ERROR:
            is_unusable = error.status or error.code in (Code.INVALID_PARAMS, Code.METHOD_NOT_FOUND)
            if is_unusable and attempt.is_approved:
                return needing_approval_again(attempt, details)
            return replace(_telling_model(details, in_doubt=True), error=details)
        case McpError() if from_server:
            return unknown(attempt, details, details)
        case UnsendableResult():
            return unknown(attempt, f"{attempt.name} ran, but has no result. {error}", details)
        case _ if is_transient(error) and not attempt.has_begun:
            return ToolOutcome(CallStatus.PENDING, delay=1)
        case _ if is_transient(error) or (from_server and isinstance(error, McpInterrupted)):
            if not attempt.may_repeat or attempt.failures >= MAX_INTERRUPTIONS:
                return unknown(attempt, "The call was interrupted.", details)
            asked = error.retry_after if isinstance(error, McpInterrupted) else None
            delay = min(failures.back_off(attempt.failures - 3, asked), LONGEST_WAIT)
            return replace(interrupted(attempt, details), delay=delay, is_failure=True)
    return unknown(attempt, f"{attempt.name} failed with {type(error).__name__}.", details)


def after_host_error(attempt: Attempt, error: BaseException) -> ToolOutcome:
    """A middleware, an approval rule or one of the agent's settings has raised."""
    is_expected = isinstance(error, ToolError | Pause | Postpone) or is_transient(error)
    if not attempt.returned:
        return after_error(attempt, error) if is_expected else halting(attempt, error)
    # The tool's result is kept, to pass the middleware again. The tool does not run again.
    kept = ToolOutcome(CallStatus.PENDING, settlement=attempt.returned)
    if attempt.has_begun:
        kept = replace(kept, in_doubt=attempt.is_remote and attempt.returned["isError"])
    if isinstance(error, Pause):
        return replace(kept, pause=error.why)
    if isinstance(error, Postpone) or is_transient(error):
        return replace(kept, delay=error.seconds if isinstance(error, Postpone) else 1)
    return replace(kept, halt=failures.reason_for(error), error=failures.describe(error))


def after_timeout(attempt: Attempt) -> ToolOutcome:
    what = f"The call timed out after {attempt.policy.timeout:g} s."
    return unknown(attempt, what, what)


def unknown(attempt: Attempt, what: str, details: str | None = None) -> ToolOutcome:
    """Nobody knows whether the call took effect, and it does not run again unasked."""
    policy = attempt.policy
    lost_writes = not (attempt.is_remote or policy.read_only)
    if attempt.asks_person:
        outcome = ToolOutcome(CallStatus.INTERRUPTED, in_doubt=True)
    elif policy.read_only:
        outcome = _telling_model(what, in_doubt=False)
    else:
        told = f"{what} {OUTCOME_UNKNOWN}"
        if lost_writes:
            except_commits = "" if policy.atomic else ", except any that it had committed itself"
            told += f" Its changes to the app's database were undone{except_commits}."
        outcome = _telling_model(told, in_doubt=True)
    return replace(outcome, error=details, lost_writes=lost_writes)


def interrupted(attempt: Attempt, why: str) -> ToolOutcome:
    """The call is pending again. If the tool had begun, its next claim applies `if_interrupted`."""
    if not attempt.has_begun:
        return ToolOutcome(CallStatus.PENDING)
    return ToolOutcome(CallStatus.PENDING, error=why, in_doubt=True)


def halting(attempt: Attempt, error: BaseException) -> ToolOutcome:
    why = failures.describe(error)
    return replace(interrupted(attempt, why), halt=failures.reason_for(error), error=why)


def without_subject() -> ToolOutcome:
    return ToolOutcome(
        CallStatus.PENDING, halt=Reason.SUBJECT_DELETED, error=failures.SUBJECT_IS_GONE
    )


def needing_approval_again(attempt: Attempt, why: str, arguments: str | None = None) -> ToolOutcome:
    """An approved call that cannot run as it was approved goes back to a person."""
    error = f"It cannot run as it was approved. {why}"
    if attempt.was_in_doubt:
        return ToolOutcome(CallStatus.INTERRUPTED, error=error, lost_writes=not attempt.is_remote)
    return ToolOutcome(CallStatus.AWAITING_APPROVAL, error=error, arguments=arguments)


def deferring(attempt: Attempt, timeout: float | None) -> ToolOutcome:
    return ToolOutcome(CallStatus.DEFERRED, timeout=timeout, asks_person=attempt.asks_person)


def delegating(delegation: Delegation, depth: int) -> ToolOutcome:
    if depth >= DEEPEST_CHILD:
        told = f"Agents are nested {DEEPEST_CHILD} deep already. Do this task yourself."
        return _telling_model(told, in_doubt=False)
    return ToolOutcome(CallStatus.DELEGATED, delegation=delegation, in_doubt=False)


def _after_refusal(attempt: Attempt, error: McpUnavailable) -> ToolOutcome:
    """The server surely did not act on the request."""
    if attempt.failures < attempt.max_retries:
        delay = min(failures.back_off(attempt.failures, error.retry_after), LONGEST_WAIT)
        return ToolOutcome(CallStatus.PENDING, delay=delay, is_failure=True)
    if attempt.is_approved:
        return needing_approval_again(attempt, str(error))
    told = "The tool's server cannot be reached."
    told += f" {OUTCOME_UNKNOWN}" if attempt.was_in_doubt else ""
    # In doubt, since it may repeat an earlier call whose outcome this one has not made known.
    return replace(_telling_model(told, in_doubt=True), error=str(error))


def _again(attempt: Attempt, error: Pause | Postpone) -> ToolOutcome:
    """A tool that itself asks to run later says that doing so is harmless."""
    if error is attempt.tool_error:
        return ToolOutcome(CallStatus.PENDING)
    return interrupted(attempt, str(error))


def _telling_model(text: str, *, in_doubt: bool) -> ToolOutcome:
    return ToolOutcome(CallStatus.PENDING, settlement=error_result(text), in_doubt=in_doubt)
