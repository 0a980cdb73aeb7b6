"""What the metadata of an Ultralytics export says about how to use it."""

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple

_FORMATS = {
    "detect": "yolo",
    "segment": "yolo_segment",
    "pose": "yolo_pose",
    "obb": "yolo_obb",
    "classify": "classify",
}
# Its classifiers get the centre of a picture that Pillow has resized, and no normalisation.
_CLASSIFY_PIXELS = {"preset": "imagenet", "crop_fraction": 1, "mean": 0, "std": 255, "exif": True}


class Export(NamedTuple):
    """An export's settings and class names, and the most images that it handles in one call."""

    settings: dict[str, Any]
    names: dict[int, str]
    batch: int | None


def literal(text: object) -> Any:
    """Return the object of which `text` is Python's str(). A bare word stays as it is."""
    try:
        return ast.literal_eval(text) if isinstance(text, str) else text
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def read(metadata: Mapping[str, Any]) -> Export | None:
    """Return what `metadata` says, or None if it is not that of an Ultralytics export."""
    values = {key: literal(value) for key, value in metadata.items()}
    if not {"task", "imgsz", "names"} <= values.keys():
        return None
    height, width = values["imgsz"]
    settings = {"preset": "ultralytics", "width": width, "height": height}
    if values["task"] in _FORMATS:
        settings["detector_format"] = _FORMATS[values["task"]]
    if values["task"] == "classify":
        settings |= _CLASSIFY_PIXELS
    has_nms = values.get("args", {}).get("nms")
    return Export(settings, values["names"], values["batch"] if has_nms else None)
