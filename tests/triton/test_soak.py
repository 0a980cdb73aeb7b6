from tests.soak import soak


def test_a_short_soak():
    outcomes, _ = soak(400)
    assert outcomes["images"] == 400
    assert outcomes["workers killed"] and outcomes["truncated"]
    assert not [outcome for outcome in outcomes if outcome.startswith("WRONG")]
