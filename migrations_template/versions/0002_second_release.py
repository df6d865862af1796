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
    _add_ledger(connection)


def _add_ledger(connection: sa.Connection) -> None:
    """Creates `charges`, and fills it from the messages. A fork's copies have no tokens or cost."""
    connection.exec_driver_sql("""
        CREATE TABLE IF NOT EXISTS solid_loop.charges (
            message_id bigint NOT NULL,
            number bigint NOT NULL,
            tenant text,
            agent text NOT NULL,
            model text,
            is_estimate boolean NOT NULL DEFAULT false,
            created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
            tokens_prompt bigint NOT NULL DEFAULT '0',
            tokens_completion bigint NOT NULL DEFAULT '0',
            tokens_cached bigint NOT NULL DEFAULT '0',
            tokens_cache_write bigint NOT NULL DEFAULT '0',
            cost numeric,
            CONSTRAINT charges_pkey PRIMARY KEY (message_id, number));
        CREATE INDEX IF NOT EXISTS charges_by_time ON solid_loop.charges (created_at);
        CREATE INDEX IF NOT EXISTS charges_by_tenant ON solid_loop.charges (tenant, created_at)
            WHERE tenant IS NOT NULL""")
    amounts = "tokens_prompt, tokens_completion, tokens_cached, tokens_cache_write, cost"
    is_charged = "({0}.tokens_prompt + {0}.tokens_completion > 0 OR {0}.cost IS NOT NULL)"
    copy = f"""
        INSERT INTO solid_loop.charges (message_id, number, tenant, agent, model, is_estimate,
            created_at, {amounts})
        SELECT m.id, 0, l.tenant, l.agent, m.model, m.is_estimate,
            {{time}}, m.{amounts.replace(", ", ", m.")}
        FROM solid_loop.messages m JOIN solid_loop.loops l ON l.id = m.loop_id
        WHERE {{which}} ON CONFLICT DO NOTHING"""

    # The first release's workers write no charges, so a trigger does, with the rights of the
    # table's owner. Later workers write theirs before it fires. A later revision can drop it.
    connection.exec_driver_sql(f"""
        CREATE OR REPLACE FUNCTION solid_loop.charge_message() RETURNS trigger
        LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$ BEGIN
            IF NOT EXISTS (SELECT FROM solid_loop.charges WHERE message_id = NEW.id) THEN
                {copy.format(time="clock_timestamp()", which="m.id = NEW.id")};
            END IF;
            RETURN NULL;
        END $$""")
    _alter(
        connection,
        f"""CREATE OR REPLACE TRIGGER charge_message AFTER UPDATE OF cost ON solid_loop.messages
        FOR EACH ROW WHEN {is_charged.format("NEW")}
        EXECUTE FUNCTION solid_loop.charge_message()""",
    )

    # The first release stored no tokens for a reply that came without them: it is unpriced.
    is_uncounted = "l.unpriced AND m.status = 'completed' AND m.duration IS NOT NULL"
    wanted = f"m.role = 'assistant' AND ({is_charged.format('m')} OR {is_uncounted})"
    next_id = sa.text("SELECT min(id) FROM solid_loop.messages WHERE id >= :start")
    start, batch = 0, 10_000
    while (start := connection.scalar(next_id, {"start": start})) is not None:
        which = f"m.id >= {start} AND m.id < {start + batch} AND {wanted}"
        connection.exec_driver_sql(copy.format(time="m.created_at", which=which))
        start += batch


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
