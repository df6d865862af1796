"""Keeps the host's `flask db migrate` from dropping our tables and the queue's."""

from functools import cache

from alembic.autogenerate import comparators
from alembic.autogenerate.api import AutogenContext
from alembic.operations.ops import DropTableOp, MigrateOperation, ModifyTableOps, UpgradeOps
from alembic.util import DispatchPriority, PriorityDispatchResult

from flask_solidloop.store.migrations import VERSION_TABLE
from flask_solidloop.store.models import SCHEMA, metadata

HIDDEN = {
    SCHEMA: {VERSION_TABLE, *(table.name for table in metadata.tables.values())},
    "dramatiq": {"queue", "result", "worker"},
}


@cache
def hide_from_autogenerate() -> None:
    """Registers with Alembic, once in a process, so that the host's env.py needs no edit."""
    comparators.dispatch_for("schema", priority=DispatchPriority.FIRST)(_skip_schemas)
    comparators.dispatch_for("schema", priority=DispatchPriority.LAST)(_spare_tables)


def _skip_schemas(
    context: AutogenContext, _changes: UpgradeOps, schemas: set[str | None]
) -> PriorityDispatchResult:
    """For `include_schemas=True`. A schema in which the host declares tables is still compared."""
    schemas -= HIDDEN.keys() - {table.schema for table in context.sorted_tables}
    return PriorityDispatchResult.CONTINUE


def _spare_tables(
    context: AutogenContext, changes: UpgradeOps, _schemas: set[str | None]
) -> PriorityDispatchResult:
    """For a schema that was compared after all, as it is when the host's role has its name."""
    default = context.inspector.default_schema_name or ""
    declared = {(table.schema or default, table.name) for table in context.sorted_tables}

    def is_ours(change: MigrateOperation) -> bool:
        if not isinstance(change, DropTableOp | ModifyTableOps):
            return False
        schema, name = change.schema or default, change.table_name
        return name in HIDDEN.get(schema, ()) and (schema, name) not in declared

    changes.ops[:] = [change for change in changes.ops if not is_ours(change)]
    return PriorityDispatchResult.CONTINUE
