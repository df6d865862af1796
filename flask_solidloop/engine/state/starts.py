"""The three ways in which a loop begins: started by the host, by a parent's call, or forked."""

from typing import Any

from flask_solidloop.agent import AnyAgent
from flask_solidloop.content import Content
from flask_solidloop.engine.runtime import Runtime, tracing
from flask_solidloop.engine.state import transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.store.models import Loop, Message
from flask_solidloop.store.queries import forks, loops, messages
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import LoopStatus, Reason
from flask_solidloop.store.verb_protocol import When


def require_registered(runtime: Runtime, agent: type[AnyAgent]) -> None:
    if runtime.agents.get(agent.name) is not agent:
        raise ConfigurationError(
            f"{agent.__name__} is not an agent of this app. Put @solidloop.agent above the class."
        )


def start(
    change: Change, content: Content, at: When, marks: dict[str, Any] | None = None, **columns: Any
) -> int:
    """Returns the id of the new loop, or of the one that has its key.

    `marks` are further columns of its first message.
    """
    loop = _create(change, status=LoopStatus.QUEUED, **columns)
    if loop is None:
        return _earlier_loop(change, columns)
    if at is None:
        transitions.add_user_message(change, loop, content, **marks or {})
    else:
        messages.post(change.connection, loop.id, content, None, at)
        transitions.refresh_message_due_at(change, loop)
    return loop.id


def _earlier_loop(change: Change, columns: dict[str, Any]) -> int:
    identity = {name: columns[name] for name in ("agent", "key", "subject_type", "subject_id")}
    loop_id, tenant = loops.find_by_key(change.connection, **identity)
    if identity["subject_id"] is None and tenant not in (None, columns["tenant"]):
        raise ValueError(
            f"Another tenant has a loop with the key {identity['key']!r}. Put the tenant in the "
            "key, or pass a subject."
        )
    return loop_id


def start_child(change: Change, parent: LoopRow, agent: type[AnyAgent], task: Content) -> LoopRow:
    child = change.loops[
        start(
            change,
            task,
            None,
            agent=agent.name,
            tenant=parent.tenant,
            priority=parent.priority,
            subject_type=parent.subject_type,
            subject_id=parent.subject_id,
            subject_gone=parent.subject_gone,
            parent_id=parent.id,
            ancestors=[*parent.ancestors, parent.id],
        )
    ]
    if parent.reason and parent.status is LoopStatus.PAUSED:
        transitions.pause(change, child, parent.reason, parent.error)
    return child


def fork(change: Change, source: LoopRow, last: Message) -> int:
    if not isinstance(last, Message) or last.loop_id != source.id or last.hidden:
        raise ValueError("A loop is forked at one of its own `messages`.")
    original = change.session.get_one(Loop, source.id, populate_existing=True)
    kept = ("agent", "tenant", "priority", "title", "state", "subject_type", "subject_id")
    loop = _create(
        change,
        status=LoopStatus.PAUSED,
        reason=Reason.FORKED,
        forked_from_id=source.id,
        # A child's fork is a child too: it has that principal, and is not for the subject's eyes.
        parent_id=original.parent_id,
        ancestors=source.ancestors,
        subject_gone=source.subject_gone,
        next_position=source.next_position,
        quirks=source.quirks,
        first_agent=source.first_agent,
        **{name: getattr(original, name) for name in kept},
    )
    assert loop
    assert last.position is not None
    change.loops[loop.root_id].has_unknown_outcomes = True
    end = forks.end_of_turn(change.connection, source.id, last.id, last.position)
    if last.is_withheld and end == last.position:
        end += 1  # Its correction. Without that, it would become the fork's output.
    if source.next_agent and end >= source.next_position - 1:  # Its last turn has handed over.
        loop.agent, loop.first_agent = source.next_agent, source.first_agent or source.agent
    checkpoint_id = source.checkpoint_id if source.history_from <= end else None
    copies = forks.copy_history(change.connection, source.id, loop.id, end, checkpoint_id)
    if checkpoint_id:
        loop.checkpoint_id, loop.history_from = copies[checkpoint_id], source.history_from
    if (ending := messages.last_in_prompt(change.connection, loop.id)) and ending.is_answer:
        loop.answer_id = ending.id
    loop.needs_turn = bool(ending and not ending.is_answer)
    return loop.id


def _create(change: Change, **columns: Any) -> LoopRow | None:
    created = loops.create(change.connection, **columns)
    change.add_loops(created)
    for loop, _ in created:
        tracing.begin_run(loop)
        return loop
    return None
