"""What the metadata of an Ultralytics export says about how to use it.

Each value is Python's str() of an object. Older releases write fewer keys, and the oldest, like
YOLOv5, only `stride` and `names`.
"""

import ast
from collections.abc import Collection, Mapping
from typing import Any

from triton_letterbox.core import parsers
from triton_letterbox.core.selection import Names
from triton_letterbox.networks.claims import Claims, names_in
from triton_letterbox.networks.onnx_file import Shape

_FORMATS = {
    "detect": "yolo",
    "segment": "yolo_segment",
    "pose": "yolo_pose",
    "obb": "yolo_obb",
    "classify": "classify",
}
_LETTERBOX = {"preset": "ultralytics"}
# A classifier gets the centre of a picture that Pillow has resized, with no normalisation.
_CLASSIFY = {
    "preset": "imagenet",
    "crop_fraction": 1,
    "pass_order": "by_size",
    "mean": (0, 0, 0),
    "std": (255, 255, 255),
    "exif": True,
}
_SOURCE = "Ultralytics' metadata"


def _literal(text: object) -> Any:
    """Return the object of which `text` is the str(). A bare word stays as it is."""
    try:
        return ast.literal_eval(text.strip()) if isinstance(text, str) else text
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def from_parameter(text: str) -> dict[str, Any]:
    """Return the metadata in the parameter of a config.pbtxt, which holds it as one literal.

    Raises ValueError if it is Ultralytics' but damaged, since it may be hiding an `nms=True`.
    """
    metadata = _literal(text)
    if not isinstance(metadata, dict) and "imgsz" in text:
        raise ValueError("its parameter 'metadata' is not a Python dict, as Ultralytics writes it")
    return metadata if isinstance(metadata, dict) else {}


def exported_batch(metadata: Mapping[str, Any]) -> tuple[int, bool | None]:
    """Return the `batch` of an export that `read` accepts, and its `dynamic` if that is known."""
    arguments = _literal(metadata.get("args"))
    is_dynamic = arguments.get("dynamic") if isinstance(arguments, dict) else None
    return int(metadata.get("batch", 1)), is_dynamic


def read(
    metadata: Mapping[str, Any], outputs: Collection[Shape] = (), operators: Collection[str] = ()
) -> Claims | None:
    """Return what `metadata` says, or None if it is not Ultralytics'. Raises ValueError.

    The shapes of the outputs and the operators, where known, tell what older releases leave out.
    """
    values = {key: _literal(value) for key, value in metadata.items()}
    if "names" not in values or not {"stride", "imgsz"} & values.keys():
        return None
    try:
        names, stride = names_in(values["names"]), parsers.whole(1)(values.get("stride", 1))
        if "task" not in values:
            return _without_a_task(names, stride, outputs)
        return _claims(values, names, stride, outputs, operators)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"its metadata is not as Ultralytics writes it ({error!r})") from None


def _without_a_task(names: Names, stride: int, outputs: Collection[Shape]) -> Claims:
    """Return the claims of YOLOv5 and of the first YOLOv8, whose shapes must tell the task."""
    ranks, shape = [len(each) for each in outputs], next(iter(outputs), ())
    formats = {}
    if ranks == [3] and shape[2] == 5 + len(names):
        formats = {"detector_format": "yolov5"}
    elif ranks == [3] and shape[1] == 4 + len(names):
        formats = {"detector_format": "yolo"}
    is_classifier = ranks == [2]  # whose preprocessing has changed from release to release
    return Claims(_SOURCE, {} if is_classifier else _LETTERBOX, formats, names, stride=stride)


def _claims(
    values: Mapping[str, Any],
    names: Names,
    stride: int,
    outputs: Collection[Shape],
    operators: Collection[str],
) -> Claims:
    task, size = values["task"], values["imgsz"]
    height, width = map(parsers.whole(1), [size, size] if isinstance(size, int) else size)
    pixels: Mapping[str, Any] = _LETTERBOX
    format, unreadable = _FORMATS.get(task), f"has the task {task!r}, which no format reads"
    settings: dict[str, Any] = {"width": width, "height": height}
    if task == "classify":
        pixels, stride = _CLASSIFY | ({} if width == height else {"fit": "stretch"}), 1
        settings["score_activation"] = "none"
    elif task == "pose" and "kpt_shape" in values:
        settings["keypoint_shape"] = parsers.keypoint_shape(values["kpt_shape"])
    elif task == "detect" and _is_rtdetr(values, operators):
        pixels, format = _LETTERBOX | {"fit": "stretch"}, "ultralytics_rtdetr"
        if 4 + len(names) != 6 and any(shape[2:] == (4 + len(names),) for shape in outputs):
            format, unreadable = None, "is an RT-DETR from an old release, so export it again"
    if format:
        settings["detector_format"], unreadable = format, ""
    batch = parsers.whole(1)(values.get("batch", 1))
    has_nms = values.get("args", {}).get("nms") and task != "classify"
    return Claims(_SOURCE, pixels, settings, names, batch if has_nms else None, stride, unreadable)


def _is_rtdetr(values: Mapping[str, Any], operators: Collection[str]) -> bool:
    if "head" in values:
        return bool(values["head"] == "RTDETRDecoder")
    # The description names the architecture's file, and only RT-DETR has deformable attention.
    return "ultralytics rtdetr" in str(values.get("description")).lower() or (
        "GridSample" in operators
    )
