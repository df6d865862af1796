"""The test kit: scripted models, jobs run inline, and a PostgreSQL to run them on."""

from flask_solidloop.testing.launcher import LocalPostgres
from flask_solidloop.testing.postgres import temporary_postgres

__all__ = ["LocalPostgres", "temporary_postgres"]
