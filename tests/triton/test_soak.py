import pytest

from tests.soak import soak


def test_a_short_soak():
    outcomes, _ = soak(400)
    assert outcomes["images"] == 400
    assert outcomes["workers killed"] and outcomes["truncated"]
    assert not [outcome for outcome in outcomes if outcome.startswith("WRONG")]


@pytest.mark.parametrize("target", ["views", "detector"])
def test_a_short_soak_with_tiles_and_a_second_model(target):
    outcomes, _ = soak(300, target=target)
    assert outcomes["images"] == 300
    assert outcomes["with crops"] and outcomes["truncated"] and outcomes["too_large"]
    assert not [outcome for outcome in outcomes if outcome.startswith("WRONG")]
