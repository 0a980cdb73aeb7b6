"""What the previews of `run` show."""

import numpy as np
import pytest

from triton_letterbox.cli.job.drawing import Decoded, draw
from triton_letterbox.core.masks import Masks, encode
from triton_letterbox.core.results import Found


def drawn(size_wh, boxes, labels=None, scale=1, **more):
    """Return a black picture with these boxes, all of one class."""
    count = len(boxes)
    scores, classes = np.full(count, 0.5, np.float32), np.zeros(count, np.int32)
    found = Found(np.float32(boxes), scores, classes, labels or ["car"] * count, **more)
    black = np.zeros((*size_wh[::-1], 3), np.uint8)
    picture = np.asarray(draw(Decoded(black, (scale, scale)), found))
    assert not black.any()  # the crops come from the same pixels
    return picture


def test_a_small_box_in_a_large_picture_gets_a_thin_line_and_a_small_caption():
    small, large = [100, 100, 124, 124], [1000, 300, 2000, 900]
    painted = drawn((4000, 1000), [small, large]).any(axis=2)
    assert not painted[103:122, 103:122].any() and painted[112, 100]
    assert np.count_nonzero(painted[:300, :900].any(axis=1)) < 50
    assert np.count_nonzero(painted[600, 900:1100]) == 10


def test_no_caption_covers_a_better_one():
    box = [40, 60, 160, 140]
    alone = drawn((200, 200), [box])
    crowded = drawn((200, 200), [box] * 6, ["car", *["another thing"] * 5])
    np.testing.assert_array_equal(crowded[:58], alone[:58])
    assert crowded[145:].any() and not alone[145:].any()


@pytest.mark.parametrize(("label", "is_shown"), [("limousine", True), ("", False)])
def test_the_second_models_class_has_a_line_of_its_own(label, is_shown):
    boxes, second = [[40, 60, 160, 140]], {"second_labels": [label], "second_scores": np.ones(1)}
    pictures = drawn((200, 200), boxes), drawn((200, 200), boxes, **second)
    without, with_it = (each.any(axis=(1, 2)).argmax() for each in pictures)
    assert (with_it < without - 8) == is_shown


@pytest.mark.parametrize("scale", [1, 0.5])
def test_masks_are_tinted_once_where_they_overlap(scale):
    def columns(first, last):
        return encode(np.array([first, last]) * 200, 400 * 200)

    masks = Masks([columns(100, 200), columns(150, 300)], 200, 400)
    boxes, size = [[100, 0, 200, 200], [150, 0, 300, 200]], (int(400 * scale), int(200 * scale))
    row = drawn(size, boxes, scale=scale, masks=masks)[size[1] // 2, :, 0]
    assert [row[int(x * scale)] for x in (80, 125, 175, 250, 320)] == [0, 128, 128, 128, 0]
