import numpy as np
import pytest

from triton_letterbox.core import tiles


@pytest.mark.parametrize(
    ("side", "overlap", "starts"),
    [
        pytest.param(1, 0.2, [0], id="one pixel"),
        pytest.param(640, 0.2, [0], id="one tile"),
        pytest.param(641, 0.2, [0, 1], id="one pixel more"),
        pytest.param(1152, 0.2, [0, 512], id="whole steps"),
        pytest.param(1500, 0.2, [0, 512, 860], id="the last slides back"),
        pytest.param(1281, 0, [0, 640, 641], id="no overlap"),
        pytest.param(1280, 0.0031, [0, 639, 640], id="the overlap is truncated"),
        pytest.param(650, 0.99, [0, 7, 10], id="the most overlap"),
    ],
)
def test_tiles_along_one_side(side, overlap, starts):
    length = min(side, 640)
    assert tiles.grid((side, 9), (640, 20), overlap) == [(each, 0, length, 9) for each in starts]
    assert tiles.grid((9, side), (20, 640), overlap) == [(0, each, 9, length) for each in starts]


def test_tiles_go_row_by_row():
    corners = [each[:2] for each in tiles.grid((20, 10), (10, 5), 0)]
    assert corners == [(0, 0), (10, 0), (0, 5), (10, 5)]


def test_different_whole_tiles_cover_every_pixel():
    random = np.random.default_rng(0)
    for _ in range(200):
        source, tile = random.integers(1, 80, 2).tolist(), random.integers(1, 40, 2).tolist()
        overlap = random.uniform(0, 0.99)
        grid = tiles.grid(source, tile, overlap)
        covered = np.zeros(source, bool)
        for left, top, width, height in grid:
            inside = covered[left : left + width, top : top + height]
            assert inside.shape == (width, height) == tuple(np.minimum(source, tile))
            inside[:] = True
        assert covered.all()
        assert len(set(grid)) == len(grid) == tiles.count(source, tile, overlap)


def test_only_more_than_max_tiles_is_too_large():
    assert tiles.too_many((4000, 3000), (640, 640), 0.2, 48) is None
    error = tiles.too_many((4000, 3000), (640, 640), 0.2, 47)
    assert error.code == "too_large"
    assert "4000 x 3000 needs 48 tiles of 640 x 640, and max_tiles is 47" in str(error)


def test_tiles_are_counted_without_making_them():
    assert tiles.count((2**31, 2**31), (1, 1), 0.99) == 2**62
