from tests.release import api


def test_the_public_api_is_the_pinned_one():
    """To add to it, run `python -m tests.release.api`. Nothing may leave it, or change."""
    assert api.describe() == api.PINNED.read_text()
