import subprocess
import sys

import numpy as np
import pytest

from tests.postprocess.outputs import GRID, KINDS, RAW, counts, make, read, rows_of, same_sources
from triton_letterbox import postprocess
from triton_letterbox.core.settings import DETECTOR_FORMATS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
every_kind = pytest.mark.parametrize("kind", KINDS)

CAT, DOG = (10, 20, 50, 100, 0.5, 2), (200, 8, 248, 40, 0.875, 1)
FAINT = (100, 50, 120, 60, 0.125, 0)
ROOMY = same_sources(1, (-16, -16), (1, 1), (300, 300))  # nothing is clipped


def assert_rows(found, expected, image=0, tolerance=1e-5):
    np.testing.assert_allclose(rows_of(found, image), np.reshape(expected, (-1, 6)), tolerance)


def test_every_format_is_tested():
    assert {format for format, _ in KINDS.values()} | {"classify", "scrfd"} == set(
        postprocess.FORMATS
    )
    assert tuple(postprocess.FORMATS) == DETECTOR_FORMATS


def test_importing_loads_no_codec():
    code = "import sys, triton_letterbox.postprocess; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"cv2", "cupy", "PIL", "imagecodecs", "simplejpeg"} & set(loaded)


@every_kind
@pytest.mark.parametrize("batch_size", [0, 2])
def test_nothing_found(xp, kind, batch_size):
    found = read(xp, *make(kind, [[FAINT]] * batch_size))
    assert [boxes.shape for boxes in found.boxes] == [(0, 4)] * batch_size
    assert counts(found) == [0] * batch_size


@every_kind
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-2)])
def test_boxes_come_best_first(xp, kind, dtype, tolerance):
    found = read(xp, *make(kind, [[CAT, FAINT, DOG], [], [CAT], []], dtype))
    arrays = found.boxes[0], found.scores[0], found.classes[0]
    assert all(type(array) is np.ndarray for array in arrays)
    assert [array.dtype for array in arrays] == [np.float32, np.float32, np.int32]
    for image, expected in enumerate([[DOG, CAT], [], [CAT], []]):
        assert_rows(found, expected, image, tolerance)


@every_kind
def test_boxes_are_mapped_to_the_source_and_clipped(xp, kind):
    sources = same_sources(1, (20, 4), (0.5, 2), (400, 40))
    found = read(xp, *make(kind, [[CAT]]), sources=sources, fit="stretch")
    assert_rows(found, [0, 8, 60, 40, 0.5, 2])


@every_kind
def test_each_image_has_its_own_selection(xp, kind):
    cases = [
        ({}, [DOG, CAT]),
        ({"confidence": 0.1}, [DOG, CAT, FAINT]),
        ({"confidence": 0.6}, [DOG]),
        ({"max_detections": 1}, [DOG]),
        ({"classes": "cat", "max_detections": 1}, [CAT]),
        ({"classes": [0, 1, 9000], "confidence": 0.1}, [DOG, FAINT]),
        ({"classes": [0]}, []),
    ]
    made = make(kind, [[CAT, FAINT, DOG]] * len(cases))
    found = read(xp, *made, each=[own for own, _ in cases], names={2: "cat", 9000: "last"})
    for image, (_, expected) in enumerate(cases):
        assert_rows(found, expected, image)
    assert found.labels[1] == ["1", "cat", "0"]


@every_kind
def test_the_limit_keeps_the_best_and_ties_keep_their_order(xp, kind):
    tied = [(x, 10, x + 8, 30, 0.5, 1) for x in range(200, 20, -10)]
    found = read(xp, *make(kind, [[*tied, DOG], tied]), max_detections=17)
    assert_rows(found, [DOG, *tied[:16]])
    assert_rows(found, tied[:17], image=1)


@every_kind
def test_a_score_must_exceed_the_confidence(xp, kind):
    made = make(kind, [[CAT]])
    score = read(xp, *made).scores[0][0]
    thresholds = np.nextafter(score, np.float32(0)), score, 1
    assert [counts(read(xp, *made, confidence=each))[0] for each in thresholds] == [1, 0, 0]
    assert read(xp, *made, confidence=0).scores[0][0] == score


def test_float16_does_not_round_the_confidence(xp):
    assert counts(read(xp, *make("raw", [[CAT]], np.float16), confidence=0.49999)) == [1]


@every_kind
def test_only_anchors_are_suppressed(xp, kind):
    expected = 1 if kind in (*RAW, "yolov5", "decoded yolox", "yolox") else 2
    assert counts(read(xp, *make(kind, [[CAT, CAT]]))) == [expected]


@every_kind
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_stay_in_and_disturb_nothing(xp, kind, bad):
    format, sound = make(kind, [[DOG, CAT]] * 3)
    for name, tensor in sound.items():
        if tensor.dtype.kind != "f" or tensor.ndim == 4:
            continue
        columns = range(tensor.shape[1 if kind in RAW else 2]) if tensor.ndim == 3 else [...]
        for column in columns:
            spoilt = tensor.copy()
            spoilt[0] = spoilt[(1, column, 0) if kind in RAW else (1, 0, column)] = bad
            found = read(xp, format, sound | {name: spoilt})
            assert all(np.isfinite(rows_of(found, image)).all() for image in range(3))
            assert counts(found)[0] == 0
            assert np.isclose(rows_of(found, 1), CAT).all(axis=1).any()
            assert_rows(found, [DOG, CAT], image=2)


@every_kind
def test_an_image_does_not_depend_on_its_batch(xp, kind):
    random = np.random.default_rng(0)
    images = []
    for count in 20, 0, 7, 13:
        corner, size = random.uniform(20, 40, (2, count, 2))
        scores, classes = random.integers(1, 9, count) / 10, random.integers(0, 3, count)
        images.append(np.column_stack([corner, corner + size, scores, classes]))
    together = read(xp, *make(kind, images))
    for index, image in enumerate(images):
        assert np.array_equal(rows_of(together, index), rows_of(read(xp, *make(kind, [image]))))


@pytest.mark.parametrize(
    ("anchor", "xyxy"),
    [
        pytest.param(33, (8, 2, 16, 18), id="second row"),
        pytest.param(511, (248, 114, 256, 130), id="last of stride 8"),
        pytest.param(512, (0, -12, 16, 20), id="first of stride 16"),
        pytest.param(671, (224, 72, 256, 136), id="last of stride 32"),
    ],
)
def test_yolox_grids(xp, anchor, xyxy):
    tensor = np.zeros((1, len(GRID), 6), np.float32)
    tensor[0, anchor] = 0.5, 0.25, 0, np.log(2), 0.8, 0.5
    assert_rows(read(xp, "yolox", {"output": tensor}, sources=ROOMY), [*np.add(xyxy, 16), 0.4, 0])


def test_an_anchor_has_one_class_and_the_first_wins_a_tie(xp):
    format, outputs = make("raw", [[CAT]])
    outputs["output0"][0, 4:, 0] = 0.4, 0.5, 0.5
    assert_rows(read(xp, format, outputs), [*CAT[:5], 1])


def test_classes_may_outnumber_the_anchors_of_a_small_canvas(xp):
    tensor = np.zeros((1, 84, 21), np.float32)
    tensor[0, :4, 3], tensor[0, 83, 3] = (16, 16, 8, 4), 0.5
    assert_rows(read(xp, "yolo", {"output0": tensor}, (32, 32)), [12, 14, 20, 18, 0.5, 79])


def test_a_query_has_one_class_under_softmax_and_several_under_sigmoid(xp):
    outputs = {
        "logits": np.log(np.float32([[[3, 4, 1]]])),
        "pred_boxes": np.float32([[[0.5, 0.5, 0.25, 0.5]]]),
    }
    xyxy = 96, 32, 160, 96
    assert_rows(read(xp, "detr", outputs), [*xyxy, 0.5, 1])
    expected = [*xyxy, 0.8, 1], [*xyxy, 0.75, 0], [*xyxy, 0.5, 2]
    assert_rows(read(xp, "detr_sigmoid", outputs), expected)


@pytest.mark.parametrize(
    ("kind", "shape"), [("yolov5", (1, 3, 16, 32, 8)), ("detr", (1, 20, 256))], ids=str
)
def test_feature_maps_are_ignored(xp, kind, shape):
    format, outputs = make(kind, [[CAT]])
    assert_rows(read(xp, format, {"features": np.ones(shape, np.float32)} | outputs), CAT)
