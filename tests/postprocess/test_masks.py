import cv2
import numpy as np
import pytest

from tests.postprocess.outputs import read_images
from triton_letterbox import postprocess
from triton_letterbox.core import geometry
from triton_letterbox.core.settings import Settings
from triton_letterbox.postprocess import masks

WIDTH, HEIGHT = CANVAS = 96, 64
WHOLE = -20, -20, WIDTH + 20, HEIGHT + 20


def segment(xp, logits, boxes, size, **settings):
    """One image's results when box i has the mask `logits[i]`, and the image's placement."""
    placement = geometry.Geometry(Settings(width=WIDTH, height=HEIGHT, **settings)).place(*size)
    count = len(boxes)
    rows = np.column_stack([boxes, np.linspace(0.9, 0.5, count), range(count), np.eye(count)])
    outputs = {"output0": np.float32([rows]), "output1": np.float32([logits])}
    sources = postprocess.Sources(*geometry.shift_scale_size([placement]))
    (found,) = read_images(xp, "yolo_segment", outputs, CANVAS, sources, max_detections=count)
    return found, placement


def enlarged(logits, at):
    """The logits at the source's size, by two plain resizes. NaN marks what the canvas lacks."""
    step = np.gcd.reduce([4, at.left, at.top, at.width, at.height])
    grid = cv2.resize(logits, (WIDTH // step, HEIGHT // step))
    rows = (at.top // step + np.arange(at.height // step)).clip(0, len(grid) - 1)
    columns = (at.left // step + np.arange(at.width // step)).clip(0, grid.shape[1] - 1)
    source = cv2.resize(grid[np.ix_(rows, columns)], (at.source_width, at.source_height))
    x = at.left + (np.arange(at.source_width) + 0.5) * at.scale_x
    y = at.top + (np.arange(at.source_height) + 0.5) * at.scale_y
    source[(y < 0) | (y >= HEIGHT)] = source[:, (x < 0) | (x >= WIDTH)] = np.nan
    return source


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"anchor": "top_left"},
        {"enlarge": False},
        {"fit": "stretch"},
        {"fit": "squash", "crop_fraction": 0.8},
        {"fit": "crop", "crop_fraction": 0.875},
        {"fit": "crop", "anchor": "top_left"},
        {"fit": "crop", "anchor": "centre_floor"},
    ],
    ids=str,
)
def test_masks_equal_the_enlarged_logits_inside_their_boxes(xp, settings):
    random, compared = np.random.default_rng(0), 0
    sizes = (96, 64), (96, 60), (96, 57), (301, 333), (480, 200), (23, 17), (1, 1), (500, 3)
    for size in sizes:
        logits = random.normal(size=(8, HEIGHT // 4, WIDTH // 4)).astype(np.float32)
        corners = np.sort(random.uniform(-10, np.add(CANVAS, 10), (7, 2, 2)), axis=1)
        found, at = segment(xp, logits, [WHOLE, *corners.reshape(-1, 4)], size, **settings)
        assert found.masks.shape == (len(found.boxes), size[1], size[0])
        y, x = np.indices(size[::-1])
        for mask, (x1, y1, x2, y2), index in zip(
            found.masks, found.boxes, found.classes, strict=True
        ):
            values = enlarged(logits[index], at)
            expected = (values > 0) & (x >= x1) & (x < x2) & (y >= y1) & (y < y2)
            assert mask.any()
            assert (abs(values[mask != expected]) < 1e-4).all()
            compared += 1
        assert 0 in found.classes or not (enlarged(logits[0], at) > 0).any()
    assert compared > 30


@pytest.mark.parametrize("size", [(96, 64), (96, 62), (96, 61), (192, 128)], ids=str)
def test_a_logit_of_exactly_zero_is_background(xp, size):
    logits = np.random.default_rng(0).integers(-1, 2, (1, HEIGHT // 4, WIDTH // 4))
    found, at = segment(xp, logits, [WHOLE], size)
    assert np.array_equal(found.masks[0], enlarged(np.float32(logits[0]), at) > 0)


@pytest.mark.parametrize("value", [-1, 0, np.nan])
def test_a_detection_with_an_empty_mask_is_dropped(xp, value):
    logits = np.ones((3, HEIGHT // 4, WIDTH // 4))
    logits[1, :, :12] = value
    boxes = [(60, 0, 96, 64), (0, 0, 30, 30), (70.2, 5, 70.8, 9)]  # the last holds no pixel
    found, _ = segment(xp, logits, boxes, CANVAS)
    assert (found.classes.tolist(), found.labels, len(found.scores)) == ([0], ["0"], 1)
    assert np.asarray(found.masks).sum() == 36 * 64


def test_masks_made_in_several_parts_are_the_same(xp, monkeypatch):
    logits = np.random.default_rng(0).normal(size=(5, HEIGHT // 4, WIDTH // 4))
    at_once, _ = segment(xp, logits, [WHOLE] * 5, (200, 150))
    monkeypatch.setattr(masks, "_CELLS_AT_ONCE", 500)
    assert segment(xp, logits, [WHOLE] * 5, (200, 150))[0].masks.rle == at_once.masks.rle
