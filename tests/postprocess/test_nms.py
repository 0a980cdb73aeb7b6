import numpy as np
import pytest

from tests.postprocess.outputs import counts, make, read, rows_of
from triton_letterbox.postprocess import nms


def kept(xp, detections, **options):
    found = rows_of(read(xp, *make("raw", [detections]), **options))
    return [np.isclose(detections, row).all(axis=1).argmax() for row in found]


@pytest.mark.parametrize(
    ("first", "second", "iou", "expected"),
    [
        pytest.param((0, 0, 10, 10), (0, 0, 10, 5), 0.5, [0, 1], id="at the threshold"),
        pytest.param((0, 0, 10, 10), (0, 0, 10, 5), 0.499, [0], id="over the threshold"),
        pytest.param((0, 0, 10, 10), (10, 0, 20, 10), 0, [0, 1], id="touching"),
        pytest.param((0, 0, 10, 10), (20, 20, 30, 30), 0, [0, 1], id="apart on both axes"),
        pytest.param((0, 0, 10, 10), (0, 0, 10, 10), 1, [0, 1], id="1 turns it off"),
        pytest.param((5, 5, 5, 5), (50, 50, 50, 50), 0.5, [0, 1], id="no area"),
        pytest.param((10, 10, 0, 0), (0, 0, 10, 10), 0.5, [0, 1], id="inside out"),
    ],
)
def test_two_boxes(xp, first, second, iou, expected):
    assert kept(xp, [(*first, 0.9, 0), (*second, 0.8, 0)], iou=iou) == expected


def test_a_dropped_box_drops_no_other(xp):
    assert kept(xp, [(x, 0, x + 10, 10, 0.9 - x / 100, 0) for x in (0, 3, 6)]) == [0, 2]


def test_an_overlap_is_rounded_as_by_ultralytics(xp):
    pair = [(0, 0, 10, 10, 0.9), (0, 0, 10, 5.0002, 0.8)]
    assert kept(xp, [(*box, 0) for box in pair]) == [0]
    assert kept(xp, [(*box, 2) for box in pair]) == [0, 1]


def test_only_the_best_candidates_of_each_image_compete(xp, monkeypatch):
    monkeypatch.setattr(nms, "MAX_CANDIDATES", 3)
    twin, other = (0, 0, 10, 10, 0.9, 0), (50, 50, 60, 60, 0.5, 0)
    found = read(xp, *make("raw", [[other, twin, twin, twin], [other, twin, twin]]))
    assert counts(found) == [1, 2]


def test_a_box_behind_many_duplicates_is_found(xp):
    twins, other = [(0, 0, 10, 10, 0.9, 0)] * 600, (50, 50, 60, 60, 0.5, 0)
    apart = [(x, 0, x + 1, 10, 0.9, 0) for x in range(50)]
    found = read(xp, *make("raw", [apart, [*twins, other], twins]), max_detections=2)
    assert counts(found) == [2, 2, 1]
    assert [boxes[1].tolist() for boxes in found.boxes[:2]] == [[1, 0, 2, 10], [50, 50, 60, 60]]


def test_each_image_has_its_own_iou(xp):
    pair = [(0, 0, 10, 10, 0.9, 0), (0, 0, 10, 6, 0.8, 0)]
    assert counts(read(xp, *make("raw", [pair] * 2), each=[{"iou": 0.7}, {"iou": 0.5}])) == [2, 1]


def test_an_unwanted_class_drops_no_other_and_an_anchor_has_no_second_choice(xp):
    format, outputs = make("raw", [[(0, 0, 10, 10, 0.9, 0), (0, 0, 10, 11, 0.6, 1)]])
    outputs["output0"][0, 5, 0] = 0.8
    found = read(xp, format, outputs, classes=[1], agnostic_nms=True)
    assert found.boxes[0].tolist() == [[0, 0, 10, 11]]


def one_by_one(detections, iou, is_agnostic):
    def area(x1, y1, x2, y2):
        return max(x2 - x1, 0) * max(y2 - y1, 0)

    def duplicates(a, b):
        shared = area(*map(max, a[:2], b[:2]), *map(min, a[2:4], b[2:4]))
        compete = is_agnostic or a[5] == b[5]
        return compete and shared > iou * (area(*a[:4]) + area(*b[:4]) - shared)

    survivors = []
    for box in sorted(detections, key=lambda box: -box[4]):
        if not any(duplicates(box, better) for better in survivors):
            survivors.append(box)
    return survivors


@pytest.mark.parametrize("limit", [1, 7, 300])
@pytest.mark.parametrize("iou", [0, 0.25, 0.5, 0.75])
@pytest.mark.parametrize("is_agnostic", [False, True])
def test_a_crowd_gives_what_the_definition_does(xp, iou, limit, is_agnostic):
    random = np.random.default_rng(0)
    corner, size = random.integers(0, 30, (2, 3, 200, 2))
    scores, classes = random.integers(5, 16, (3, 200)) / 16, random.integers(0, 3, (3, 200))
    images = np.dstack([corner, corner + size, scores, classes]).tolist()
    found = read(xp, *make("raw", images), iou=iou, max_detections=limit, agnostic_nms=is_agnostic)
    for index, detections in enumerate(images):
        assert rows_of(found, index).tolist() == one_by_one(detections, iou, is_agnostic)[:limit]
