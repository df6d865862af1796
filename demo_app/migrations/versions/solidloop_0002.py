"""Upgrade the Flask-SolidLoop tables"""

from flask_solidloop import upgrade_schema

revision = "solidloop_0002"
down_revision = "shop"


def upgrade() -> None:
    upgrade_schema("0002")


def downgrade() -> None:
    pass  # The tables stay, with their data.
