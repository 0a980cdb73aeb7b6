"""From the detections of one call on the canvas to each image's results in source pixels."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core import geometry
from triton_letterbox.core.masks import Masks
from triton_letterbox.core.results import Found
from triton_letterbox.core.selection import Names, Selection
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.postprocess import faces, formats, masks, oriented, shapes
from triton_letterbox.postprocess.candidates import Candidates, to_host
from triton_letterbox.postprocess.reading import Sources
from triton_letterbox.postprocess.shapes import Outputs

_IN_FRACTIONS = ("detr", "detr_sigmoid")  # formats whose boxes follow the mask, if there is one


def read(
    outputs: Outputs,
    canvas: geometry.Size,
    sources: Sources,
    settings: DetectSettings,
    selections: Sequence[Selection],
    names: Names,
    unmasked: NDArray[Any] | None = None,
) -> list[Found]:
    """Return the results of the N images of one call. Raises ValueError if the outputs do not fit.

    `outputs` holds the detector's NumPy or CuPy arrays by name. CuPy's are read on its current
    stream. If the detector was given a mask, `unmasked` [N, 2] is the size that this left of each.
    """
    if settings.is_raw:
        arrays = {name: to_host(array) for name, array in outputs.items()}
        return [
            nothing_found(settings, size)._replace(
                outputs={name: array[image, ...] for name, array in arrays.items()}
            )
            for image, size in enumerate(sources.source_size)
        ]
    with np.errstate(all="ignore"):
        found = formats.detections(outputs, canvas, sources.scale, settings, selections)
        if unmasked is not None and settings.detector_format in _IN_FRACTIONS:
            # Its fractions are then of the picture without the padding.
            found.boxes[:] *= np.tile(unmasked / canvas, 2)[found.images]
        columns = _in_source(found, sources, settings)
        rles = None
        if settings.detector_format == "yolo_segment":
            _, prototypes = shapes.with_prototypes(outputs)
            kept, rles = masks.masks_of(found, columns["boxes"], prototypes, canvas, sources)
            # As in Ultralytics, a detection without a mask is none.
            found, columns = found.take(kept), {"boxes": columns["boxes"][kept]}
    classes = found.classes.astype(np.int32)
    labels = [names[each] if each in names else str(each) for each in classes.tolist()]
    boxes, results = columns.pop("boxes"), []
    ends = found.counts(len(selections)).cumsum().tolist()
    for image, (start, stop) in enumerate(itertools.pairwise([0, *ends])):
        own = slice(start, stop)
        more: dict[str, Any] = {name: column[own] for name, column in columns.items()}
        more["ignored_iou"] = not found.need_nms and selections[image].iou != settings.iou
        if rles is not None:
            more["masks"] = Masks(rles[own], *sources.source_size[image, ::-1])
        results.append(Found(boxes[own], found.scores[own], classes[own], labels[own], **more))
    return results


def _in_source(
    found: Candidates, sources: Sources, settings: DetectSettings
) -> dict[str, NDArray[np.float32]]:
    """Return the fields of `Found` that hold coordinates, for all the boxes together."""
    format = settings.detector_format
    if format == "classify":
        return {"boxes": found.boxes[:0]}
    at = found.images, None
    shift, scale, size = sources.shift[at], sources.scale[at], sources.source_size[at]
    if format == "yolo_obb":
        assert found.extras is not None
        on_canvas = np.hstack([found.boxes, found.extras])
        turned = oriented.to_source(on_canvas, shift[:, 0], scale[:, 0], not settings.keeps_aspect)
        upright = geometry.boxes_to_source(oriented.enclosing(turned), 0, 1, size)
        return {"boxes": upright, "oriented_boxes": turned}
    columns = {"boxes": geometry.boxes_to_source(found.boxes, shift, scale, size)}
    if found.extras is not None and (shape := _keypoint_shape(settings)):
        # A tile's points may lie beyond its edge, so they are clipped when the tiles are merged.
        clip = clips_keypoints(settings) and not settings.tile_size
        points = found.extras.reshape(-1, *shape)
        columns["keypoints"] = geometry.points_to_source(points, shift, scale, size, clip)
    return columns


def clips_keypoints(settings: DetectSettings) -> bool:
    """Return whether key points stay inside the picture. That would distort a face's alignment."""
    aligns_faces = settings.second_model and settings.second_crop == "face"
    return not (aligns_faces or settings.detector_format == "scrfd")


def _keypoint_shape(settings: DetectSettings) -> tuple[int, int] | None:
    shapes = {"yolo_pose": settings.keypoint_shape, "scrfd": faces.KEYPOINT_SHAPE}
    return shapes.get(settings.detector_format)


def nothing_found(
    settings: DetectSettings, source_wh: NDArray[np.int32], like: Found | None = None
) -> Found:
    """Return the results of an image without detections, with every field that the format gives.

    Another image's results, `like`, tell whether this export of SCRFD has key points.
    """
    format = settings.detector_format
    shape = None if like and like.keypoints is None else _keypoint_shape(settings)
    return Found(
        np.empty((0, 4), np.float32),
        np.empty(0, np.float32),
        np.empty(0, np.int32),
        [],
        masks=Masks([], *source_wh[::-1]) if format == "yolo_segment" else None,
        keypoints=np.empty((0, *shape), np.float32) if shape else None,
        oriented_boxes=np.empty((0, 5), np.float32) if format == "yolo_obb" else None,
        outputs={} if settings.is_raw else None,
    )
