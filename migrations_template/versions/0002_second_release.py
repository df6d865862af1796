"""The columns and indexes of the second release. The first one's processes can run beside them."""

import time

import psycopg
import sqlalchemy as sa
from alembic.operations import Operations

revision = "0002"
down_revision = "0001"
transactional = False

# A column that is null, or has a constant default, is added without rewriting its table.
_COLUMNS = {
    "mcp_sessions": [
        "has_writes boolean NOT NULL DEFAULT false",
        "was_lost boolean NOT NULL DEFAULT false",
    ],
    "tool_calls": [
        "exclusive boolean NOT NULL DEFAULT false",
        "filled_arguments text",
        "outside_result json",
        "lost_writes boolean NOT NULL DEFAULT false",
        "asks_person boolean",
    ],
    "loops": [
        "tenant text",
        "priority bigint NOT NULL DEFAULT 0",
        "has_unknown_outcomes boolean NOT NULL DEFAULT false",
        "subject_gone boolean NOT NULL DEFAULT false",
    ],
    "messages": [
        "output json",
        "citations json",
        "provider_calls json",
        "is_estimate boolean NOT NULL DEFAULT false",
    ],
    "workers": ["server_started_at timestamptz", "is_dead boolean NOT NULL DEFAULT false"],
}
_INDEXES = [
    "tool_calls_in_doubt ON solid_loop.tool_calls (loop_id) WHERE in_doubt",
    "loops_by_tenant ON solid_loop.loops (tenant, id) WHERE tenant IS NOT NULL",
]


def upgrade(op: Operations) -> None:
    connection = op.get_bind()
    for table, columns in _COLUMNS.items():
        additions = ", ".join(f"ADD COLUMN IF NOT EXISTS {column}" for column in columns)
        _alter(connection, f"ALTER TABLE solid_loop.{table} {additions}")
    for index in _INDEXES:
        connection.exec_driver_sql(f"CREATE INDEX CONCURRENTLY IF NOT EXISTS {index}")


def _alter(connection: sa.Connection, statement: str) -> None:
    """Asks for the table's lock briefly, and again: every query queues behind one that waits."""
    while True:
        try:
            connection.exec_driver_sql(f"SET LOCAL lock_timeout = '200ms'; {statement}")
            return
        except sa.exc.OperationalError as error:
            if not isinstance(error.orig, psycopg.errors.LockNotAvailable):
                raise
            time.sleep(0.5)
