"""The reader for InsightFace's SCRFD."""

import numpy as np

from triton_letterbox.postprocess import anchors, shapes
from triton_letterbox.postprocess.candidates import Candidates
from triton_letterbox.postprocess.reading import Reading
from triton_letterbox.postprocess.shapes import FormatMismatch, Outputs
from triton_letterbox.postprocess.sifting import Level, sift

KEYPOINT_SHAPE = 5, 2
# The strides, and the anchors in a cell, by the number of levels.
_HEADS = {3: ((8, 16, 32), 2), 5: ((8, 16, 32, 64, 128), 1)}


def scrfd(outputs: Outputs, reading: Reading) -> Candidates:
    """Read each stride's scores [N, A, 1], distances [N, A, 4] and any key points [N, A, 10].

    The tensors are known by their shapes. Their names differ between exports, and Triton does not
    keep their order.
    """
    if not shapes.has_scrfd_widths(outputs):
        raise FormatMismatch("the shapes do not fit")
    shapes.require_floats(*outputs.values())
    by_shape = {tensor.shape[1:]: tensor for tensor in outputs.values()}
    widths = sorted({width for _, width in by_shape})
    strides, per_cell = _HEADS[len(outputs) // len(widths)]
    counts = [per_cell * shapes.cells(reading.canvas, (stride,)) for stride in strides]
    if by_shape.keys() != {(count, width) for count in counts for width in widths}:
        across, down = reading.canvas
        raise FormatMismatch(f"a canvas of {across} x {down} has {counts} anchors")
    levels = [
        Level(by_shape[n, 4], by_shape[n, 1], by_shape.get((n, 10), by_shape[n, 4][..., :0]))
        for n in counts
    ]
    sifted = sift(levels, reading)
    column, row, stride = anchors.cells_of(sifted.anchors // per_cell, reading.canvas, strides)
    size = stride.astype(np.float32)[:, None]
    centres = np.stack([column, row], axis=1).astype(np.float32) * size
    distances = sifted.boxes * size
    points = sifted.extras * size + np.tile(centres, sifted.extras.shape[1] // 2)
    boxes = np.hstack([centres - distances[:, :2], centres + distances[:, 2:]])
    return anchors.candidates_of(sifted._replace(extras=points), boxes)
