"""A job: a request on the queue to look at one row."""

from dataclasses import dataclass
from enum import StrEnum
from uuid import UUID

from flask_solidloop.store.queries.queue import Queue

NO_ROW = 0
"""The `row_id` of a job that only makes its loop look for new messages."""


class JobKind(StrEnum):
    """The kind of row that a job is for. The value is the name of its Dramatiq actor."""

    TURN = "solidloop_turn"
    TOOL_CALL = "solidloop_tool_call"
    HOOK = "solidloop_hook"

    @property
    def queue(self) -> Queue:
        return Queue.LLM if self is JobKind.TURN else Queue.TOOL


@dataclass(frozen=True, slots=True)
class Job:
    """It carries only ids, and counts only while its row's `job_id` names it."""

    id: UUID
    kind: JobKind
    loop_id: int
    row_id: int
