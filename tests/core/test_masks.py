import pickle

import numpy as np
import pytest

from triton_letterbox.core.masks import Masks, encode, pasted

ARRAY = np.random.default_rng(0).random((4, 5, 7)) < np.reshape([0, 0.3, 0.7, 1], (4, 1, 1))


def packed(array):
    """Booleans [count, height, width] as `Masks`."""
    edges = (np.flatnonzero(np.diff(mask.T.ravel(), prepend=False)) for mask in array)
    return Masks([encode(each, array[0].size) for each in edges], *array.shape[1:])


def test_masks_act_as_an_array():
    masks = pickle.loads(pickle.dumps(packed(ARRAY)))
    assert (len(masks), masks.shape, np.asarray(masks).dtype) == (4, (4, 5, 7), bool)
    assert np.array_equal(masks, ARRAY)
    assert np.array_equal([*masks], ARRAY)
    assert np.asarray(masks, np.uint8).dtype == np.uint8
    assert np.asarray(Masks([], 5, 7)).shape == (0, 5, 7)
    with pytest.raises(IndexError):
        masks[4]


@pytest.mark.parametrize(
    "index",
    [
        -1,
        np.int32(2),
        np.s_[1:3],
        [2, 0],
        [],
        np.arange(4) > 1,
        np.s_[1, 2:, 3],
        np.s_[..., 2],
        None,
    ],
    ids=str,
)
def test_indexing_is_numpys(index):
    assert np.array_equal(packed(ARRAY)[index], ARRAY[index])


def test_some_of_the_masks_stay_packed():
    assert packed(ARRAY)[np.arange(4) > 2].coco() == [{"size": [5, 7], "counts": "0S1"}]


def test_long_runs_and_falling_lengths_survive():
    array = np.zeros((1, 3000, 2000), bool)
    array[0, 5:2990, 700], array[0, 9:11, 701], array[0, -1, -1] = True, True, True
    assert np.array_equal(packed(array), array)


@pytest.mark.parametrize("rle", ["", "0S", "0S2", "0 S1", "OT1", "o" * 20 + "0", b"5"])
def test_an_rle_that_does_not_fit_is_refused(rle):
    with pytest.raises(ValueError, match="7 x 5 pixels"):
        Masks([rle], 5, 7)[0]


def test_pasting_gives_the_rle_of_the_pasted_array():
    random = np.random.default_rng(0)
    for _ in range(500):
        height, width = random.integers(1, 7, 2)
        left, top, right, bottom = random.choice([0, 0, 1, 40], 4)
        mask = random.random((height, width)) < random.choice([0, 0.3, 0.9, 1])
        whole = np.pad(mask, ((top, bottom), (left, right)))
        (rle,) = packed(mask[None]).rle
        moved = pasted(rle, (width, height), (left, top), whole.shape[::-1])
        assert [moved] == packed(whole[None]).rle


@pytest.mark.parametrize("corner", [(-1, 0), (0, -1), (4, 0), (0, 6)], ids=str)
def test_a_mask_is_not_pasted_over_an_edge(corner):
    with pytest.raises(ValueError, match="does not fit in one of 10 x 10"):
        pasted("0S1", (7, 5), corner, (10, 10))
