"""Upgrade the Flask-SolidLoop tables"""

from flask_solidloop import upgrade_schema

revision = "solidloop_0001"
down_revision = None


def upgrade() -> None:
    upgrade_schema("0001")


def downgrade() -> None:
    pass  # The tables stay, with their data.
