"""The test kit: scripted models, jobs run inline, and a PostgreSQL to run them on."""

from flask_solidloop.testing.job_runner import run_jobs, skip_time
from flask_solidloop.testing.launcher import LocalPostgres
from flask_solidloop.testing.playback import play_back
from flask_solidloop.testing.postgres import temporary_postgres
from flask_solidloop.testing.script import Script, UnscriptedRequest, call, script

__all__ = [
    "LocalPostgres",
    "Script",
    "UnscriptedRequest",
    "call",
    "play_back",
    "run_jobs",
    "script",
    "skip_time",
    "temporary_postgres",
]
