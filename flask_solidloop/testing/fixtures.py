"""pytest fixtures. Load them with `pytest_plugins = ["flask_solidloop.testing.fixtures"]`.

`script` and `run_jobs` act on your own `app` fixture. Build that on `solidloop_database`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import pytest
import sqlalchemy as sa
from flask import Flask
from flask.ctx import RequestContext

from flask_solidloop import testing
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing.postgres import temporary_database


@pytest.fixture(scope="session")
def solidloop_postgres() -> Iterator[str]:
    """The URL of the database that each test gets a copy of. It has Flask-SolidLoop's tables."""
    with testing.temporary_postgres() as url:
        upgrade(sa.create_engine(url, poolclass=sa.NullPool))
        yield url


@pytest.fixture
def solidloop_database(solidloop_postgres: str) -> Iterator[str]:
    """The URL of this test's own database. Commits in it are real, and nothing is left after."""
    template = sa.make_url(solidloop_postgres).database
    with temporary_database(solidloop_postgres, template=str(template)) as url:
        yield url


@pytest.fixture
def solidloop_app(app: Flask, monkeypatch: pytest.MonkeyPatch) -> Iterator[Flask]:
    """Your `app`, with its context pushed. None of its agents can reach a real model.

    A request with no scripted reply fails the test, and so does a reply that was never asked for.
    """
    request_context = app.request_context

    def with_fresh_g(environ: dict[str, Any]) -> RequestContext:
        # A request shares the pushed context, whose `g` would still hold the last one's user.
        vars(context.g).clear()
        return request_context(environ)

    monkeypatch.setattr(app, "request_context", with_fresh_g)
    with app.app_context() as context:
        runtime = current_runtime()
        runtime.default_transport = testing.Script
        yield app
    scripts, runtime.transports, runtime.default_transport = runtime.transports, {}, None
    runtime.engine.dispose()
    for name, scripted in scripts.items():
        if isinstance(scripted, testing.Script) and scripted.replies:
            unused = ", ".join(map(repr, scripted.replies))
            pytest.fail(f"{name} never asked for these scripted replies: {unused}", pytrace=False)


@pytest.fixture
def script(solidloop_app: Flask) -> Callable[..., testing.Script]:
    """`testing.script`, for `solidloop_app`."""
    return testing.script


@pytest.fixture
def run_jobs(solidloop_app: Flask) -> Callable[[], int]:
    """`testing.run_jobs`, for `solidloop_app`."""
    return testing.run_jobs
