"""What the metadata of an RF-DETR export says about how to use it."""

import json
from collections.abc import Mapping
from typing import Any

from triton_letterbox.core.preprocessor.values import in_levels
from triton_letterbox.core.presets import PRESETS
from triton_letterbox.networks.claims import Claims, names_in

_KEY = "rfdetr_inference"
_SCHEMA = 1
_UNREAD = {"segment": "masks", "keypoints": "key points"}


def read(metadata: Mapping[str, str]) -> Claims | None:
    """Return what `metadata` says, or None if it is not RF-DETR's. Raises ValueError."""
    if _KEY not in metadata:
        return None
    try:
        values = json.loads(metadata[_KEY])
        if values.get("schema_version", _SCHEMA) != _SCHEMA or values.get("resize_antialias"):
            return None  # The user is then asked for the settings.
        return _claims(values)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"its metadata is not as RF-DETR writes it ({error!r})") from None


def _claims(values: Mapping[str, Any]) -> Claims:
    task, (_, _, height, width) = values["task"], values["input_shape"]
    pixels: dict[str, Any] = {"preset": "rfdetr"}
    for name, key in ("mean", "means"), ("std", "stds"):
        if (levels := in_levels(values, key, 255)) != getattr(PRESETS["rfdetr"], name):
            pixels[name] = levels
    format = "raw" if task == "backbone" else "detr_sigmoid"
    # COCO's checkpoints number their classes with gaps, which only this map shows.
    names = values.get("class_id_to_name") or dict(enumerate(values["class_names"]))
    unread = _UNREAD.get(task)
    return Claims(
        "RF-DETR's metadata",
        pixels,
        {"width": width, "height": height, "detector_format": format},
        names_in(names),
        note=f"its {unread} are returned only under --detector-format raw" if unread else "",
    )
