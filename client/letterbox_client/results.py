"""Joining the replies for single files into the result of a call."""

from typing import Any

import numpy as np

from letterbox_client.errors import ServerError
from letterbox_client.model import Model, Reply
from triton_letterbox.core import colours, result_tensors
from triton_letterbox.core.batch import Batch
from triton_letterbox.core.geometry import Geometry
from triton_letterbox.core.results import Detections, Found, joined
from triton_letterbox.core.settings import Settings

BATCH_OUTPUTS = ("images", "shift", "scale", "source_size")
_FACTS = (*BATCH_OUTPUTS[1:], "status", "info")


def detection_outputs(model: Model) -> list[str]:
    """Return the outputs of a detect model that hold its results."""
    if model.format == "raw":
        return [name for name in model.outputs if name not in _FACTS]
    needed = ["boxes"] * (model.format != "classify") + ["scores", "classes", "count"]
    others = [name for name in result_tensors.results_among(model.outputs) if name not in needed]
    return needed + others + ["source_size"] * ("masks" in others)


def found_in(model: Model, reply: Reply) -> Found:
    """Return the results in a reply of `detection_outputs`."""
    if model.format != "raw":
        return result_tensors.found_in(reply.arrays)
    outputs = {} if reply.error else {name: each.copy() for name, each in reply.arrays.items()}
    return result_tensors.found_in_raw(outputs)


def detections_of(model: Model, replies: list[Reply]) -> Detections:
    """Join a detect model's replies into `Detections`."""
    found = [found_in(model, reply) for reply in replies]
    # Only a good image shows that an export of SCRFD has no key points.
    if any(each.keypoints is None for each in found):
        found = [each._replace(keypoints=None) for each in found]
    return joined(found, [reply.error for reply in replies])


def batch_of(model: Model, replies: list[Reply], module: Any) -> Batch:
    """Stack a letterbox model's replies into a `Batch`.

    `module` is NumPy, or CuPy if the replies' `images` are on a GPU.
    """
    if "stride" in model.parameters and (settings := model.pixel_settings()).stride:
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
    padding = colours.padding(settings)
    blank = np.empty(settings.tensor_dims(width, height), padding.dtype)
    colours.channels_last(settings, blank)[:] = padding
    blank = module.asarray(blank)
    moved = []
    for row, (arrays, error) in enumerate(replies):
        canvas, shift = blank.copy(), arrays["shift"]
        if at := placements.get(row):
            left, top = np.maximum(shift, 0).astype(int).tolist()
            old, new = (colours.channels_last(settings, x) for x in (arrays["images"], canvas))
            picture = old[top : top + at.height, left : left + at.width]
            left, top, (rows, columns, _) = max(at.left, 0), max(at.top, 0), picture.shape
            new[top : top + rows, left : left + columns] = picture
            shift = np.array([at.left, at.top], np.float32)
        moved.append(Reply(arrays | {"images": canvas, "shift": shift}, error))
    return moved
