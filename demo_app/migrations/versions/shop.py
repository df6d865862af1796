"""Add customers, orders and refunds"""

import sqlalchemy as sa
from alembic import op

revision = "shop"
down_revision = "solidloop_0001"


def upgrade() -> None:
    op.create_table(
        "customers",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("email", sa.String, nullable=False, unique=True),
    )
    status = sa.Enum("processing", "shipped", "delivered", "cancelled", native_enum=False)
    op.create_table(
        "orders",
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column(
            "customer_id", sa.Integer, sa.ForeignKey("customers.id"), nullable=False, index=True
        ),
        sa.Column("item", sa.String, nullable=False),
        sa.Column("total", sa.Numeric(10, 2), nullable=False),
        sa.Column("status", status, nullable=False),
        sa.Column("address", sa.String, nullable=False),
        sa.Column("due_on", sa.Date, nullable=False),
    )
    loop = sa.ForeignKey("solid_loop.loops.id", ondelete="SET NULL")
    op.create_table(
        "refunds",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column(
            "order_number", sa.Integer, sa.ForeignKey("orders.number"), nullable=False, index=True
        ),
        sa.Column("amount", sa.Numeric(10, 2), nullable=False),
        sa.Column("reason", sa.String, nullable=False),
        sa.Column("approved_by", sa.String),
        sa.Column("loop_id", sa.BigInteger, loop, index=True),
    )


def downgrade() -> None:
    for table in "refunds", "orders", "customers":
        op.drop_table(table)
