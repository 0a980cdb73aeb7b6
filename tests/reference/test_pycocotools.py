"""`Masks` holds the very RLE that pycocotools writes."""

import numpy as np
import pytest

from tests.core.test_masks import packed
from triton_letterbox.core.masks import Masks

coco = pytest.importorskip("pycocotools.mask")


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (33, 1), (48, 64), (1500, 2000)], ids=str)
def test_the_rle_is_the_same_in_both_directions(shape):
    random = np.random.default_rng(0)
    changes = random.random((6, *shape)) < np.reshape([0, 0, 1e-6, 1e-4, 0.02, 0.5], (6, 1, 1))
    changes[1, 0, 0] = True
    in_columns = np.logical_xor.accumulate(changes.transpose(0, 2, 1).reshape(6, -1), axis=1)
    array = in_columns.reshape(6, *shape[::-1]).transpose(0, 2, 1)
    theirs = [
        each["counts"]
        for each in coco.encode(np.asfortranarray(np.uint8(array).transpose(1, 2, 0)))
    ]
    assert packed(array).rle == [each.decode() for each in theirs]
    assert np.array_equal(Masks(theirs, *shape), array)
    assert np.array_equal(coco.decode(packed(array).coco()).transpose(2, 0, 1), array)
