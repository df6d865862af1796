import pytest

import flask_solidloop
import flask_solidloop.testing
from tests.release import api
from tests.release.internal import INTERNAL


def test_the_public_api_is_the_pinned_one():
    """To add to it, run `python -m tests.release.api`. Nothing may leave it, or change."""
    assert api.describe() == api.PINNED.read_text()


@pytest.mark.parametrize("name", INTERNAL)
def test_what_is_listed_as_internal_exists(name):
    cls = getattr(flask_solidloop, name, None) or getattr(flask_solidloop.testing, name)
    assert INTERNAL[name] <= api.members(cls).keys()
