"""Everything that can follow a model turn, and the one function that applies it."""

from dataclasses import dataclass, field, replace
from typing import TypeAlias

from flask_solidloop.content import storable
from flask_solidloop.engine.state import answers, call_transitions, rewind, transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.steps.turn.draft import Draft
from flask_solidloop.llm.chat import Call, Reply, is_paused
from flask_solidloop.llm.responses_switch import is_switch_quirk
from flask_solidloop.store.queries import messages
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.queries.sessions import SessionRow
from flask_solidloop.store.states import MessageStatus, Reason, Role, WaitingFor


@dataclass(frozen=True, slots=True)
class Replied:
    """The reply enters the history. It is the final answer unless it has calls or a correction."""

    reply: Reply = field(repr=False)
    sequential_tool_calls: bool | None = None
    output: object = field(default=None, repr=False)
    """The stored form of an answer that fits the agent's `output_type`."""
    correction: str | None = field(default=None, repr=False)
    """What the model is told of an answer that does not."""
    is_last_try: bool = False
    """The loop fails with that correction."""
    passed_check: bool | None = None
    """Whether `check_output` has passed it. `None` if the agent has no such check."""


@dataclass(frozen=True, slots=True)
class Held:
    """The answer stays hidden until a person, who reads `preview`, has decided on it."""

    reply: Reply = field(repr=False)
    output: object = field(repr=False)
    preview: str = field(repr=False)
    timeout: float | None


@dataclass(frozen=True, slots=True)
class Replaced:
    """The model's answer is kept for the admin alone, and `text` is the answer."""

    text: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class InputRefused:
    """The user's message leaves the history, and is answered with `text` and no request."""

    message_id: int
    text: str = field(repr=False)
    fails_loop: bool
    """The agent has an `output_type`, which the text does not fit."""


@dataclass(frozen=True, slots=True)
class Summarised:
    """The reply becomes a checkpoint, which stands for the history before position `cut`."""

    reply: Reply = field(repr=False)
    cut: int
    quirks: list[str]


@dataclass(frozen=True, slots=True)
class Retry:
    """The turn is asked again after `delay` seconds. A field that is `None` stays as it was."""

    why: str
    delay: float = 0
    failures: int | None = None
    """The count of failed requests, which also chooses the provider."""
    reclaims: int | None = None
    quirks: list[str] | None = None


@dataclass(frozen=True, slots=True)
class Waitlisted:
    """The turn is asked again once its limit or provider wakes it, or after `seconds`."""

    why: str
    waitlist: str
    seconds: float
    failures: int | None = None


@dataclass(frozen=True, slots=True)
class Paused:
    reason: Reason
    why: str
    ancestor_id: int | None = None
    """A loop whose budget has run out. It pauses too, so that one `resume` continues both."""


@dataclass(frozen=True, slots=True)
class Failed:
    reason: Reason
    why: str
    quirks: list[str] | None = None


@dataclass(frozen=True, slots=True)
class HandedBack:
    """The worker shuts down, and another asks the turn again."""


Checked: TypeAlias = Held | Replaced | InputRefused
NoReply: TypeAlias = Retry | Waitlisted | Paused | Failed | HandedBack
TurnOutcome: TypeAlias = Replied | Summarised | Checked | NoReply


def apply_outcome(
    change: Change,
    loop: LoopRow,
    outcome: TurnOutcome,
    draft: Draft,
    sessions: list[SessionRow],
) -> None:
    """`sessions` have the tools that the model was offered."""
    if isinstance(outcome, Summarised | Retry | Failed) and outcome.quirks is not None:
        loop.quirks = outcome.quirks
        change.runtime.shared_quirks |= set(filter(is_switch_quirk, outcome.quirks))
    if isinstance(outcome, Replied | Summarised | Held | Replaced):
        loop.outage_since = None
    match outcome:
        case Replied():
            _add_reply(change, loop, outcome, draft, sessions)
        case Held(reply, output, preview, timeout):
            draft.complete(change, loop, reply, hidden=True, output=output, passed_check=False)
            _count_step(loop)
            call_transitions.hold_answer(change, loop, draft.id, preview, timeout)
        case Replaced(text):
            draft.fail(change, loop, "check_output refused this answer.")
            _count_step(loop)
            _add_own_answer(change, loop, text)
        case InputRefused():
            _refuse_input(change, loop, outcome, draft)
        case Summarised(reply, cut):
            draft.complete(change, loop, reply, hidden=True, is_checkpoint=True)
            loop.checkpoint_id, loop.history_from, loop.initialized_at = draft.id, cut, None
        case Retry(why, delay, failures, reclaims):
            draft.fail(change, loop, why)
            loop.not_before = change.after(delay)
            loop.failures = loop.failures if failures is None else failures
            loop.reclaims = loop.reclaims if reclaims is None else reclaims
        case Waitlisted(why, waitlist, seconds, failures):
            draft.fail(change, loop, why)
            change.add_to_waitlist(loop, waitlist, seconds)
            loop.failures = loop.failures if failures is None else failures
            if loop.waitlist_kind is WaitingFor.PROVIDER:
                loop.outage_since = loop.outage_since or change.now
        case Paused(reason, why, ancestor_id):
            draft.fail(change, loop, why)
            for each in change.loops[ancestor_id or loop.id], loop:
                if each.status.is_live:
                    transitions.pause(change, each, reason, why)
        case Failed(reason, why):
            draft.fail(change, loop, why)
            transitions.fail(change, loop, reason, why)
        case HandedBack():
            transitions.abandon_turn(change, loop, "Its worker shut down.")


def _add_reply(
    change: Change, loop: LoopRow, outcome: Replied, draft: Draft, sessions: list[SessionRow]
) -> None:
    reply, sequential = outcome.reply, outcome.sequential_tool_calls
    draft.complete(change, loop, reply, output=outcome.output, passed_check=outcome.passed_check)
    change.new_messages.append((loop, draft.id))
    _count_step(loop)
    loop.needs_turn = bool(reply.tool_calls) or is_paused(reply)
    calls = map(_storable, reply.tool_calls)
    call_transitions.add_calls(change, loop, draft.id, calls, sequential, sessions)

    if correction := outcome.correction:
        loop.invalid_answers += 1
        answers.ask_to_revise(change, loop, correction)
        if outcome.is_last_try:
            transitions.fail(change, loop, Reason.INVALID_OUTPUT, correction)
    elif not loop.needs_turn:
        answers.make_final(change, loop, draft.id)


def _count_step(loop: LoopRow) -> None:
    loop.steps += 1
    loop.recent_steps += 1
    loop.needs_turn, loop.failures, loop.reclaims = False, 0, 0


def _refuse_input(change: Change, loop: LoopRow, refused: InputRefused, draft: Draft) -> None:
    why = f"check_input refused a message: {refused.text}"
    draft.fail(change, loop, why)
    hidden = {"hidden": True, "hidden_in_revision": rewind.note_hiding(loop)}
    failed = {"status": MessageStatus.FAILED, "error": transitions.error_text(why)}
    messages.update(change.writes, refused.message_id, **hidden, **failed)
    # The model still owes an answer to what else has come, unless that was stopped.
    last = messages.last_in_prompt(change.connection, loop.id)
    loop.needs_turn = bool(last and not last.is_answer and last.position >= loop.stopped_position)
    if refused.fails_loop:
        transitions.fail(change, loop, Reason.REFUSED, why)
    else:
        _add_own_answer(change, loop, refused.text, messages.REFUSAL)


def _add_own_answer(change: Change, loop: LoopRow, text: str, *marks: str) -> None:
    meta, position = dict.fromkeys(["generated", *marks], True), transitions.take_position(loop)
    message_id = messages.append(change.writes, loop.id, position, Role.ASSISTANT, text, meta=meta)
    change.new_messages.append((loop, message_id))
    answers.make_final(change, loop, message_id)


def _storable(call: Call) -> Call:
    """A middleware may have made the call, so it has not been through a dialect's checks."""
    name = storable(call.name[:500])
    return replace(call, id=storable(call.id), name=name, arguments=storable(call.arguments))
