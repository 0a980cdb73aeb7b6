"""What each kind of detector would put out for given detections."""

import numpy as np

from triton_letterbox import postprocess

CANVAS = (256, 128)
CLASSES, QUERIES = 3, 20
GRID = np.array(
    [(x, y, s) for s in (8, 16, 32) for y in range(CANVAS[1] // s) for x in range(CANVAS[0] // s)]
)


def read(xp, format, outputs, canvas=CANVAS, confidence=0.25, iou=0.5, max_detections=10):
    moved = {name: xp.asarray(array.view()) for name, array in outputs.items()}
    if xp is np:
        for array in moved.values():
            array.flags.writeable = False
    return postprocess.read(
        format, moved, canvas, confidence=confidence, iou=iou, max_detections=max_detections
    )


def rows_of(found, image=0):
    """x1 y1 x2 y2 score class, the form in which the factories take detections."""
    columns = found.boxes[image], found.scores[image], found.classes[image]
    return np.column_stack(columns)[: found.count[image]]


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
}


def make(kind, images, dtype=np.float32):
    format, factory = KINDS[kind]
    return format, {
        name: array.astype(dtype if array.dtype.kind == "f" else array.dtype, order="C")
        for name, array in factory(images).items()
    }
