"""Finds the jobs of one loop and its descendants, by the rows that they were rung for."""

from typing import Any

import sqlalchemy as sa

_DUE = sa.text("""
    WITH RECURSIVE family AS (
        SELECT CAST(:loop AS bigint) AS id
        UNION ALL SELECT child.id FROM solid_loop.loops child JOIN family ON parent_id = family.id)
    SELECT job_id, kind, loop_id, work.id FROM family JOIN (
        SELECT 'TURN' AS kind, id AS loop_id, id, job_id, due_at FROM solid_loop.loops
        UNION ALL SELECT 'TOOL_CALL', loop_id, id, job_id, due_at FROM solid_loop.tool_calls
        UNION ALL SELECT 'HOOK', loop_id, id, job_id, due_at FROM solid_loop.callbacks
    ) AS work ON loop_id = family.id
    WHERE due_at <= clock_timestamp() ORDER BY due_at, work.id""")


def due(connection: sa.Connection, loop_id: int) -> list[Any]:
    """For each, its id, the name of its `JobKind`, its loop and its row."""
    return list(connection.execute(_DUE, {"loop": loop_id}))
