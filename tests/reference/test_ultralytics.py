"""`Detector` gives what Ultralytics' `predict` does, on its own exports."""

import functools

import numpy as np
import pytest

pytest.importorskip("ultralytics")

import cv2
from ultralytics import YOLO

from tests.reference import exports
from tests.support import CORPUS
from triton_letterbox import Detector

CONFIDENCE = 0.15
# Each layout, and between them static, dynamic and oblong canvases.
LAYOUTS = {
    "raw, static": ("yolo11n", {"imgsz": (128, 192)}),
    "raw, dynamic": ("yolo11n", {"dynamic": True}),
    "nms, static": ("yolo11n", {"nms": True, "conf": 0.08}),
    "nms, dynamic": ("yolo11n", {"nms": True, "conf": 0.08, "dynamic": True, "batch": 2}),
    "end to end, static": ("yolo26n", {"nms": False}),
    "end to end, dynamic": ("yolo26n", {"nms": False, "dynamic": True}),
}
each_task = pytest.mark.parametrize(
    "task", ["", "-seg", "-pose", "-obb"], ids=lambda task: task[1:] or "detect"
)


@functools.cache
def files():
    """Photographs, and parts of one whose padding ends on every remainder of a mask's cell."""
    paths = [*exports.photographs(), *sorted(CORPUS.glob("photos/coco*.jpg"))[:4]]
    bus = cv2.imread(str(paths[0]))
    parts = bus[:500, :333], bus[300:771, :640], bus[400:497, 100:221], bus[200:360, 300:460]
    return [path.read_bytes() for path in paths] + [
        cv2.imencode(".png", p)[1].tobytes() for p in parts
    ]


def predictions(path, imgsz, **options):
    """`predict` takes the canvas from a static export, but for a dynamic one it must be told."""
    model, options = YOLO(path), {"device": "cpu", "verbose": False, **options}
    for file in files():
        picture = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)
        yield model.predict(picture, imgsz=imgsz, retina_masks=True, **options)[0]


def assert_same(found, image, theirs):
    boxes = theirs.boxes if theirs.obb is None else theirs.obb
    # Equal scores may come in any order there, so both sides are sorted by more than the score.
    ours = found.boxes if theirs.obb is None else found.oriented_boxes
    places = (boxes.xyxy if theirs.obb is None else boxes.xywhr).numpy()
    classes, scores = boxes.cls.int().numpy(), boxes.conf.numpy()
    assert len(found.scores[image]) == len(scores)
    order = np.lexsort((*places.round().T, classes, -scores))
    own = np.lexsort((*ours[image].round().T, found.classes[image], -found.scores[image]))
    assert found.classes[image][own].tolist() == classes[order].tolist()
    assert found.labels[image] == [theirs.names[each] for each in found.classes[image]]
    np.testing.assert_allclose(found.scores[image], scores, atol=1e-5)
    np.testing.assert_allclose(ours[image][own], places[order], atol=0.01)
    if theirs.obb is not None:
        around = boxes.xyxy.numpy().clip(0, theirs.orig_shape[::-1] * 2)
        np.testing.assert_allclose(found.boxes[image][own], around[order], atol=0.01)
    if theirs.keypoints is not None and len(scores):
        points = theirs.keypoints.data.numpy()[order]
        np.testing.assert_allclose(found.keypoints[image][own], points, atol=0.01)
    if theirs.masks is not None:
        assert found.masks[image].shape == theirs.masks.data.shape
        for mask, expected in zip(found.masks[image][own], theirs.masks.data[order], strict=True):
            # A logit within float32's rounding of 0 may fall on either side.
            assert (mask != expected.numpy()).sum() <= 2 + mask.size // 100_000


def compare(path, found, **options):
    for image, theirs in enumerate(predictions(path, 160, conf=CONFIDENCE, **options)):
        assert_same(found, image, theirs)
    assert sum(map(len, found.scores)) > len(files())


@each_task
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_equal_those_of_predict(layout, task):
    model, options = LAYOUTS[layout]
    path = exports.export(model + task, **options)
    with Detector(path, device="cpu", confidence=CONFIDENCE) as detector:
        found = detector(files())
        compare(path, found, rect=False)
        classes = np.unique(np.concatenate(found.classes))[::2].tolist()
        chosen = {"classes": classes} | ({"iou": 0.3} if layout.startswith("raw") else {})
        some = detector(files(), max_detections=7, **chosen)
        compare(path, some, rect=False, max_det=7, **chosen)
    if layout == "raw, dynamic":
        chosen = {"stride": 32, "agnostic_nms": True, "iou": 0.45}
        with Detector(path, device="cpu", confidence=CONFIDENCE, **chosen) as detector:
            compare(path, detector(files()), agnostic_nms=True, iou=0.45)


def has_twin(found, other, image, index):
    """Whether `other` has this detection too, within 0.5% of the picture's size."""
    near = max(0.005 * found.boxes[image].max(), 0.5)
    limits = {
        "classes": 0,
        "scores": 0.01,
        "boxes": near,
        "keypoints": near,
        "oriented_boxes": near,
    }
    is_twin = np.ones(len(other.scores[image]), bool)
    for name, limit in limits.items():
        if (ours := getattr(found, name)) is not None:
            apart = np.abs(getattr(other, name)[image] - ours[image][index])
            is_twin &= apart.max(axis=tuple(range(1, apart.ndim))) <= limit
    if found.masks is None:
        return is_twin.any()
    mask, others = found.masks[image][index], other.masks[image]
    return any((mask != others[n]).sum() <= 2 + 0.02 * mask.sum() for n in np.flatnonzero(is_twin))


@pytest.mark.gpu
@each_task
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gpu_finds_what_the_cpu_does(layout, task):
    """A GPU rounds convolutions to TF32, so a few detections at a threshold may come or go.

    An untrained model's masks have many logits near 0. With that rounding imitated on the CPU, 86%
    to 90% of them keep a twin.
    """
    least = 0.8 if task == "-seg" else 0.9
    model, options = LAYOUTS[layout]
    results = []
    for device in "cpu", "cuda":
        path = exports.export(model + task, **options)
        with Detector(path, device=device, confidence=CONFIDENCE) as detector:
            results.append(detector(files()))
    for found, other in results, results[::-1]:
        places = [(n, index) for n, each in enumerate(found.scores) for index in range(len(each))]
        twins = sum(has_twin(found, other, *place) for place in places)
        assert twins > least * len(places) > len(files())


@pytest.mark.parametrize("dynamic", [False, True])
def test_classes_equal_those_of_predict(dynamic):
    path = exports.export("yolo11n-cls", 96, dynamic=dynamic)
    with Detector(path, device="cpu") as detector:
        found = detector(files())
    for image, theirs in enumerate(predictions(path, 96)):
        assert found.classes[image].tolist() == theirs.probs.top5
        assert found.labels[image] == [theirs.names[each] for each in theirs.probs.top5]
        np.testing.assert_allclose(found.scores[image], theirs.probs.top5conf, atol=1e-5)
    assert len({tuple(each) for each in found.classes}) > 1
