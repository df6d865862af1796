import pytest

from tests.admin.visitor import STAFF, Visitor


@pytest.fixture
def admin(site):
    site.solidloop.admin_auth(lambda request: STAFF)
    return Visitor(site)
