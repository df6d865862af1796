"""The ways in which a locked loop changes. Steps, controls and the reaper all use these."""

from decimal import Decimal

from flask_solidloop.content import Content, storable
from flask_solidloop.engine.state.change import Change
from flask_solidloop.store.queries import live, messages
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import LoopStatus, MessageStatus, Reason, Role, WaitingFor

LONGEST_ERROR = 20_000


def set_status(
    change: Change,
    loop: LoopRow,
    status: LoopStatus,
    waiting_for: WaitingFor | None = None,
    reason: Reason | None = None,
) -> None:
    if (loop.status, loop.waiting_for, loop.reason) != (status, waiting_for, reason):
        loop.status, loop.waiting_for, loop.reason = status, waiting_for, reason
        loop.finished_at = change.now if status.has_ended else None
        change.to_advance.update(loop.ancestors[-1:])  # Its parent waits for it.


def pause(change: Change, loop: LoopRow, reason: Reason, why: str | None = None) -> None:
    """Pause the loop and the children that it waits for."""
    for child in change.children(loop).values():
        if child.status.is_live:
            pause(change, child, reason, why)
    _halt(change, loop, LoopStatus.PAUSED, reason, why)


def fail(change: Change, loop: LoopRow, reason: Reason, why: str) -> None:
    _halt(change, loop, LoopStatus.FAILED, reason, why)
    if loop.message_due_at:
        refresh_message_due_at(change, loop)


def _halt(
    change: Change, loop: LoopRow, status: LoopStatus, reason: Reason, why: str | None
) -> None:
    abandon_turn(change, loop, f"The loop {status} during this turn.")
    set_status(change, loop, status, reason=reason)
    loop.error = why and error_text(why)
    change.to_advance.add(loop.id)


def reopen(change: Change, loop: LoopRow) -> None:
    """Queue a paused or ended loop. It gets new steps and retries, and reads its tools again."""
    set_status(change, loop, LoopStatus.QUEUED)
    loop.recent_steps = loop.failures = loop.reclaims = loop.invalid_answers = 0
    loop.error = loop.initialized_at = loop.not_before = None
    loop.unknown_since = loop.outage_since = None
    refresh_message_due_at(change, loop)


def mark_sessions_changed(change: Change, loop: LoopRow) -> None:
    """Make every worker read the loop's MCP sessions and tools again, and not use its cache."""
    loop.initialized_at = loop.initialized_at and change.now


def abandon_turn(change: Change, loop: LoopRow, why: str) -> None:
    """Revoke a running turn's claim. Its text so far is kept for people, never for a prompt."""
    if loop.draft_id is not None:
        fail_draft(change, loop.draft_id, why)
    end_turn(loop)


def end_turn(loop: LoopRow) -> None:
    loop.draft_id = None
    loop.unclaim()


def fail_draft(change: Change, message_id: int, why: str) -> None:
    """Mark an unfinished assistant message as failed, with the text that was streamed of it."""
    written = live.written(change.connection, message_id)
    partial = {"text": written["content"], "reasoning": written["reasoning"]}
    messages.update(change.writes, message_id, status=MessageStatus.FAILED, error=why, **partial)


def take_position(loop: LoopRow) -> int:
    """Reserve the next place in the loop's history."""
    loop.next_position += 1
    return loop.next_position - 1


def add_user_message(change: Change, loop: LoopRow, content: Content, **columns: object) -> None:
    """Adds a user message to the history at once."""
    position = take_position(loop)
    message_id = messages.append(change.writes, loop.id, position, Role.USER, content, **columns)
    change.new_messages.append((loop, message_id))
    change.to_advance.add(loop.id)
    loop.needs_turn = True


def refresh_message_due_at(change: Change, loop: LoopRow) -> None:
    """Update `message_due_at` after a message was sent or withdrawn."""
    times = [due_at for _, due_at in messages.pending(change.connection, loop.id)]
    if loop.status is LoopStatus.FAILED and loop.finished_at:
        # What was due before the failure waits for a resume. Only a later message reopens it.
        times = [due_at for due_at in times if due_at > loop.finished_at]
    loop.message_due_at = min(times, default=None)
    loop.revision += 1  # A message behind the first changes no other column.
    change.read_clock()
    change.to_advance.add(loop.id)


def message_is_due(change: Change, loop: LoopRow) -> bool:
    return loop.message_due_at is not None and loop.message_due_at <= change.now


def deliver_due(change: Change, loop: LoopRow) -> None:
    """Moves the messages whose time has come into the history. No call may be open."""
    if not message_is_due(change, loop):
        return
    loop.message_due_at = None
    for message_id, due_at in messages.pending(change.connection, loop.id):
        if due_at > change.now:
            loop.message_due_at = due_at
            break
        messages.deliver(change.writes, message_id, take_position(loop))
        change.new_messages.append((loop, message_id))
        loop.needs_turn, loop.recent_steps, loop.invalid_answers = True, 0, 0


def spend(
    change: Change, loop: LoopRow, seconds: float, tokens: int = 0, cost: Decimal = Decimal(0)
) -> None:
    """Count work against the budgets of the loop and of its ancestors."""
    for payer in change.lineage(loop):
        payer.spent_seconds += seconds
        payer.spent_tokens += tokens
        payer.spent_cost += cost


def error_text(text: str) -> str:
    """The text as an `error` column takes it, with the middle cut out of a long one."""
    if len(text) > LONGEST_ERROR:
        text = f"{text[: LONGEST_ERROR // 2]}\n[…]\n{text[-LONGEST_ERROR // 2 :]}"
    return storable(text)
