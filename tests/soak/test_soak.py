from tests.soak.soak import soak


def test_a_short_soak_loses_nothing(tmp_path):
    outcome = soak("redis", runs=80, faults=3, seed=2, folder=tmp_path)
    assert outcome.problems == []
    assert outcome.states["COMPLETED"] > 60
