"""What the configs of a Hugging Face or timm model say about an ONNX file that was made from it."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from triton_letterbox.core import preprocessor
from triton_letterbox.core.preprocessor import timm
from triton_letterbox.core.preprocessor.values import read_json
from triton_letterbox.core.selection import Names
from triton_letterbox.networks.claims import Claims, names_in
from triton_letterbox.networks.onnx_file import OnnxFile, Shape
from triton_letterbox.networks.role import Role

_TRANSFORMERS_INPUT = "pixel_values"
_IT_TELLS = ("width", "height", "detector_format", "labels")
_FEATURES = {"last_hidden_state", "pooler_output", "image_embeds"}
# What follows a model's name in the names of its other files, as in model_fp16.onnx.
_VARIANT = re.compile(
    r"([_.-](b?fp?\d+|u?int\d|q\d(f16)?|bnb4|quant(ized)?|sim|slim|opt(imized)?|o\d))+$"
)

Shapes = Mapping[str, Shape]


class NotItsConfig(ValueError):
    """A config cannot be shown to belong to a model. The message says why."""


@contextlib.contextmanager
def belonging_to(model: str, config: Path, role: Role) -> Iterator[None]:
    """Turn NotItsConfig in the block into a ValueError that names the options to give."""
    try:
        yield
    except NotItsConfig as reason:
        width, height, format, labels = map(role.option, _IT_TELLS)
        raise ValueError(
            f"{str(config)!r} may belong to another model than {model!r}, since {reason}: give "
            f"{role.option('preset')}, or to use that config anyway, give it as "
            f"{role.option('preprocessor')}, with {width}, {height}, {format} and {labels} where "
            "it is wrong"
        ) from None


def beside(path: Path) -> Path | None:
    """Return the preprocessor's config beside an ONNX file, or above the hub's folder `onnx`."""
    folder = Path(os.path.abspath(path)).parent  # noqa: PTH100 - the hub's cache holds links
    found = preprocessor.find(path.parent)
    return found or (preprocessor.find(folder.parent) if folder.name == "onnx" else None)


def require_its_own(config: Path, file: OnnxFile) -> None:
    """Raise NotItsConfig if a config that was only found near `file` may be another model's."""
    if config.name != "config.json" and _TRANSFORMERS_INPUT not in file.inputs:
        raise NotItsConfig(f"an export of Transformers takes {_TRANSFORMERS_INPUT!r}")
    if config.parent == file.path.parent and file.path.parent.name != "onnx":
        own = _VARIANT.sub("", file.path.stem.lower())
        for other in sorted(file.path.parent.glob("*.onnx")):
            if _VARIANT.sub("", other.stem.lower()) != own and not other.name.startswith("."):
                raise NotItsConfig(f"the folder also holds {other.name!r}")


def read(config: Path, chosen: Mapping[str, Any], output_shapes: Callable[[], Shapes]) -> Claims:
    """Return the format and the names from the config.json that goes with a preprocessor's config.

    `output_shapes` is called only if `chosen` leaves something open. Raises NotItsConfig if those
    shapes contradict the config.
    """
    path = (config if config.is_dir() else config.parent) / "config.json"
    if not path.is_file():
        return Claims()
    given = chosen.get("detector_format")
    is_all_given = given == "raw" or (given and "labels" in chosen)
    try:
        model = read_json(path)
        listed = model.get("id2label") or model.get("label_names") or {}
        names = {} if is_all_given else names_in(listed)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{str(path)!r} cannot be read: {error}") from None
    is_multi_label = model.get("problem_type") == "multi_label_classification"
    settings = {"score_activation": "sigmoid"} if is_multi_label else {}
    format = None if is_all_given else _format(model, names, output_shapes())
    settings |= {"detector_format": format} if format else {}
    return Claims(repr(str(path)), {}, settings, {} if format == "raw" else names)


def _format(model: Mapping[str, Any], names: Names, shapes: Shapes) -> str | None:
    """Return the format, if the outputs and the config's number of classes show it together."""
    count = max(names) + 1 if names else model.get("num_classes") or model.get("num_labels")
    if count and {"logits", "pred_boxes"} <= shapes.keys():
        if names and len(names) != count:  # A last score may then be a class, or "no object".
            return None
        width = shapes["logits"][-1]
        if format := {count + 1: "detr", count: "detr_sigmoid"}.get(width):
            return format
    elif "logits" not in shapes and _FEATURES & shapes.keys():
        return "raw"
    elif [len(shape) for shape in shapes.values()] == [2]:
        ((_, width),) = shapes.values()
        if width == count:  # A regression's outputs are no scores.
            return "raw" if model.get("problem_type") == "regression" else "classify"
        if width in (model.get("num_features"), model.get("hidden_size")):
            return "raw"
        if not count:
            return None
    elif timm.NESTED in model:
        raise NotItsConfig("it describes a classifier, which has one output of rank 2")
    else:
        return None
    raise NotItsConfig(f"it has {count:,} classes, and the model has {width} scores")
