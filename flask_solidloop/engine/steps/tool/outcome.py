"""The outcome of an attempt at a tool call, and the one function that applies it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from flask_solidloop.content import Content, storable_json
from flask_solidloop.delegation import Delegation
from flask_solidloop.engine.state import call_transitions, starts, transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.steps.tool.key_request import KeyRequest, apply_request
from flask_solidloop.engine.throttling.reservations import LONGEST_WAIT
from flask_solidloop.mcp.questions import Asking
from flask_solidloop.mcp.results import content_blocks, error_result, tool_result
from flask_solidloop.store.queries import messages
from flask_solidloop.store.queries.rows import CallRow
from flask_solidloop.store.states import CallStatus, Reason


@dataclass(frozen=True, slots=True)
class ToolOutcome:
    """What becomes of the call and of its loop. The fields are independent of each other."""

    status: CallStatus
    """`PENDING` means that it runs again. With a `settlement`, only the middleware does."""
    result: Content = field(default="", repr=False)
    """What the model is told, if the status closes the call."""
    settlement: dict[str, Any] | None = field(default=None, repr=False)
    """An MCP result that has yet to pass the tool middleware."""
    error: str | None = None
    """For people: a traceback, or why the call waits."""

    was_attempt: bool = True
    """False if the tool was not called, so that the claim does not count as an attempt."""
    counts_as_retry: bool = False
    """The attempt counts towards the limit of retries."""
    in_doubt: bool | None = None
    """Whether the call's effect is unknown. `None` leaves that as it was."""
    lost_writes: bool = False
    """The tool may have had database writes, and they were rolled back."""
    may_have_changed_session: bool = False
    """A remote call was cut off, so nobody saw what it did to its MCP session."""

    delay: float = 0
    """Seconds before a pending call runs."""
    waitlist: str | None = None
    """That of the limit for which a pending call waits."""
    timeout: float | None = None
    """Seconds that a parked call may wait."""
    otherwise: dict[str, Any] | None = field(default=None, repr=False)
    """The MCP result that a deferred call gets then."""
    asks_person: bool | None = None
    """Whether a person or the model is told when that time is up."""
    arguments: str | None = field(default=None, repr=False)
    """The JSON that a person is asked to approve."""
    preview: str | None = field(default=None, repr=False)
    """What that person reads."""
    asking: Asking | None = field(default=None, repr=False)
    delegation: Delegation | None = field(default=None, repr=False)
    key: KeyRequest | None = None
    """The business key that a pending call needs before it may run."""

    pause: str | None = None
    """Why a middleware pauses the loop."""
    failure: Reason | None = None
    """Why the loop fails. `error` has the details, and `resume` takes the call up again."""


def apply_outcome(change: Change, call: CallRow, outcome: ToolOutcome, seconds: float) -> None:
    loop = change.loops[call.loop_id]
    call.duration = (call.duration or 0) + seconds
    loop.tool_seconds += seconds
    transitions.spend(change, loop, seconds)
    if outcome.may_have_changed_session:
        call_transitions.note_interruption(change, call)
    call.attempts -= not outcome.was_attempt
    call.failures += outcome.counts_as_retry
    call.lost_writes = outcome.lost_writes
    if outcome.in_doubt is not None:
        call.in_doubt = outcome.in_doubt
    if outcome.error:
        call.error = transitions.error_text(outcome.error)

    if outcome.key:
        apply_request(change, call, outcome.key)
    elif not _is_superseded(outcome) or not call_transitions.use_outside_result(change, call):
        _set_status(change, call, outcome)

    if outcome.failure:
        transitions.fail(change, loop, outcome.failure, outcome.error or "")
    elif outcome.pause and loop.status.is_live:
        transitions.pause(change, loop, Reason.MIDDLEWARE, outcome.pause)


def _is_superseded(outcome: ToolOutcome) -> bool:
    """Whether a result from outside is better than this outcome, which has none of the tool's."""
    waits = outcome.status in (CallStatus.DEFERRED, CallStatus.INTERRUPTED)
    return waits or bool(outcome.in_doubt and outcome.settlement and outcome.settlement["isError"])


def _set_status(change: Change, call: CallRow, outcome: ToolOutcome) -> None:
    if outcome.delegation and outcome.delegation.to.hand_over:
        _hand_over(change, call, outcome.delegation.to.agent.name)
    elif outcome.settlement:
        result = outcome.settlement
        if call.outside_result and outcome.lost_writes:
            note = content_blocks("This result has come for it from outside:")
            result = result | {"content": result["content"] + note + call.outside_result["content"]}
        call_transitions.settle(change, call, result, after=outcome.delay)
    elif not outcome.status.is_open:
        call_transitions.close(change, call, outcome.status, outcome.result)
    elif outcome.status is CallStatus.PENDING:
        call_transitions.make_pending(change, call, after=outcome.delay)
        if outcome.waitlist:
            change.add_to_waitlist(call, outcome.waitlist, LONGEST_WAIT)
    else:
        _park(change, call, outcome)


def _park(change: Change, call: CallRow, outcome: ToolOutcome) -> None:
    loop = change.loops[call.loop_id]
    if outcome.status is CallStatus.AWAITING_APPROVAL:
        call.approved, call.decided_by, call.decided_at = False, None, None
        call.filled_arguments = outcome.arguments or call.filled_arguments
        if outcome.preview not in (None, call.preview):
            call.earlier_preview, call.preview = call.preview, outcome.preview
    if delegation := outcome.delegation:
        files = messages.attached(change.connection, loop.id) if delegation.to.attachments else []
        task: Content = [delegation.task, *files] if files else delegation.task
        call.child_id = starts.start_child(change, loop, delegation.to.agent, task).id
    call_transitions.park(change, call, outcome.status, outcome.timeout)
    call.asks_person, call.otherwise = outcome.asks_person, outcome.otherwise
    if asking := outcome.asking:
        call.question, call.answers = storable_json(asdict(asking.question)), asking.answers


def _hand_over(change: Change, call: CallRow, agent: str) -> None:
    """The turn's other calls are this agent's, so the next one takes over when they have closed."""
    loop = change.loops[call.loop_id]
    if loop.next_agent:
        result = error_result(f"The conversation goes to {loop.next_agent} already.")
    else:
        loop.next_agent = agent
        result = tool_result(f"The conversation has been handed over. You are {agent} now.")
    call_transitions.settle(change, call, result)
