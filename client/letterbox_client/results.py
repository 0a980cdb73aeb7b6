"""Joining the replies for single files into the result of a call."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from letterbox_client.errors import ServerError
from letterbox_client.model import Model, Reply
from triton_letterbox.core import colours
from triton_letterbox.core.batch import Batch
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.geometry import Geometry
from triton_letterbox.core.settings import Settings

BATCH_OUTPUTS = ("images", "shift", "scale", "source_size")
DETECTION_OUTPUTS = ("boxes", "scores", "classes", "count")


@dataclass(frozen=True, eq=False)
class Detections:
    """The detections of one call, with an entry for each image in the order given.

    An image's best box comes first. A failed image has no boxes.

    Attributes:
        boxes: each [count, 4], as x1, y1, x2, y2 in the source's pixels.
        scores, classes: each [count].
        errors: for each image None, or why it failed.
    """

    boxes: list[NDArray[np.float32]]
    scores: list[NDArray[np.float32]]
    classes: list[NDArray[np.int32]]
    errors: list[ImageError | None]

    def __len__(self) -> int:
        return len(self.errors)


def detections_of(replies: list[Reply]) -> Detections:
    """Join a detect model's replies into `Detections`, without the rows of padding."""
    boxes, scores, classes = (
        [arrays[name][: arrays["count"][0]].copy() for arrays, _ in replies]
        for name in DETECTION_OUTPUTS[:3]
    )
    return Detections(boxes, scores, classes, [reply.error for reply in replies])


def batch_of(model: Model, replies: list[Reply], module: Any) -> Batch:
    """Stack a letterbox model's replies into a `Batch`.

    `module` is NumPy, or CuPy if the replies' `images` are on a GPU.
    """
    if "stride" in model.parameters and (settings := model.settings()).stride:
        replies = _on_one_canvas(replies, settings, module)

    def stacked(name: str, module: Any) -> Any:
        if not replies:
            return module.empty([0, *model.largest_shape(name)], model.dtype(name))
        if len({(arrays[name].dtype, arrays[name].shape) for arrays, _ in replies}) > 1:
            raise ServerError(f"the model {model.name!r} changed its {name!r} during the call")
        return module.stack([reply.arrays[name] for reply in replies])

    shift, scale, source_size = (stacked(name, np) for name in BATCH_OUTPUTS[1:])
    images = stacked("images", module)
    if module is not np:
        module.cuda.get_current_stream().synchronize()  # the threads reuse the rows' memory
    return Batch(images, shift, scale, source_size, [reply.error for reply in replies])


def _on_one_canvas(replies: list[Reply], settings: Settings, module: Any) -> list[Reply]:
    """Move the pictures onto canvases of one size, as if the files had been one request.

    Under `stride`, the server sizes the canvas for each request separately.
    """
    geometry = Geometry(settings)
    placements = {
        row: geometry.place(*arrays["source_size"].tolist())
        for row, (arrays, error) in enumerate(replies)
        if not error
    }
    width, height = geometry.share_a_canvas(list(placements.values()))
    blank = module.asarray(np.tile(colours.padding(settings)[:, None, None], (1, height, width)))
    moved = []
    for row, (arrays, error) in enumerate(replies):
        canvas, shift = blank.copy(), arrays["shift"]
        if at := placements.get(row):
            left, top = np.maximum(shift, 0).astype(int).tolist()
            picture = arrays["images"][:, top : top + at.height, left : left + at.width]
            left, top, (_, rows, columns) = max(at.left, 0), max(at.top, 0), picture.shape
            canvas[:, top : top + rows, left : left + columns] = picture
            shift = np.array([at.left, at.top], np.float32)
        moved.append(Reply(arrays | {"images": canvas, "shift": shift}, error))
    return moved
