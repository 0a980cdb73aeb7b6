"""What each kind of detector would put out for given detections."""

import numpy as np

from triton_letterbox import postprocess
from triton_letterbox.core.results import joined
from triton_letterbox.core.selection import selection_of
from triton_letterbox.core.settings import DetectSettings

CANVAS = (256, 128)
CLASSES, QUERIES, POINTS = 3, 20, (2, 3)
GRID = np.array(
    [(x, y, s) for s in (8, 16, 32) for y in range(CANVAS[1] // s) for x in range(CANVAS[0] // s)]
)


def read_images(xp, format, outputs, canvas=CANVAS, sources=None, each=None, names=None, **chosen):
    """Each image's `Found`. `each` has the overrides of each, and the sources are the canvas."""
    count = min((len(array) for array in outputs.values()), default=1)
    defaults = {"confidence": 0.25, "iou": 0.5, "max_detections": 10, "keypoint_shape": POINTS}
    settings = DetectSettings(detector="any", detector_format=format, **defaults | chosen)
    selections = [selection_of(settings, names or {}, own) for own in each or [{}] * count]
    sources = sources or same_sources(count, (0, 0), (1, 1), canvas)
    moved = {name: xp.asarray(array.view()) for name, array in outputs.items()}
    if xp is np:
        for array in moved.values():
            array.flags.writeable = False
    return postprocess.read(moved, canvas, sources, settings, selections, names or {})


def same_sources(count, shift, scale, size):
    rows = np.float32(shift), np.float32(scale), np.int32(size)
    return postprocess.Sources(*(np.tile(row, (count, 1)) for row in rows))


def read(*arguments, **options):
    """The results of all the images, as `Detections`."""
    found = read_images(*arguments, **options)
    return joined(found, [None] * len(found))


def counts(found):
    return [len(scores) for scores in found.scores]


def rows_of(found, image=0):
    """x1 y1 x2 y2 score class, the form in which the factories take detections."""
    return np.column_stack([found.boxes[image], found.scores[image], found.classes[image]])


def centred(xyxy):
    return np.concatenate([(xyxy[..., :2] + xyxy[..., 2:]) / 2, xyxy[..., 2:] - xyxy[..., :2]], -1)


def listing(images, background):
    """[N, K, 6]: each image's detections, then the background boxes with a score of 0."""
    rows = np.zeros((len(images), len(background), 6))
    rows[..., :4] = background
    for row, detections in zip(rows, images, strict=True):
        row[: len(detections)] = np.reshape(detections, (-1, 6))
    return rows


def on_grid(images, each=1):
    corner, stride = GRID[:, :2], GRID[:, 2:]
    rows = listing(images, np.tile(np.hstack([corner, corner + 1]) * stride, (each, 1)))
    return centred(rows[..., :4]), rows[..., 4:5], rows[..., 5:] == np.arange(CLASSES)


def on_queries(images):
    return listing(images, [(40, 30, 90, 70)] * QUERIES)


def fractions(rows):
    return centred(rows[..., :4]) / (CANVAS * 2)


def raw(images):
    cxcywh, score, hot = on_grid(images)
    return {"output0": np.dstack([cxcywh, score * hot]).transpose(0, 2, 1)}


def end_to_end(images):
    return {"output0": on_queries(images)}


def padded(images):
    return {"output0": listing(images, np.zeros((300, 4)))}


def yolov5(images, each=3):
    cxcywh, score, hot = on_grid(images, each)
    return {"output": np.dstack([cxcywh, score / 0.9375, hot * 0.9375])}


def yolox(images):
    tensor = yolov5(images, each=1)["output"]
    tensor[..., :2] = tensor[..., :2] / GRID[:, 2:] - GRID[:, :2]
    tensor[..., 2:4] = np.log(tensor[..., 2:4] / GRID[:, 2:])
    return {"output": tensor}


def chances(rows):
    return np.maximum(rows[..., 4:5] * (rows[..., 5:] == np.arange(CLASSES)), 1e-9)


def detr(images):
    rows = on_queries(images)
    logits = np.log(np.dstack([chances(rows), 1 - rows[..., 4]])) + 3
    return {"logits": logits, "pred_boxes": fractions(rows)}


def detr_sigmoid(images):
    rows = on_queries(images)
    return {"logits": -np.log(1 / chances(rows) - 1), "pred_boxes": fractions(rows)}


def rf_detr(images):
    return dict(zip(("labels", "dets"), detr_sigmoid(images).values(), strict=True))


def rtdetr(images):
    rows = on_queries(images)
    return {"labels": np.int64(rows[..., 5]), "boxes": rows[..., :4], "scores": rows[..., 4]}


def ultralytics_rtdetr(images):
    rows = on_queries(images)
    return {"output0": np.dstack([fractions(rows), rows[..., 4:]])}


def efficient_nms(images):
    """The rows after the count hold what would pass for boxes."""
    rows = on_queries(images)
    count = np.int32([len(image) for image in images]).reshape(-1, 1)
    rows[np.arange(QUERIES) >= count, 4:] = 0.99, 1
    boxes, scores, classes = rows[..., :4], rows[..., 4], np.int32(rows[..., 5])
    return {"num_dets": count, "det_boxes": boxes, "det_scores": scores, "det_classes": classes}


def mmdeploy(images):
    rows = listing(images, np.zeros((QUERIES, 4)))
    return {"dets": rows[..., :5], "labels": np.where(rows[..., 4], np.int64(rows[..., 5]), -1)}


def with_extras(factory, extras, **more):
    """A factory of a YOLO's tensor with these values after each box's own, and `more` tensors."""

    def extended(images):
        tensor, axis = factory(images)["output0"], 1 if factory is raw else 2
        for value in extras:
            tensor = np.insert(tensor, tensor.shape[axis], value, axis)
        return {"output0": tensor} | {n: np.ones((len(images), *s)) for n, s in more.items()}

    return extended


def oriented_rows(images):
    rows = on_queries(images)
    return {"output0": np.dstack([centred(rows[..., :4]), rows[..., 4:]])}


COEFFICIENTS, PROTOTYPES = (3, -0.5, 0.25, -1), (4, CANVAS[1] // 4, CANVAS[0] // 4)
KEYPOINTS = 30, 40, 0.75, 300, -5, 0.125
KINDS = {
    "raw": ("yolo", raw),
    "end to end": ("yolo", end_to_end),
    "padded": ("yolo", padded),
    "yolov5": ("yolov5", yolov5),
    "decoded yolox": ("yolov5", lambda images: yolov5(images, each=1)),
    "yolox": ("yolox", yolox),
    "detr": ("detr", detr),
    "detr_sigmoid": ("detr_sigmoid", detr_sigmoid),
    "rf-detr": ("detr_sigmoid", rf_detr),
    "rtdetr": ("rtdetr", rtdetr),
    "ultralytics_rtdetr": ("ultralytics_rtdetr", ultralytics_rtdetr),
    "efficient_nms": ("efficient_nms", efficient_nms),
    "mmdeploy": ("mmdeploy", mmdeploy),
    "segment": ("yolo_segment", with_extras(raw, COEFFICIENTS, output1=PROTOTYPES)),
    "final segment": ("yolo_segment", with_extras(padded, COEFFICIENTS, output1=PROTOTYPES)),
    "pose": ("yolo_pose", with_extras(raw, KEYPOINTS)),
    "final pose": ("yolo_pose", with_extras(padded, KEYPOINTS)),
    "obb": ("yolo_obb", with_extras(raw, [0])),
    "final obb": ("yolo_obb", with_extras(oriented_rows, [0])),
}
RAW = "raw", "segment", "pose", "obb"  # the kinds whose channels come before their anchors


def make(kind, images, dtype=np.float32):
    format, factory = KINDS[kind]
    return format, {
        name: array.astype(dtype if array.dtype.kind == "f" else array.dtype, order="C")
        for name, array in factory(images).items()
    }
