"""Tiles are laid out and merged as in SAHI."""

import numpy as np
import pytest

pytest.importorskip("sahi")

import shapely.affinity
from sahi import AutoDetectionModel
from sahi.postprocess import backends
from sahi.predict import POSTPROCESS_NAME_TO_CLASS, get_sliced_prediction
from sahi.prediction import ObjectPrediction
from sahi.slicing import get_slice_bboxes

from tests.postprocess.tiled import merging, part, rows, scene
from tests.reference import exports
from triton_letterbox import Detector
from triton_letterbox.core import tiles
from triton_letterbox.postprocess import merged, oriented

METHODS = {"greedy_nmm": "GREEDYNMM", "nms": "NMS"}
each_method = pytest.mark.parametrize("method", METHODS)

# Its Numba backend compares in float64, and so may differ for an overlap right at the threshold.
backends.set_postprocess_backend("numpy")


def test_the_grid_is_the_same():
    random = np.random.default_rng(0)
    for _ in range(2000):
        width, height = source = random.integers(1, 3000, 2).tolist()
        tile = random.integers(200, 1000, 2).tolist()
        overlap = float(random.choice([0, 0.1, 0.2, 0.25, 0.7, random.uniform(0, 0.9)]))
        theirs = get_slice_bboxes(height, width, tile[1], tile[0], False, overlap, overlap)
        assert [[x, y, x + w, y + h] for x, y, w, h in tiles.grid(source, tile, overlap)] == theirs


def their_rows(predictions):
    return [
        (float(each.score.value), *np.float32(each.bbox.to_xyxy()).tolist(), each.category.id)
        for each in predictions
    ]


def assert_same_merge(parts, corners, size, method, threshold, agnostic):
    predictions = [
        ObjectPrediction(
            box, class_, score=score, shift_amount=list(corner), full_shape=list(size[::-1])
        ).get_shifted_object_prediction()
        for each, corner in zip(parts, corners, strict=True)
        for score, *box, class_ in rows(each)
        if box[0] < box[2] and box[1] < box[3]  # as in its adapter for Ultralytics
    ]
    merge = POSTPROCESS_NAME_TO_CLASS[METHODS[method]](threshold, "IOS", agnostic)
    theirs = their_rows(merge(predictions)) if predictions else []
    found = merged(parts, corners, size, merging(method, threshold, agnostic), 100_000)
    # SAHI's results go by class, and ours by score alone.
    assert sorted(rows(found)) == sorted(theirs)


@each_method
@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("threshold", [0, 0.1, 0.3, 0.5, 0.7, 1])
def test_the_same_detections_merge_into_the_same_boxes(method, threshold, agnostic):
    for seed in range(50):
        assert_same_merge(*scene(seed), method, threshold, agnostic)


@each_method
def test_thousands_of_detections_merge_into_the_same_boxes(method):
    for seed in range(10):
        assert_same_merge(*scene(seed, most=600), method, 0.5, agnostic=seed % 2 == 0)


def test_oriented_boxes_overlap_as_their_polygons_do():
    """SAHI compares the upright boxes around them, so the reference here is Shapely."""

    def polygon(x, y, width, height, angle):
        upright = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return shapely.affinity.rotate(upright, angle, use_radians=True)

    random = np.random.default_rng(0)
    for _ in range(3000):
        one = random.uniform([300, 300, 2, 2, -1], [340, 340, 200, 60, 3])
        # Nearly equal rectangles, and shared sides, are where an intersection tends to go wrong.
        change = random.normal(0, [20, 20, 9, 9, 1]) * 10.0 ** random.integers(-7, 1)
        boxes = np.float32([one, one + change * (random.random(5) < 0.7)])
        boxes[:, 2:4] = boxes[:, 2:4].clip(1)
        first, second = (polygon(*each) for each in boxes.tolist())
        shared = shapely.intersection(first, second, grid_size=1e-9).area
        overlap = shared / min(first.area, second.area)
        both = part(oriented.enclosing(boxes), [0.9, 0.5], oriented_boxes=boxes)
        for threshold, count in (overlap - 1e-5, 1), (overlap + 1e-5, 2):
            if 0 < threshold <= 1:
                found = merged([both], [(0, 0)], (640, 640), merging("nms", threshold), 300)
                assert len(found.boxes) == count, (boxes.tolist(), overlap)


# The model, the tile's width and height, and the settings that are not the defaults.
# There is no run with masks, since SAHI replaces such a box with the one around its mask.
RUNS = {
    "defaults": ("yolo11n", (160, 160), {}),
    "resized, oblong tiles": ("yolo11n", (400, 250), {"tile_overlap": 0.35}),
    "tiles alone": ("yolo11n", (320, 320), {"tile_whole": False, "tile_merge_threshold": 0.3}),
    "one tile": ("yolo11n", (2000, 2000), {}),
    "tiles taller than a picture": ("yolo11n", (300, 900), {}),
    "nms": ("yolo11n", (320, 320), {"tile_merge": "nms"}),
    "end to end": ("yolo26n", (320, 320), {}),
    "key points": ("yolo11n-pose", (320, 320), {"tile_merge": "nms"}),
}


@pytest.mark.parametrize("run", RUNS)
def test_a_detector_finds_what_sliced_prediction_does(run):
    model, tile, settings = RUNS[run]
    path = exports.export(model, **({"nms": False} if model == "yolo26n" else {}))
    with Detector(path, device="cpu", tile_size=tile, max_detections=5000, **settings) as detector:
        found = detector([each.read_bytes() for each in exports.photographs()])
    adapter = AutoDetectionModel.from_pretrained(
        "ultralytics", model_path=str(path), confidence_threshold=0.25, device="cpu"
    )
    for image, photograph in enumerate(exports.photographs()):
        predictions = get_sliced_prediction(
            str(photograph),
            adapter,
            slice_width=tile[0],
            slice_height=tile[1],
            overlap_width_ratio=settings.get("tile_overlap", 0.2),
            overlap_height_ratio=settings.get("tile_overlap", 0.2),
            perform_standard_pred=settings.get("tile_whole", True),
            postprocess_type=METHODS[settings.get("tile_merge", "greedy_nmm")],
            postprocess_match_threshold=settings.get("tile_merge_threshold", 0.5),
            verbose=0,
        ).object_prediction_list
        theirs = np.array(sorted(their_rows(predictions), key=lambda row: (-row[0], row[1:])))
        assert len(found.scores[image]) == len(theirs) > 0
        assert found.classes[image].tolist() == theirs[:, 5].tolist()
        np.testing.assert_allclose(found.scores[image], theirs[:, 0], atol=1e-5)
        np.testing.assert_allclose(found.boxes[image], theirs[:, 1:5], atol=0.01)
