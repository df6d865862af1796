# ruff: noqa: F821

from flask_solidloop.config import Settings
from tests.operations.pgbouncer import UNPREPARED


def check():
    assert Settings.from_config(app.config).direct_database_uri.port == 5432
    assert app.config["SQLALCHEMY_ENGINE_OPTIONS"] == UNPREPARED
