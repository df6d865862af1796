"""Decides the outcome of an attempt at a tool call. Nothing here reads or writes the database."""

from dataclasses import dataclass, replace
from typing import Any

from flask_solidloop.content import Content, parts_of
from flask_solidloop.delegation import Delegation
from flask_solidloop.engine.runtime import failures
from flask_solidloop.engine.state.call_transitions import OUTCOME_UNKNOWN
from flask_solidloop.engine.steps.tool.outcome import ToolOutcome
from flask_solidloop.errors import Pause, Postpone, ToolError
from flask_solidloop.mcp.protocol import Code, Json
from flask_solidloop.mcp.results import error_result
from flask_solidloop.mcp.serialization import UnsendableResult
from flask_solidloop.mcp.server_errors import (
    AuthorizationRequired,
    McpError,
    McpInterrupted,
    McpTimeout,
    McpUnavailable,
)
from flask_solidloop.mcp.tool import Policy
from flask_solidloop.store.states import CallStatus, Reason
from flask_solidloop.store.transactions import is_transient

MAX_INTERRUPTIONS = 10
DEEPEST_CHILD = 5
LONGEST_WAIT = 300


@dataclass(slots=True)
class Attempt:
    """The facts that a call's outcome depends on. Admission and the layers fill them in."""

    name: str
    policy: Policy
    is_remote: bool = False
    is_approved: bool = False
    was_in_doubt: bool = False
    """An earlier attempt was interrupted."""
    failures: int = 0
    max_retries: int = 0
    was_called: bool = False
    """The tool has been called, and may have had its effect."""
    tool_result: dict[str, Any] | None = None
    """The tool's MCP result, before middleware. The writes that go with it are safe."""
    tool_error: BaseException | None = None
    """What the tool or its server raised, as opposed to a middleware."""

    @property
    def has_failed(self) -> bool:
        """Whether the tool itself ended in an error, whatever a middleware has made of that."""
        return bool(self.tool_error or (self.tool_result and self.tool_result["isError"]))

    @property
    def may_repeat(self) -> bool:
        """Whether the call may run again, unasked, after an interruption."""
        choice = self.policy.if_interrupted
        return choice == "retry" if choice else self.policy.repeatable

    @property
    def asks_person_if_in_doubt(self) -> bool:
        """Whether a person, and not the model, hears of an outcome that stays unknown."""
        choice = self.policy.if_interrupted
        return choice == "ask" if choice in ("ask", "report") else self.is_approved


def after_result(attempt: Attempt, result: Content, is_error: bool) -> ToolOutcome:
    """The middleware has ended with this result."""
    if not is_error:
        return ToolOutcome(CallStatus.COMPLETED, result, in_doubt=False)
    note, in_doubt = None, None
    if attempt.tool_result and not attempt.tool_result.get("isError"):
        note, in_doubt = "The call itself did run, and its effects stand.", True
    elif attempt.tool_error and not isinstance(attempt.tool_error, ToolError):
        note, in_doubt = OUTCOME_UNKNOWN, True
    elif attempt.was_called:
        # Another server's error result may stand for an exception after the effect.
        in_doubt = attempt.is_remote
    elif attempt.was_in_doubt and not attempt.tool_result:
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
    from_server = attempt.was_called and attempt.is_remote
    match error:
        case ToolError() if attempt.was_called:
            return _error_for_model(details, in_doubt=False)
        case ToolError():
            return after_result(attempt, details, is_error=True)
        case Postpone():
            return replace(_run_later(attempt, error), delay=error.seconds)
        case Pause():
            return replace(_run_later(attempt, error), pause=error.why)
        case AuthorizationRequired() if from_server:
            return ToolOutcome(CallStatus.PENDING, waitlist=error.waitlist)
        case McpTimeout() if from_server:
            return after_timeout(attempt)
        case McpUnavailable() if from_server:
            return _after_refusal(attempt, error)
        case McpError() if from_server and error.code != Code.INTERNAL_ERROR:
            is_unusable = error.status or error.code in (Code.INVALID_PARAMS, Code.METHOD_NOT_FOUND)
            if is_unusable and attempt.is_approved:
                return needing_approval_again(attempt, details)
            return replace(_error_for_model(details, in_doubt=True), error=details)
        case McpError() if from_server:
            return unknown_outcome(attempt, details, details)
        case UnsendableResult():
            return unknown_outcome(
                attempt, f"{attempt.name} ran, but has no result. {error}", details
            )
        case _ if is_transient(error) and not attempt.was_called:
            return ToolOutcome(CallStatus.PENDING, delay=1)
        case _ if is_transient(error) or (from_server and isinstance(error, McpInterrupted)):
            if not attempt.may_repeat or attempt.failures >= MAX_INTERRUPTIONS:
                return unknown_outcome(attempt, "The call was interrupted.", details)
            asked = error.retry_after if isinstance(error, McpInterrupted) else None
            delay = min(failures.back_off(attempt.failures - 3, asked), LONGEST_WAIT)
            return replace(interrupted(attempt, details), delay=delay, counts_as_retry=True)
    return unknown_outcome(attempt, f"{attempt.name} failed with {type(error).__name__}.", details)


def after_host_error(attempt: Attempt, error: BaseException) -> ToolOutcome:
    """A middleware, an approval rule or one of the agent's settings has raised."""
    is_expected = isinstance(error, ToolError | Pause | Postpone) or is_transient(error)
    if not attempt.tool_result:
        return after_error(attempt, error) if is_expected else failing_loop(attempt, error)
    # The tool's result is kept, to pass the middleware again. The tool does not run again.
    kept = ToolOutcome(CallStatus.PENDING, settlement=attempt.tool_result)
    if attempt.was_called:
        kept = replace(kept, in_doubt=attempt.is_remote and attempt.tool_result["isError"])
    if isinstance(error, Pause):
        return replace(kept, pause=error.why)
    if isinstance(error, Postpone) or is_transient(error):
        return replace(kept, delay=error.seconds if isinstance(error, Postpone) else 1)
    return replace(kept, failure=failures.reason_for(error), error=failures.describe(error))


def after_invalid_call(attempt: Attempt, error: ToolError) -> ToolOutcome:
    """The call names no tool, or its arguments do not fit the tool."""
    if attempt.is_approved:
        return needing_approval_again(attempt, str(error))
    return after_error(attempt, error)


def after_timeout(attempt: Attempt) -> ToolOutcome:
    what = f"The call timed out after {attempt.policy.timeout:g} s."
    return unknown_outcome(attempt, what, what)


def unknown_outcome(attempt: Attempt, what: str, details: str | None = None) -> ToolOutcome:
    """Nobody knows whether the call took effect, and it does not run again unasked."""
    policy = attempt.policy
    lost_writes = not (attempt.is_remote or policy.read_only)
    if attempt.asks_person_if_in_doubt:
        outcome = ToolOutcome(CallStatus.INTERRUPTED, in_doubt=True)
    elif policy.read_only:
        outcome = _error_for_model(what, in_doubt=False)
    else:
        told = f"{what} {OUTCOME_UNKNOWN}"
        if lost_writes:
            except_commits = "" if policy.atomic else ", except any that it had committed itself"
            told += f" Its changes to the app's database were undone{except_commits}."
        outcome = _error_for_model(told, in_doubt=True)
    return replace(outcome, error=details, lost_writes=lost_writes)


def interrupted(attempt: Attempt, why: str) -> ToolOutcome:
    """The call is pending again. If the tool had begun, its next claim applies `if_interrupted`."""
    if not attempt.was_called:
        return ToolOutcome(CallStatus.PENDING)
    return ToolOutcome(CallStatus.PENDING, error=why, in_doubt=True)


def cut_off(attempt: Attempt, outcome: ToolOutcome) -> ToolOutcome:
    """The outcome, for a call whose thread is still waiting for the tool."""
    may_write = attempt.was_called and attempt.is_remote and not attempt.policy.read_only
    return replace(outcome, may_have_changed_session=may_write)


def failing_loop(attempt: Attempt, error: BaseException) -> ToolOutcome:
    why = failures.describe(error)
    return replace(interrupted(attempt, why), failure=failures.reason_for(error), error=why)


def without_subject() -> ToolOutcome:
    return ToolOutcome(
        CallStatus.PENDING, failure=Reason.SUBJECT_DELETED, error=failures.SUBJECT_DELETED
    )


def needing_approval_again(attempt: Attempt, why: str, arguments: str | None = None) -> ToolOutcome:
    """An approved call that cannot run as it was approved goes back to a person."""
    error = f"It cannot run as it was approved. {why}"
    if attempt.was_in_doubt:
        return ToolOutcome(CallStatus.INTERRUPTED, error=error, lost_writes=not attempt.is_remote)
    return ToolOutcome(CallStatus.AWAITING_APPROVAL, error=error, arguments=arguments)


def deferring(attempt: Attempt, timeout: float | None, otherwise: Json | None) -> ToolOutcome:
    waits = ToolOutcome(CallStatus.DEFERRED, timeout=timeout, otherwise=otherwise)
    return replace(waits, asks_person=attempt.asks_person_if_in_doubt)


def delegating(delegation: Delegation, depth: int) -> ToolOutcome:
    if depth >= DEEPEST_CHILD and not delegation.to.hand_over:
        told = f"Agents are nested {DEEPEST_CHILD} deep already. Do this task yourself."
        return _error_for_model(told, in_doubt=False)
    return ToolOutcome(CallStatus.DELEGATED, delegation=delegation, in_doubt=False)


def _after_refusal(attempt: Attempt, error: McpUnavailable) -> ToolOutcome:
    """The server surely did not act on the request."""
    if attempt.failures < attempt.max_retries:
        delay = min(failures.back_off(attempt.failures, error.retry_after), LONGEST_WAIT)
        return ToolOutcome(CallStatus.PENDING, delay=delay, counts_as_retry=True)
    if attempt.is_approved:
        return needing_approval_again(attempt, str(error))
    told = "The tool's server cannot be reached."
    told += f" {OUTCOME_UNKNOWN}" if attempt.was_in_doubt else ""
    # In doubt, since it may repeat an earlier call whose outcome this one has not made known.
    return replace(_error_for_model(told, in_doubt=True), error=str(error))


def _run_later(attempt: Attempt, error: Pause | Postpone) -> ToolOutcome:
    """A tool that itself asks to run later says that doing so is harmless."""
    if error is attempt.tool_error:
        return ToolOutcome(CallStatus.PENDING)
    return interrupted(attempt, str(error))


def _error_for_model(text: str, *, in_doubt: bool) -> ToolOutcome:
    return ToolOutcome(CallStatus.PENDING, settlement=error_result(text), in_doubt=in_doubt)
