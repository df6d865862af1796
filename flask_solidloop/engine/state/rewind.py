"""Takes messages out of a locked loop's history, and keeps them for the admin and the bill."""

from flask_solidloop.engine.state import controls, transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.errors import InvalidTransition
from flask_solidloop.store.models import Message
from flask_solidloop.store.queries import calls, messages
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import LoopStatus, Reason, Role


def rewind(change: Change, loop: LoopRow, message_id: int, force: bool) -> None:
    controls.require_not_frozen(loop)
    controls.require_awaited(change, loop)
    change.save()
    first = change.session.get_one(Message, message_id, populate_existing=True)
    if first.hidden or first.position is None:
        raise InvalidTransition(f"Message {first.id} is not in the history of loop {loop.id}.")
    acted = calls.with_effect(loop.id, first.position).limit(1)
    if not force and (name := change.connection.scalar(acted)):
        raise InvalidTransition(
            f"Loop {loop.id} has called {name} since then. The model would forget that, and might "
            "call it again. Pass force=True to rewind all the same."
        )
    start = first.position
    before = messages.last_in_prompt(change.connection, loop.id, before=start)
    if before and before.is_answer and before.is_withheld:  # It must not become the loop's output.
        start = before.position
    loop.next_agent = None  # The call that hands over is in the last turn, which is hidden.
    controls.cancel_calls(change, loop)
    transitions.abandon_turn(change, loop, "The loop was rewound during this turn.")
    for pending_id, due_at in messages.pending(change.connection, loop.id):
        if due_at <= change.now:
            messages.withdraw(change.connection, loop.id, pending_id)

    change.new_messages = [each for each in change.new_messages if each[0] is not loop]
    messages.hide_from(change.connection, loop.id, start, note_hiding(loop))
    if loop.history_from > start:  # The summary tells of what is hidden now.
        loop.checkpoint_id, loop.history_from = None, 0
    last = messages.last_in_prompt(change.connection, loop.id)
    answer_id = last.id if last and last.is_answer else None
    loop.owes_output &= answer_id == loop.answer_id
    loop.answer_id, loop.needs_turn = answer_id, bool(last and not last.is_answer)
    loop.error = None
    transitions.set_status(change, loop, LoopStatus.PAUSED, reason=Reason.REWOUND)
    transitions.refresh_message_due_at(change, loop)


def require_start_of_turn(loop_id: int, message: object) -> None:
    if not isinstance(message, Message) or message.loop_id != loop_id or message.role is Role.TOOL:
        raise ValueError("A loop is rewound to one of its own `messages` that is no tool's result.")


def note_hiding(loop: LoopRow) -> int:
    """Have workers and viewers drop what they have read. Returns the messages' new mark."""
    loop.revision += 1
    loop.hid_in_revision = loop.revision
    return loop.revision
