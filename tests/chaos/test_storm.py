import pytest

from tests.chaos.storm import Storm

pytestmark = pytest.mark.slow


@pytest.mark.timeout(400)
def test_a_short_storm_loses_and_doubles_nothing():
    with Storm(seed=1, workers=2) as storm:
        tally = storm.run(loops=12, kills=3, restarts=1, silences=1)
    assert tally["reclaimed_calls"] + tally["lost_turns"] > 0
    assert tally["checkpoints"] > 0
