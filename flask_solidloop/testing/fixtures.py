"""pytest fixtures. Load them with `pytest_plugins = ["flask_solidloop.testing.fixtures"]`."""

from collections.abc import Iterator

import pytest
import sqlalchemy as sa

from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing.postgres import temporary_database, temporary_postgres


@pytest.fixture(scope="session")
def solidloop_postgres() -> Iterator[str]:
    """The URL of the database that each test gets a copy of. It has Flask-SolidLoop's tables."""
    with temporary_postgres() as url:
        upgrade(sa.create_engine(url, poolclass=sa.NullPool))
        yield url


@pytest.fixture
def solidloop_database(solidloop_postgres: str) -> Iterator[str]:
    """The URL of this test's own database. Commits in it are real, and nothing is left after."""
    template = sa.make_url(solidloop_postgres).database
    with temporary_database(solidloop_postgres, template=str(template)) as url:
        yield url
