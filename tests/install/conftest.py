import pytest
import sqlalchemy as sa

from flask_solidloop.testing import temporary_postgres
from flask_solidloop.testing.postgres import temporary_database


@pytest.fixture(scope="session")
def server_url():
    with temporary_postgres() as url:
        yield url


@pytest.fixture
def empty_url(server_url):
    with temporary_database(server_url) as url:
        yield url


@pytest.fixture
def empty(empty_url):
    return sa.create_engine(empty_url, poolclass=sa.NullPool)
