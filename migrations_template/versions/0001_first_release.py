"""The tables of the first release, and the queue's unless the host has them already."""

from pathlib import Path

from alembic.operations import Operations
from dramatiq_postgres import schema as queue_schema

revision = "0001"
down_revision = None


def upgrade(op: Operations) -> None:
    connection = op.get_bind()
    connection.exec_driver_sql(Path(__file__).with_suffix(".sql").read_text(encoding="utf-8"))
    queue_schema.init(connection.connection.cursor())
