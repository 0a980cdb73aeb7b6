import tracemalloc

import numpy as np
import pytest

from tests.core.test_masks import packed
from tests.postprocess.tiled import merging, part, rows, scene
from triton_letterbox.core import tiles
from triton_letterbox.core.masks import Masks, encode
from triton_letterbox.postprocess import duplicates, merged, oriented

METHODS = "greedy_nmm", "nms"
SIZE = 1000, 1000

# The boxes of one part, best first, and what is left of them under each method.
CASES = {
    "nothing": ([], [], []),
    "empty boxes": ([[5, 5, 5, 9], [5, 9, 9, 5], [np.nan, 0, 9, 9]], [], []),
    "touching": ([[0, 0, 4, 4], [4, 0, 8, 4]],) * 3,
    "under the threshold": ([[0, 0, 4, 4], [2.25, 0, 9, 4]],) * 3,
    "at the threshold": ([[0, 0, 4, 4], [2, 0, 9, 4]], [[0, 0, 9, 4]], [[0, 0, 4, 4]]),
    "small inside large": ([[4, 4, 5, 5], [0, 0, 90, 90]], [[0, 0, 90, 90]], [[4, 4, 5, 5]]),
    "a claimed box claims nothing": (
        [[0, 0, 4, 4], [2, 0, 6, 4], [4, 0, 8, 4]],
        [[0, 0, 6, 4], [4, 0, 8, 4]],
        [[0, 0, 4, 4], [4, 0, 8, 4]],
    ),
    "the better box claims first": (
        [[0, 0, 4, 4], [4, 0, 8, 4], [2, 0, 8, 4]],
        [[0, 0, 8, 4], [4, 0, 8, 4]],
        [[0, 0, 4, 4], [4, 0, 8, 4]],
    ),
    "lost in the second test": (
        [[0, 0, 2, 2], [0, 0, 20, 2], [0, 0, 2, 20]],
        [[0, 0, 20, 2]],
        [[0, 0, 2, 2]],
    ),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", CASES)
def test_duplicates_are_joined_or_dropped(case, method):
    boxes, *expected = CASES[case]
    only = part(boxes, np.linspace(0.9, 0.5, len(boxes)))
    found = merged([only], [(0, 0)], SIZE, merging(method), 300)
    assert found.boxes.tolist() == expected[METHODS.index(method)]
    assert (found.boxes.shape[1], found.boxes.dtype, found.classes.dtype) == (4, "f4", "i4")
    assert found.masks is found.keypoints is found.oriented_boxes is None


def test_an_object_across_an_edge_comes_back_once():
    parts = [part([[500, 10, 640, 50]], [0.5]), part([[0, 10, 200, 50]], [0.75])]
    found = merged(parts, [(0, 100), (512, 100)], SIZE, merging(), 300)
    assert rows(found) == [(0.75, 500, 110, 712, 150, 0)]


@pytest.mark.parametrize(
    ("method", "agnostic", "scores", "classes"),
    [
        ("greedy_nmm", False, [0.5, 0.9], [7, 3]),
        ("greedy_nmm", True, [0.5, 0.9], [7]),
        ("greedy_nmm", True, [0.9, 0.5], [3]),
        ("greedy_nmm", True, [0.5, 0.5], [7]),
        ("nms", True, [0.5, 0.5], [3]),
    ],
)
def test_the_label_follows_the_class(method, agnostic, scores, classes):
    parts = [part([[0, 0, 9, 9]], scores[:1], [3]), part([[0, 0, 9, 9]], scores[1:], [7])]
    found = merged(parts, [(0, 0), (1, 0)], SIZE, merging(method, agnostic=agnostic), 300)
    assert found.classes.tolist() == classes
    assert found.labels == [f"class {each}" for each in classes]


@pytest.mark.parametrize("ignored", [False, True])
def test_any_part_may_have_ignored_the_iou(ignored):
    parts = [part([], []), part([], [], ignored_iou=ignored)]
    assert merged(parts, [(0, 0), (9, 0)], SIZE, merging(), 300).ignored_iou is ignored


def ios(one, other):
    sides = (np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0)
    return sides.prod() / min((one[2:] - one[:2]).prod(), (other[2:] - other[:2]).prod())


def one_by_one(parts, corners, method, threshold, agnostic):
    """The rows of the merged results, from comparing each box with every kept one."""
    everything = [
        (score, np.add(box, corner * 2), class_)
        for each, corner in zip(parts, corners, strict=True)
        for score, *box, class_ in rows(each)
        if box[0] < box[2] and box[1] < box[3]
    ]
    kept = []
    for score, box, class_ in sorted(everything, key=lambda row: (-row[0], *np.float32(row[1]))):
        for each in kept:
            rivals = agnostic or each["class"] == class_
            if rivals and ios(each["first"], np.float32(box)) >= np.float32(threshold):
                if method == "greedy_nmm" and ios(each["box"], box) >= threshold:
                    both = np.stack([each["box"], box])
                    each["box"] = np.hstack([both.min(0)[:2], both.max(0)[2:]])
                    each["class"] = class_ if score == each["score"] else each["class"]
                break
        else:
            kept.append({"score": score, "first": np.float32(box), "box": box, "class": class_})
    return [(each["score"], *np.float32(each["box"]).tolist(), each["class"]) for each in kept]


@pytest.fixture(params=["at once", "in pieces"])
def _pieces(request, monkeypatch):
    """Makes a few boxes take the path of very many."""
    if request.param == "in pieces":
        monkeypatch.setattr(duplicates, "_FEW_BOXES", 4)
        monkeypatch.setattr(duplicates, "_PAIRS_AT_ONCE", 16)


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("method", METHODS)
def test_random_scenes_merge_as_they_do_one_box_at_a_time(method):
    for seed in range(60):
        parts, corners, size = scene(seed, most=12)
        rules = method, (0.5, 0.3, 0, 0.5, 1)[seed % 5], seed % 2 == 0
        expected = one_by_one(parts, corners, *rules)
        for limit in 1, 7, 1000:
            found = merged(parts, corners, size, merging(*rules), limit)
            assert rows(found) == expected[:limit], (seed, limit)


@pytest.mark.parametrize(("threshold", "limit"), [(0.5, 300), (0.5, 10_000), (0, 300)])
@pytest.mark.parametrize("method", METHODS)
def test_the_most_tiles_take_little_memory(method, threshold, limit):
    size, random = (16512, 16512), np.random.default_rng(0)
    corners = [each[:2] for each in tiles.grid(size, (640, 640), 0.2)]
    near = random.uniform(0, 600, (300, 2))
    tile = part(np.hstack([near, near + 30]), np.zeros(300))
    parts = [tile._replace(scores=random.uniform(0.3, 1, 300).astype("f4")) for _ in corners]
    parts.append(part([[0, 0, *size]] * 300, [0.25] * 300))
    tracemalloc.start()
    try:
        found = merged(parts, [*corners, (0, 0)], size, merging(method, threshold), limit)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(parts), len(found.boxes)) == (1025, limit if threshold else 1)
    assert found.boxes[0].tolist() == [0, 0, *size] or method == "nms"
    assert peak < 100e6


def test_key_points_move_with_their_box_and_keep_their_confidence():
    points = np.float32([[[1, 2, 0.5]], [[3, 4, 0.25]]])
    parts = [
        part([[0, 0, 0, 0], [100, 50, 109, 59]], [0.9, 0.5], keypoints=points),
        part([], [], keypoints=points[:0]),
        part([[0, 0, 9, 9], [20, 0, 29, 9]], [0.75, 0.6], keypoints=points),
    ]
    found = merged(parts, [(0, 0), (50, 0), (100, 50)], SIZE, merging("nms"), 300)
    assert found.keypoints.tolist() == [[[101, 52, 0.5]], [[103, 54, 0.25]]]
    assert points.tolist() == [[[1, 2, 0.5]], [[3, 4, 0.25]]]


def test_masks_are_pasted_into_the_source():
    random, size = np.random.default_rng(0), (20, 12)
    rectangles = [*tiles.grid(size, (8, 8), 0.25), (0, 0, *size)]
    parts, expected = [], {}
    for index, (left, top, width, height) in enumerate(rectangles):
        count = (index + 1) % 3 * 2
        arrays, scores = random.random((count, height, width)) < 0.7, random.random(count)
        classes = 10 * index + np.arange(count)
        parts.append(part([[0, 0, 5, 5]] * count, scores, classes, masks=packed(arrays)))
        for class_, array in zip(classes, arrays, strict=True):
            expected[class_] = np.zeros(size[::-1], bool)
            expected[class_][top : top + height, left : left + width] = array
    found = merged(parts, [each[:2] for each in rectangles], size, merging("nms"), 12)
    assert found.masks.shape == (12, 12, 20)
    assert np.array_equal(found.masks, [expected[each] for each in found.classes])


def test_a_mask_is_never_unpacked_at_the_sources_size():
    side = 1_000_000
    only = part([[0, 0, 1, 2]], [0.5], masks=packed(np.ones((1, 2, 1), bool)))
    found = merged([only], [(side - 1, 5)], (side, side), merging("nms"), 300)
    assert found.masks.rle == [encode(np.array([5, 7]) + (side - 1) * side, side * side)]


def test_no_results_still_have_the_formats_fields():
    more = {"keypoints": np.empty((0, 17, 3), "f4"), "oriented_boxes": np.empty((0, 5), "f4")}
    only = part([], [], masks=Masks([], 8, 8), **more)
    found = merged([only], [(0, 0)], (30, 20), merging("nms"), 300)
    shapes = found.masks.shape, found.keypoints.shape, found.oriented_boxes.shape
    assert shapes == ((0, 20, 30), (0, 17, 3), (0, 5))


def turned_part(boxes, scores):
    boxes = np.float32(boxes)
    return part(oriented.enclosing(boxes).clip(0, 640), scores, oriented_boxes=boxes)


@pytest.mark.parametrize(
    ("other", "threshold", "is_kept"),
    [
        pytest.param([300, 300, 200, 10, np.pi / 4], 1, False, id="the same"),
        pytest.param([300, 300, 10, 200, -np.pi / 4], 0.999, False, id="the same, turned"),
        pytest.param([310, 310, 50, 5, np.pi / 4], 1, False, id="inside"),
        pytest.param([310, 290, 200, 10, np.pi / 4], 0.01, True, id="side by side"),
        pytest.param([300, 300, 200, 10, -np.pi / 4], 0.06, True, id="a cross shares under 0.06"),
        pytest.param([300, 300, 200, 10, -np.pi / 4], 0.04, False, id="a cross shares over 0.04"),
        pytest.param([370, 370, 200, 10, np.pi / 4], 0.5, False, id="along by under a half"),
        pytest.param([372, 372, 200, 10, np.pi / 4], 0.5, True, id="along by over a half"),
        pytest.param([300, 300, 200, 0, np.pi / 4], 0.5, True, id="a line"),
    ],
)
def test_oriented_boxes_are_compared_as_they_lie(other, threshold, is_kept):
    parts = [turned_part([[400, 350, 200, 10, np.pi / 4]], [0.9]), turned_part([other], [0.5])]
    corners = [(15000, 9000), (15100, 9050)]
    found = merged(parts, corners, (20000, 10000), merging("nms", threshold), 300)
    expected = [[15400, 9350, 200, 10, np.pi / 4], np.add(other, [15100, 9050, 0, 0, 0])]
    assert np.array_equal(found.oriented_boxes, np.float32(expected[: 1 + is_kept]))
    assert np.allclose(found.boxes, oriented.enclosing(found.oriented_boxes))


@pytest.mark.usefixtures("_pieces")
def test_turning_a_whole_scene_keeps_the_same_boxes():
    random = np.random.default_rng(0)
    for angle in random.uniform(-np.pi, np.pi, 10):
        centres, sides = random.uniform(-100, 100, (150, 2)), random.uniform(5, 50, (150, 2))
        scores, (cos, sin) = random.random(150), (np.cos(angle), np.sin(angle))
        upright = part(np.hstack([centres - sides / 2, centres + sides / 2]) + 320, scores)
        centres = centres @ [[cos, sin], [-sin, cos]] + 320
        turned = turned_part(np.column_stack([centres, sides, [angle] * 150]), scores)
        kept = [merged([each], [(0, 0)], SIZE, merging("nms"), 300) for each in (upright, turned)]
        assert kept[0].scores.tolist() == kept[1].scores.tolist()
