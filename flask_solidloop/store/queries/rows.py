"""Plain copies of locked rows. The engine changes their fields, and the difference is written.

The ORM would do the same at more than twice the cost of a step.
"""

from copy import deepcopy
from dataclasses import dataclass, fields
from datetime import datetime
from decimal import Decimal
from typing import Any, ClassVar, Self
from uuid import UUID

import sqlalchemy as sa

from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.store.models import Callback, Loop, ToolCall
from flask_solidloop.store.models.base import table_of
from flask_solidloop.store.queries.batch import Batch, resolved
from flask_solidloop.store.queries.lanes import Lane, lane_of
from flask_solidloop.store.queries.queue import JobKind
from flask_solidloop.store.states import CallStatus, LoopStatus, Reason, WaitingFor

WORKER_LOST = "Its worker died, or stopped renewing the lease."


@dataclass(eq=False)
class WorkRow:
    """A loop, a tool call or a callback: a row that gets a job, and that a worker then claims."""

    table: ClassVar[sa.Table]
    job_kind: ClassVar[JobKind]

    id: int
    due_at: datetime | None
    """When its job may run."""
    job_id: UUID | None
    """Only this job counts. Any other for the same row is stale, and does nothing."""
    waits_on: str | None
    """The waitlist in which its job is parked: `waiting_for`, a space, and a key."""
    claim: UUID | None
    """The token of the step that is working on it. Only that step may commit a result."""
    lease_until: datetime | None

    def __post_init__(self) -> None:
        self.stored = dict(vars(self))
        """The fields as the database has them."""

    @classmethod
    def new(cls, **values: Any) -> Self:
        """Make a row that has no id until it is written."""
        row = cls(**dict.fromkeys(cls.__match_args__))  # type: ignore[arg-type]
        vars(row).update(values)
        return row

    @classmethod
    def columns(cls) -> list[sa.Column[Any]]:
        return [cls.table.c[field.name] for field in fields(cls)]

    def changes(self) -> dict[str, Any]:
        current = vars(self)
        return {name: current[name] for name, was in self.stored.items() if current[name] != was}

    def write(self, batch: Batch, changes: dict[str, Any]) -> None:
        """Add its `changes` to the batch. Call `mark_stored` once that has been sent."""
        if self.id:
            batch.update(self.table, self.id, changes)
        else:
            self.id = changes["id"] = batch.insert(self.table, changes)

    def mark_stored(self, changes: dict[str, Any]) -> None:
        for name, value in changes.items():
            self.stored[name] = vars(self)[name] = resolved(value)

    @property
    def deaths(self) -> int:
        """How many workers have died while running its step."""
        raise NotImplementedError

    @property
    def waitlist_kind(self) -> WaitingFor | None:
        return WaitingFor(self.waits_on.partition(" ")[0]) if self.waits_on else None

    def unclaim(self) -> None:
        self.claim = self.lease_until = None


@dataclass(eq=False)
class LoopRow(WorkRow):
    """The columns of a loop that the engine works with. Its claim is that of a model turn."""

    table = table_of(Loop)
    job_kind = JobKind.TURN

    agent: str
    first_agent: str | None
    next_agent: str | None
    """The agent that takes the loop over once its open calls have their results."""
    tenant: str | None
    priority: int
    subject_type: str | None
    subject_id: str | None
    subject_gone: bool
    """Its subject was deleted. A row that has the same key now is another one."""
    ancestors: list[int]
    """The root first, the parent last."""
    trace_parent: str | None
    revision: int
    """Grows with every change to the loop, its messages or its calls."""
    updated_at: datetime

    status: LoopStatus
    waiting_for: WaitingFor | None
    reason: Reason | None
    error: str | None
    frozen: bool
    finished_at: datetime | None

    # What decides the next step. It is kept here so that the lock alone reads all of it.
    needs_turn: bool
    """The history ends in something that the model has not answered."""
    open_calls: int
    message_due_at: datetime | None
    """When the first pending message may be delivered."""
    not_before: datetime | None
    """The end of a back-off."""
    outage_since: datetime | None
    """When the turn at hand first waited for a provider."""
    unknown_since: datetime | None
    """When a worker first found that it does not know the agent."""

    has_unknown_outcomes: bool
    """Of a root: its family may have closed calls that are `in_doubt`."""

    next_position: int
    draft_id: int | None
    """The hidden message that the claimed turn is writing."""
    answer_id: int | None
    owes_output: bool
    """`on_output` has yet to run for that answer."""
    stopped_position: int
    """The `next_position` of its last stop. What is before it asks for no turn."""
    hid_in_revision: int
    """The last revision that took messages out of the history, which otherwise only grows."""
    checkpoint_id: int | None
    history_from: int
    """The first position that the checkpoint does not stand for."""
    initialized_at: datetime | None
    """When the system prompt, the sessions or the tools last changed. `None`: read them again."""
    last_request_id: int | None
    """The event that the next request is logged as a difference from."""
    quirks: list[str]
    """What refusals have shown about this loop's providers: see `llm/quirks.py`."""

    recent_steps: int
    """Since the last user message or resume."""
    failures: int
    """Transient faults of the turn at hand."""
    reclaims: int
    """How often the turn at hand was lost with its worker or its commit."""
    invalid_answers: int
    """Answers in a row that did not fit the output type."""

    steps: int
    model_seconds: float
    tool_seconds: float
    tokens_prompt: int
    tokens_completion: int
    tokens_cached: int
    tokens_cache_write: int
    cost: Decimal | None
    unpriced: bool
    """Some turn had no known cost, so the sum has none."""

    # What a budget is held against: this loop and its descendants.
    spent_tokens: int
    spent_cost: Decimal
    spent_seconds: float
    budget: dict[str, Any] | None
    """The parts that `resume` has set, in place of the agent's."""

    @property
    def deaths(self) -> int:
        return self.reclaims

    @property
    def lane(self) -> Lane:
        return lane_of(self.priority, self.tenant, self.agent)

    @property
    def root_id(self) -> int:
        return self.ancestors[0] if self.ancestors else self.id


@dataclass(eq=False)
class CallRow(WorkRow):
    table = table_of(ToolCall)
    job_kind = JobKind.TOOL_CALL

    loop_id: int
    message_id: int
    position: int
    call_id: str
    name: str
    raw_arguments: str
    edited_arguments: dict[str, Any] | None
    filled_arguments: str | None
    """The JSON that is or was up for approval: the edit or the model's, with defaults filled in."""
    idempotency_key: UUID
    sequential: bool
    """It waits until the calls before it have their results."""
    exclusive: bool
    """It may write to the app's database, so it runs beside no other such call of its turn."""
    read_only: bool
    """It is known to change nothing, so a rewind may pass it."""
    has_key: bool
    """It holds the business key that its `idempotency_key` is the digest of."""
    is_answer: bool

    status: CallStatus
    attempts: int
    duration: float | None
    error: str | None
    started_at: datetime | None
    finished_at: datetime | None

    approved: bool
    decided_by: str | None
    decided_at: datetime | None
    child_id: int | None
    expires_at: datetime | None
    """When its wait for a result, an approval or an answer times out."""
    otherwise: dict[str, Any] | None
    """The MCP result that a deferred call gets at that time."""
    preview: str | None
    earlier_preview: str | None
    answered_by: str | None
    question: dict[str, Any] | None
    answers: list[Any] | None
    """To the questions that it has asked so far: see `mcp/questions.py`."""
    asks_person: bool | None
    """Whether a person hears of that timeout, and not the model. `None`: if it was approved."""
    settlement: dict[str, Any] | None
    """The MCP result that closes the call, once it has passed the tool middleware."""
    outside_result: dict[str, Any] | None
    """One from `complete` or `fail` that came while the tool ran, or too late."""

    in_doubt: bool
    """Its effect is unknown. If it is open, the next claim applies the tool's `if_interrupted`.
    If it is closed, the model's repeat of it gets its idempotency key."""
    lost_writes: bool
    """What its last attempt wrote was rolled back, so no `outside_result` may complete it."""
    failures: int
    reclaims: int
    not_before: datetime | None

    @property
    def deaths(self) -> int:
        return self.reclaims

    @property
    def arguments(self) -> dict[str, Any] | None:
        """A new copy of what the tool runs with. `None` unless that is one whole JSON object."""
        if self.filled_arguments is None and self.edited_arguments is not None:
            return deepcopy(self.edited_arguments)
        return parse_arguments(self.filled_arguments or self.raw_arguments)


@dataclass(eq=False)
class CallbackRow(WorkRow):
    table = table_of(Callback)
    job_kind = JobKind.HOOK

    loop_id: int
    hook: str
    tool_call_id: int | None
    attempts: int
    error: str | None

    @property
    def deaths(self) -> int:
        # Its attempts count exceptions too, so they make it a suspect and no more.
        return min(self.attempts, 2) if self.error == WORKER_LOST else 0
