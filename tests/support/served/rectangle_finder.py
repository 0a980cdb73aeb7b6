"""A detector that finds the one green rectangle in each image, in the form of several families.

It needs no knowledge of the normalisation, since green is the middle channel in either order. It
logs each call, and fails on an image that has no rectangle.
"""

import json
import signal
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

CLASS, CLASSES, SCORE = 2, 4, 0.9


def rectangle(image):
    green = image[1].astype(np.float32)
    if green.min() == green.max():
        raise ValueError("an image without a picture")
    rows, columns = np.nonzero(green > (green.min() + green.max()) / 2)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def centred(xyxy):
    return np.hstack([(xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2]])


def yolo(xyxy, size, inputs):
    """Beside the box are a weaker twin for NMS to drop, and anchors that score nothing."""
    anchors = sum((size[0] // stride) * (size[1] // stride) for stride in (8, 16, 32))
    output = np.zeros((len(xyxy), 4 + CLASSES, anchors), np.float32)
    output[:, :4] = centred(xyxy)[..., None]
    output[:, 4 + CLASS, 5], output[:, 4 + CLASS, 3] = SCORE, SCORE - 0.1
    return {"output0": output}


def end_to_end(xyxy, size, inputs):
    output = np.zeros((len(xyxy), 10, 6), np.float32)
    output[:, 0, :4], output[:, 0, 4:] = xyxy, (SCORE, CLASS)
    return {"output0": output}


def detr(xyxy, size, inputs):
    logits = np.full((len(xyxy), 10, CLASSES + 1), -50, np.float32)
    logits[..., -1] = 0
    logits[:, 4, CLASS] = np.log(SCORE / (1 - SCORE))
    if (mask := inputs.get("pixel_mask")) is not None:  # as DETR, it then sees no padding
        size = np.stack([mask[:, 0].sum(axis=1), mask[:, :, 0].sum(axis=1)], axis=1)
    boxes = np.repeat((centred(xyxy) / np.tile(size, 2))[:, None], 10, axis=1)
    return {"logits": logits, "pred_boxes": boxes.astype(np.float32)}


def rtdetr(xyxy, size, inputs):
    boxes = xyxy / np.tile(size, 2) * np.tile(inputs["orig_target_sizes"], 2)
    return {
        "labels": np.full((len(xyxy), 1), CLASS, np.int64),
        "boxes": boxes[:, None].astype(np.float32),
        "scores": np.full((len(xyxy), 1), SCORE, np.float32),
    }


def unbatched(xyxy, size, inputs):
    return {"corners": xyxy.reshape(2, 2)}


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self._form = globals()[parameters["form"]["string_value"]]

    def execute(self, requests):
        return [self._answer(request.inputs()) for request in requests]

    def finalize(self):
        signal.alarm(3)  # on Triton 2.51, a model that has had GPU tensors can hang as it ends

    def _answer(self, tensors):
        on_gpu = any(not tensor.is_cpu() for tensor in tensors)
        if on_gpu:
            import cupy
        inputs = {
            t.name(): t.as_numpy() if t.is_cpu() else cupy.from_dlpack(t).get() for t in tensors
        }
        (images,) = (array for array in inputs.values() if array.ndim == 4)
        call = {"shape": images.shape, "on_gpu": on_gpu}
        if "pixel_mask" in inputs:
            call["mask"] = [rectangle([0, np.pad(mask, (0, 1))]) for mask in inputs["pixel_mask"]]
        with Path(__file__).with_name("calls.jsonl").open("a") as calls:
            print(json.dumps(call, default=int), file=calls)
        try:
            xyxy = np.array([rectangle(image) for image in images], np.float32)
        except ValueError as error:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))
        outputs = self._form(xyxy, images.shape[:1:-1], inputs)
        return pb_utils.InferenceResponse([pb_utils.Tensor(*output) for output in outputs.items()])
