import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_letterbox.core import geometry
from triton_letterbox.core.settings import Settings


def place(source, canvas, **settings):
    return geometry.Geometry(Settings(width=canvas[0], height=canvas[1], **settings)).place(*source)


@pytest.mark.parametrize(
    ("source", "canvas", "left_top_width_height"),
    [
        pytest.param((1920, 1080), (640, 640), (0, 140, 640, 360), id="wide"),
        pytest.param((1080, 1920), (640, 640), (140, 0, 360, 640), id="tall"),
        pytest.param((640, 427), (640, 640), (0, 106, 640, 427), id="odd padding goes below"),
        pytest.param((1280, 721), (640, 640), (0, 140, 640, 360), id="a tie goes to even"),
        pytest.param((1, 1), (640, 384), (128, 0, 384, 384), id="enlarged"),
        pytest.param((32738, 23), (640, 640), (0, 319, 640, 1), id="at least one row"),
    ],
)
def test_placement(source, canvas, left_top_width_height):
    at = place(source, canvas)
    assert (at.left, at.top, at.width, at.height) == left_top_width_height


@given(st.integers(1, 40_000), st.integers(1, 40_000), st.integers(1, 2000), st.integers(1, 2000))
def test_the_picture_is_on_the_canvas_and_maps_back_to_the_whole_source(w, h, width, height):
    at = place((w, h), (width, height))
    box = [at.left, at.top, at.left + at.width, at.top + at.height]
    assert 0 <= box[0] < box[2] <= width
    assert 0 <= box[1] < box[3] <= height
    shift, scale, size = (rows[0] for rows in geometry.shift_scale_size([at]))
    np.testing.assert_allclose(
        geometry.boxes_to_source(box, shift, scale, size), [0, 0, w, h], 1e-6
    )


def test_boxes_are_clipped_and_the_input_is_left_alone():
    boxes = np.array([[-5.0, 0, 320, 640], [10, 150, 20, 160]])
    mapped = geometry.boxes_to_source(boxes, (0, 140), (1 / 3, 1 / 3), (1920, 1080))
    assert mapped.tolist() == [[0, 0, 960, 1080], [30, 30, 60, 60]]
    assert boxes[0, 0] == -5


def test_no_boxes_and_misshapen_boxes():
    assert geometry.boxes_to_source([], (0, 0), (1, 1), (9, 9)).shape == (0, 4)
    with pytest.raises(ValueError, match=r"\[\.\.\., 4\], not \[2, 6\]"):
        geometry.boxes_to_source(np.zeros((2, 6)), (0, 0), (1, 1), (9, 9))


def test_points_map_back_as_the_corners_of_boxes_do():
    facts = (-75, -16), (0.5, 0.25), (748, 1024)  # of a crop
    points = geometry.points_to_source([[[0, 0], [224, 224]], [[-80, 300], [5, 4]]], *facts)
    assert points.tolist() == [[[150, 64], [598, 960]], [[0, 1024], [160, 80]]]
    assert geometry.points_to_source([], *facts).shape == (0, 2)
    with pytest.raises(ValueError, match=r"\[\.\.\., 2\] or \[\.\.\., 3\], not \[17, 4\]"):
        geometry.points_to_source(np.zeros((17, 4)), *facts)


def test_key_points_keep_their_confidence_and_may_stay_outside():
    facts = (-75, -16), (0.5, 0.25), (748, 1024)
    points = [[-80, 300, 0.75], [5, 4, -2000]]
    assert geometry.points_to_source(points, *facts).tolist() == [[0, 1024, 0.75], [160, 80, -2000]]
    unclipped = geometry.points_to_source(points, *facts, clip=False)
    assert unclipped.tolist() == [[-10, 1264, 0.75], [160, 80, -2000]]
    assert geometry.points_to_source(np.zeros((0, 17, 3)), *facts).shape == (0, 17, 3)


@pytest.mark.parametrize(
    ("source", "settings", "left_top_width_height"),
    [
        ((1280, 721), {"rounding": "up"}, (0, 139, 640, 361)),
        ((154, 100), {"preset": "yolox"}, (0, 0, 639, 415)),
        ((154, 100), {"preset": "scrfd"}, (0, 0, 640, 415)),
        ((800, 100), {"fit": "stretch", "enlarge": False}, (0, 270, 640, 100)),
        ((643, 640), {"fit": "crop"}, (-2, 0, 643, 640)),
        ((641, 640), {"fit": "crop"}, (0, 0, 641, 640)),
        ((700, 100), {"fit": "crop", "enlarge": False}, (-30, 270, 700, 100)),
    ],
)
def test_other_settings(source, settings, left_top_width_height):
    at = place(source, (640, 640), **settings)
    assert (at.left, at.top, at.width, at.height) == left_top_width_height
