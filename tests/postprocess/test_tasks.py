"""Key points, oriented boxes, classes and faces."""

import numpy as np
import pytest

from tests.postprocess.outputs import CANVAS, GRID, counts, make, read, same_sources
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.postprocess import oriented

CAT = 10, 20, 50, 100, 0.5, 2


@pytest.mark.parametrize("kind", ["pose", "final pose"])
def test_key_points_are_mapped_and_clipped_and_keep_their_confidence(xp, kind):
    found = read(xp, *make(kind, [[CAT], []]), sources=same_sources(2, (0, 8), (0.5, 2), (512, 56)))
    assert found.keypoints[0].tolist() == [[[60, 16, 0.75], [512, 0, 0.125]]]
    assert found.keypoints[1].shape == (0, 2, 3)


def test_key_points_may_have_no_confidence(xp):
    found = read(xp, *make("pose", [[CAT]]), keypoint_shape=(3, 2))
    assert found.keypoints[0].tolist() == [[[30, 40], [0.75, 128], [0, 0.125]]]


def turned(xp, boxes, classes=0, **options):
    """The results for these oriented boxes, the best first."""
    tensor = np.zeros((1, 7, len(GRID)), np.float32)
    tensor[0, :4], anchors = 16, np.arange(len(boxes))
    tensor[0, [0, 1, 2, 3, 6], : len(boxes)] = np.transpose(boxes)
    tensor[0, 4 + np.asarray(classes), anchors] = 0.9 - anchors / 1000
    return read(xp, "yolo_obb", {"output0": tensor}, **options)


def test_an_oriented_box_is_not_clipped_and_the_box_around_it_is(xp):
    sources = same_sources(1, (0, 10), (0.5, 0.5), (512, 216))
    found = turned(xp, [(50, 20, 50, 10, np.arctan2(4, 3))], sources=sources)
    np.testing.assert_allclose(found.oriented_boxes[0], [[100, 20, 100, 20, np.arctan2(4, 3)]])
    np.testing.assert_allclose(found.boxes[0], [[62, 0, 138, 66]], atol=1e-4)


def test_an_oriented_box_turns_with_a_stretched_picture(xp):
    sources = same_sources(1, (0, 0), (1, 0.25), (256, 512))
    boxes = [(50, 20, 40, 10, np.pi / 2), (150, 60, 50, 10, np.arctan2(3, 4) + 2 * np.pi)]
    found = turned(xp, boxes, sources=sources, fit="stretch")
    length = np.hypot(40, 120)
    expected = (
        (50, 80, 160, 10, np.pi / 2),
        (150, 240, length, 2000 / length, np.arctan(3) + 2 * np.pi),
    )
    np.testing.assert_allclose(found.oriented_boxes[0], expected, 1e-5)


def test_oriented_boxes_overlap_by_their_angles_and_classes(xp):
    crossed = [(60, 60, 80, 10, 0), (60, 60, 80, 10, np.pi / 2), (60, 60, 10, 80, np.pi / 2)]
    assert counts(turned(xp, crossed)) == [2]
    assert counts(turned(xp, crossed, classes=[0, 0, 1])) == [3]
    assert counts(turned(xp, crossed, classes=[0, 0, 1], agnostic_nms=True)) == [2]


@pytest.mark.parametrize("pairs", [1, 7, 1000])
def test_a_dropped_oriented_box_still_drops_others(xp, monkeypatch, pairs):
    monkeypatch.setattr(oriented, "_PAIRS_AT_ONCE", pairs)
    chain = [(x, 60, 30, 30, 0) for x in (*range(20, 100, 8), 200)]
    assert turned(xp, chain).oriented_boxes[0][:, 0].tolist() == [20, 200]


def test_comparing_neighbours_first_drops_the_same_oriented_boxes(monkeypatch):
    random = np.random.default_rng(0)
    objects = random.uniform((20, 20, 15, 15, 0), (230, 110, 50, 50, 3), (6, 5))
    boxes = objects.repeat(15, axis=0) + random.normal(size=(90, 5)) * (3, 3, 2, 2, 0.1)
    options = {"classes": random.integers(0, 2, 90).tolist(), "max_detections": 90}
    quick = turned(np, boxes, **options).oriented_boxes[0]
    monkeypatch.setattr(oriented, "_NEIGHBOUR_ROUNDS", 0)
    assert 6 <= len(quick) < 45
    assert np.array_equal(quick, turned(np, boxes, **options).oriented_boxes[0])


CHANCES = np.float32([[0.1, 0.05, 0.4, 0.2, 0, 0.25], [0, 1, 0, 0, 0, 0]])


def classified(xp, tensor, name="output0", **options):
    options = {"confidence": None, "max_detections": None} | options
    return read(xp, "classify", {name: np.asarray(tensor, np.float32)}, **options)


def test_a_classifier_gives_its_best_five_whatever_their_scores(xp):
    found = classified(xp, CHANCES, names={2: "cat"})
    assert [each.tolist() for each in found.classes] == [[2, 5, 3, 0, 1], [1, 0, 2, 3, 4]]
    assert np.array_equal(found.scores[0], CHANCES[0, [2, 5, 3, 0, 1]])
    assert found.labels[0] == ["cat", "5", "3", "0", "1"]
    assert found.boxes[0].shape == found.boxes[1].shape == (0, 4)


@pytest.mark.parametrize("shape", [(1, 6), (1, 6, 1, 1)], ids=str)
def test_logits_become_probabilities(xp, shape):
    found = classified(xp, np.log(CHANCES[0] + 1e-9).reshape(shape) + 200, max_detections=2)
    np.testing.assert_allclose(found.scores[0], [0.4, 0.25], 1e-4)


def test_a_selection_filters_classes_and_leaves_their_scores(xp):
    found = classified(xp, CHANCES, each=[{"classes": [0, 1, 3], "confidence": 0.08}, {}])
    assert np.array_equal(found.scores[0], np.float32([0.2, 0.1]))


@pytest.mark.parametrize(
    ("row", "name", "activation", "best"),
    [
        ([0.25, 0.75], "output", "auto", 0.75),
        ([0.25, 0.75], "logits", "auto", 0.62246),
        ([0.25, 0.75], "output", "softmax", 0.62246),
        ([0.5, 1], "output", "auto", 0.62246),
        ([0.5, 1], "logits", "none", 1),
        ([0.5] * 20 + [0.9], "output", "auto", 0.9),
        ([0.5], "output", "sigmoid", 0.62246),
    ],
)
def test_the_activation(xp, row, name, activation, best):
    found = classified(xp, [row], name, score_activation=activation)
    assert found.scores[0][0] == pytest.approx(best, 1e-4)


@pytest.mark.parametrize(
    ("row", "activation", "reason"),
    [([0.5], "auto", "score_activation"), ([3, 1], "none", "outside 0 to 1")],
)
def test_scores_that_cannot_be_told_are_refused(xp, row, activation, reason):
    with pytest.raises(ValueError, match=reason):
        classified(xp, [row], score_activation=activation)


def test_a_nan_costs_a_classifier_only_that_image(xp):
    assert counts(classified(xp, [[np.nan, 1], [3, 1]])) == [0, 2]


@pytest.mark.parametrize(
    ("format", "expected"),
    [("yolo", (0.25, 0.7, 300)), ("classify", (0, 0.7, 5)), ("SCRFD", (0.5, 0.4, 300))],
)
def test_a_format_has_its_own_defaults(format, expected):
    settings = DetectSettings(detector="any", detector_format=format)
    assert (settings.confidence, settings.iou, settings.max_detections) == expected
    assert DetectSettings(detector="any", detector_format=format, iou=0).iou == 0


def scrfd(xp, faces, strides=(8, 16, 32), per_cell=2, widths=(1, 4, 10), **options):
    """Read shuffled outputs. A face is a stride, an anchor, a score and 4 distances."""
    outputs = {}
    for stride in strides:
        anchors = CANVAS[0] * CANVAS[1] // stride**2 * per_cell
        table = np.zeros((1, anchors, 15), np.float32)
        for _, anchor, *values in (face for face in faces if face[0] == stride):
            table[0, anchor] = *values, *np.arange(-5, 5)
        for width, part in zip(widths, np.split(table, [1, 5], axis=2), strict=False):
            outputs[f"{hash((stride, width))}"] = part.copy()
    options = {"confidence": None, "iou": None} | options
    return read(xp, "scrfd", dict(sorted(outputs.items())), **options)


def test_scrfd_places_faces_from_their_anchors(xp):
    found = scrfd(xp, [(8, 2 * 35 + 1, 0.5, 1, 0.5, 2, 3), (32, 2 * 21, 0.75, 1, 1, 0.5, 1)])
    assert found.boxes[0].tolist() == [[128, 32, 176, 96], [16, 4, 40, 32]]
    assert (found.scores[0].tolist(), found.labels[0]) == ([0.75, 0.5], ["0", "0"])
    assert found.keypoints[0][1].tolist() == [[-16, -24], [0, -8], [16, 8], [32, 24], [48, 40]]


def test_scrfd_may_have_five_strides_and_no_key_points(xp):
    found = scrfd(xp, [(64, 5, 0.9, 0.5, 0.5, 1, 1)], (8, 16, 32, 64, 128), 1, (1, 4))
    assert (found.boxes[0].tolist(), found.keypoints) == ([[32, 32, 128, 128]], None)


@pytest.mark.parametrize(("scale", "expected"), [(1, 1), (0.1, 2)])
def test_scrfd_counts_the_last_pixel_of_the_source_in_an_overlap(xp, scale, expected):
    faces = [(8, 0, 0.9, 0, 0, 1, 1), (8, 1, 0.8, 0, 0, 1, 0.375)]  # 0.375, or 4 / 9 with it
    sources = same_sources(1, (0, 0), (scale, scale), np.divide(CANVAS, scale))
    assert counts(scrfd(xp, faces, sources=sources)) == [expected]


def test_scrfd_needs_its_own_canvas(xp):
    with pytest.raises(ValueError, match=r"640 x 640 has \[12800, 3200, 800\] anchors"):
        scrfd(xp, [], canvas=(640, 640))
