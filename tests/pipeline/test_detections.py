import numpy as np
import pytest

from tests.postprocess.outputs import CANVAS, POINTS, make, same_sources
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.selection import Selection
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.networks.interface import DetectorError
from triton_letterbox.pipeline.detections import read_results
from triton_letterbox.pipeline.detector_calls import DetectorResult

CAT, DOG = (10, 20, 50, 100, 0.5, 2), (200, 8, 248, 40, 0.875, 1)


def four_rows(kind, format=None, unmasked=None):
    """Rows 3 and 0 come from one call, and 2 from another. Row 3 is moved, and wants one box."""
    own, first = make(kind, [[CAT, DOG], [CAT, DOG]])
    settings = DetectSettings(detector="net", detector_format=format or own, keypoint_shape=POINTS)
    sources = same_sources(4, (0, 0), (1, 1), CANVAS)
    sources.shift[3] = 100, 0
    metadata = BatchMetadata(*sources, [None] * 4, [None] * 4, [None] * 4)
    selections = [Selection(0.25, 0.7, most) for most in (5, 5, 5, 1)]
    results = [
        DetectorResult([3, 0], CANVAS, unmasked, first),
        DetectorResult([2], CANVAS, None, make(kind, [[CAT]])[1]),
    ]
    return read_results(results, metadata, settings, selections, {1: "dog"})


def test_each_row_has_its_own_place_and_selection():
    found = four_rows("raw")
    assert [each.labels for each in found] == [["dog", "2"], [], ["2"], ["dog"]]
    assert found[3].boxes.tolist() == [[100, 8, 148, 40]]


@pytest.mark.parametrize(
    ("kind", "field", "shape"),
    [
        ("segment", "masks", CANVAS[::-1]),
        ("pose", "keypoints", POINTS),
        ("obb", "oriented_boxes", (5,)),
    ],
)
def test_a_row_that_was_not_seen_has_the_same_fields(kind, field, shape):
    shapes = [getattr(each, field).shape for each in four_rows(kind)]
    assert shapes == [(count, *shape) for count in (2, 0, 1, 1)]


def test_raw_outputs_are_split_by_row():
    found = four_rows("end to end", "raw")
    assert found[1].outputs == {}
    assert found[2].outputs["output0"][0].tolist() == [*CAT]


def test_fractions_are_of_what_a_mask_leaves():
    found = four_rows("detr", unmasked=np.array([CANVAS, (128, 128)]))
    np.testing.assert_allclose(found[0].boxes[0], [100, 8, 124, 40], 1e-5)


def test_another_format_is_an_error_that_names_the_detector():
    with pytest.raises(DetectorError, match=r"'net'.*looks like yolo_segment"):
        four_rows("segment", "yolo")
