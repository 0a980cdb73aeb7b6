import cv2
import numpy as np
import pytest

from tests.postprocess.outputs import read_images
from triton_letterbox import postprocess
from triton_letterbox.core import geometry
from triton_letterbox.core.settings import Settings
from triton_letterbox.postprocess import gpu_masks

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


@pytest.mark.parametrize("value", [-1, 0, np.nan, 3e38])
def test_a_detection_with_an_empty_mask_is_dropped(xp, value):
    logits = np.ones((3, HEIGHT // 4, WIDTH // 4))
    logits[1, :, :12] = value
    boxes = [(60, 0, 96, 64), (0, 0, 30, 30), (70.2, 5, 70.8, 9)]  # the last holds no pixel
    found, _ = segment(xp, logits, boxes, CANVAS)
    assert (found.classes.tolist(), found.labels, len(found.scores)) == ([0], ["0"], 1)
    assert np.asarray(found.masks).sum() == 36 * 64


def random_logits(random, cells):
    """Noise, small whole numbers that tie, a smooth blob, a full mask and an empty one."""
    noise = random.normal(size=cells)
    smooth = cv2.resize(random.normal(size=(3, 3)), cells[::-1], interpolation=cv2.INTER_CUBIC)
    return [noise, np.rint(noise), smooth, np.ones(cells), -np.ones(cells), noise - 2, noise + 2]


@pytest.mark.parametrize("cells", [(16, 24), (21, 32), (64, 96), (1, 1)], ids=str)
@pytest.mark.parametrize("settings", [{}, {"fit": "stretch"}, {"fit": "crop"}], ids=str)
def test_the_gpu_writes_the_text_that_numpy_does(cupy, cells, settings):
    random = np.random.default_rng(0)
    # The widths give a thread of the kernel no column, one, or several.
    for size in (96, 64), (1, 1), (2, 900), (900, 2), (256, 171), (257, 300), (1030, 701):
        logits = random_logits(random, cells) * 3
        some = np.sort(random.uniform(-10, np.add(CANVAS, 10), (14, 2, 2)), axis=1).reshape(-1, 4)
        some[7:, 1::2] = WHOLE[1::2]  # runs go on from one column into the next
        arguments = logits, [*[WHOLE] * 7, *some], size
        expected, _ = segment(np, *arguments, **settings)
        found, _ = segment(cupy, *arguments, **settings)
        assert 3 in expected.classes
        assert found.classes.tolist() == expected.classes.tolist()
        assert found.masks.rle == expected.masks.rle


def test_the_gpu_traces_a_source_of_more_pixels_than_32_bits_count(cupy):
    arguments = random_logits(np.random.default_rng(0), (4, 6)), [WHOLE] * 7, (3000, 1_500_000)
    expected, _ = segment(np, *arguments, fit="stretch")
    assert len(expected.masks) >= 4
    assert segment(cupy, *arguments, fit="stretch")[0].masks.rle == expected.masks.rle


@pytest.mark.parametrize(
    ("limit", "size", "count"),
    [("_SCRATCH_AT_ONCE", 25_000, 6), ("_SCRATCH_AT_ONCE", 1, 10), ("_TEXT_AT_ONCE", 1, 6)],
)
def test_masks_traced_in_pieces_are_the_same(cupy, waits, monkeypatch, limit, size, count):
    logits = np.random.default_rng(0).normal(size=(5, HEIGHT // 4, WIDTH // 4))
    expected, _ = segment(np, logits, [WHOLE] * 5, (200, 150))
    monkeypatch.setattr(gpu_masks, limit, size)
    assert segment(cupy, logits, [WHOLE] * 5, (200, 150))[0].masks.rle == expected.masks.rle
    assert len(waits) == count


def test_a_batch_of_nothing_but_empty_masks_has_no_detections(xp):
    found, _ = segment(xp, -np.ones((2, HEIGHT // 4, WIDTH // 4)), [WHOLE] * 2, CANVAS)
    assert (found.masks.shape, len(found.boxes)) == ((0, HEIGHT, WIDTH), 0)
