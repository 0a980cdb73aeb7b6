"""A large picture is resized without being turned, to the same bytes."""

from unittest import mock

import cv2
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import SIZES, noise, upright
from triton_letterbox.core.resizing import linear

TARGETS = st.tuples(st.integers(1, 700), st.integers(1, 700))


@settings(max_examples=150)
@given(SIZES, TARGETS, st.integers(1, 8), st.sampled_from([1, 3]), st.sampled_from([0, 1 << 30]))
@example((200, 120), (60, 100), 6, 3, 0)  # OpenCV has its own code for exactly half
@example((200, 120), (60, 100), 5, 1, 0)
@example((200, 120), (120, 200), 7, 3, 0)
@example((1500, 900), (300, 500), 8, 3, 0)
def test_it_equals_turning_and_then_resizing(size, target, orientation, channels, largest_copy):
    pixels = noise(*size)[..., :channels].copy()
    turned = np.ascontiguousarray(upright(pixels.repeat(3 // channels, axis=2), orientation))
    with mock.patch.object(linear, "LARGEST_TURNED_COPY", largest_copy):
        resized = linear.resize(pixels, orientation, *target)
    np.testing.assert_array_equal(resized.repeat(3 // channels, axis=2), cv2.resize(turned, target))
