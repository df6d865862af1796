import pytest

from tests.install.test_upgrade import release  # noqa: F401
from tests.operations.pgbouncer import pgbouncer


@pytest.fixture
def bouncer(solidloop_database):
    """The URL of the test's database, through a PgBouncer in transaction mode."""
    with pgbouncer(solidloop_database) as url:
        yield url
