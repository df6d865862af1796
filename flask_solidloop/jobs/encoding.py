"""Writes a job as a Dramatiq message, and reads it back."""

import json
from typing import Any
from uuid import UUID

import dramatiq

from flask_solidloop.store.queries import queue
from flask_solidloop.store.queries.batch import Batch
from flask_solidloop.store.queries.queue import Job, JobKind, Placement


def enqueue(batch: Batch, job: Job, placement: Placement) -> None:
    message: dramatiq.Message[None] = dramatiq.Message(
        queue_name=job.kind.queue.value,
        actor_name=job.kind.value,
        args=(str(job.id), job.loop_id),  # `queue.enqueue` appends the row's id.
        kwargs={},
        options={"lane": placement.lane},
        message_id=str(job.id),
    )
    # Not `message.encode()`: Dramatiq's encoder is global, and the host may have replaced it.
    queue.enqueue(batch, job, json.dumps(message.asdict()), placement)


def job_of(actor_name: str, *args: Any) -> Job:
    job_id, loop_id, row_id = args
    return Job(UUID(job_id), JobKind(actor_name), loop_id, row_id)
