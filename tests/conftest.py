import pytest

from tests.harness.clock import set_clock_speed
from tests.harness.model import ModelServer
from tests.harness.site import Site

pytest_plugins = ["flask_solidloop.testing.fixtures"]


@pytest.fixture(autouse=True)
def _push_request_context():
    """pytest-flask would push one context around a whole test, which hides a forgotten commit."""


@pytest.fixture
def still_clock(solidloop_database):
    """Only `skip_time` moves the clock much, however slow the machine. It must precede `site`."""
    set_clock_speed(solidloop_database, 0.001)


@pytest.fixture
def make_site(solidloop_database):
    sites = []

    def make(**config):
        sites.append(Site(solidloop_database, **config))
        return sites[-1]

    yield make
    for site in reversed(sites):
        site.close()


@pytest.fixture
def site(make_site):
    """An app, with its context pushed. What its loops stored is checked when the test ends."""
    site = make_site()
    yield site
    site.check()


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server
