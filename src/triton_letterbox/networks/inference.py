"""Completing the settings for an ONNX file, from its shapes, its metadata or a config beside it.

The user's settings come first, then what the shapes fix, and then what the exporter recorded.
Whatever is still open is an error that names the option.
"""

import functools
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from triton_letterbox.core import preprocessor
from triton_letterbox.core.labels import read_labels
from triton_letterbox.core.presets import PRESETS
from triton_letterbox.core.selection import Names, class_numbers
from triton_letterbox.core.settings import (
    DETECTOR_FORMATS,
    DetectSettings,
    Settings,
    without_effect,
)
from triton_letterbox.networks import (
    hub_config,
    image_input,
    onnx_file,
    report,
    rfdetr,
    trial_run,
    ultralytics,
)
from triton_letterbox.networks.claims import Claims
from triton_letterbox.networks.interface import MASK, DetectorSpec, require_a_usable_mask
from triton_letterbox.networks.onnx_file import OnnxFile, Shape
from triton_letterbox.networks.role import DETECTOR, Role
from triton_letterbox.postprocess import shapes

log = logging.getLogger(__name__)

_CANVAS = ("width", "height")


class Described(NamedTuple):
    """An ONNX file, and how to use it.

    Attributes:
        chosen: the given settings with the inferred ones, and with no `preprocessor`.
        names: the names of its classes, from `labels` or else from the model.
        report: lines for the user, which say what was inferred and from what.
        has_own_names: whether `names` are in the file itself, and so travel with it.
    """

    file: OnnxFile
    chosen: dict[str, Any]
    settings: DetectSettings
    spec: DetectorSpec
    names: Names
    report: list[str]
    has_own_names: bool = False


def describe(
    path: str | os.PathLike[str],
    chosen: Mapping[str, Any],
    role: Role = DETECTOR,
    defaults: Claims | None = None,
    warns: bool = True,
) -> Described:
    """Complete the settings `chosen` for the ONNX file at `path`.

    `defaults` apply where the model is silent too. It `warns` of settings that have no effect,
    which a caller turns off if `chosen` is only a part of a model's settings.

    Raises SetupError for a file that cannot be used, and ValueError, with the option to give, if a
    setting is wrong or cannot be told. The file is run only if its outputs' shapes are needed and
    are not declared.
    """
    file = onnx_file.read(path)
    who, name = repr(str(file.path)), image_input.name_of(file, chosen)
    given = {k: v for k, v in chosen.items() if not _is_unset(k, v)} | {"detector": file.path}
    claims = own = _in_metadata(file)
    config = Path(given["preprocessor"]) if "preprocessor" in given else None
    is_found = not (config or own.pixels or tells_pixels(given))
    config = hub_config.beside(file.path) if is_found else config
    usual_layout = "nchw" if config or own.source else None
    fixed = image_input.fixed_settings(file, name, given, usual_layout, role)
    sources = dict.fromkeys(given, report.GIVEN)
    chosen = joined(given, fixed, report.SHAPES, sources)
    if config:
        shapes_for = functools.partial(output_shapes, file, name, role=role)
        with hub_config.belonging_to(str(file.path), config, role):
            if is_found:  # and not given, so it must be shown to belong to the file
                hub_config.require_its_own(config, file)
            chosen, claims = with_config(config, chosen, own, sources, shapes_for, role)
    if role is not DETECTOR:
        claims = claims.of_a_second_model(given)
    chosen = with_claims(chosen, given, claims, defaults or Claims(), sources)
    claims.require_usable(who, chosen, role)
    missing = missing_pixels(chosen, role)
    if "detector_format" not in chosen:
        format, hint = _format(file, name, chosen)
        if format:
            chosen = joined(chosen, {"detector_format": format}, report.SHAPES, sources)
        else:
            missing.append(f"what its outputs mean: give --detector-format ({hint})")
    require_complete(who, missing)
    settings = DetectSettings.parse(chosen)
    spec, sources["batch"] = _spec(file, name, settings, claims, role)
    require_a_usable_mask(who, spec.other_inputs, settings, role)
    names = read_labels(Path(settings.labels)) if settings.labels else claims.names
    if settings.labels and not settings.is_raw:
        claims.warn_of_labels(who, names, _class_count(file, settings.detector_format))
    second_classes(settings, names)
    for warning in without_effect(given, settings) if warns else ():
        log.warning("%s", warning)
    sources["names"] = repr(settings.labels) if settings.labels else claims.source * bool(names)
    lines = report.lines(str(file.path), settings, spec, names, sources, claims.note)
    return Described(file, chosen, settings, spec, names, lines, names == own.names)


def _is_unset(name: str, value: object) -> bool:
    """Return whether a value, such as None, leaves its setting to be inferred."""
    field = DetectSettings.__dataclass_fields__.get(name)
    if field is None or field.default is not None:
        return False
    is_optional = name in ("preprocessor", "labels", "keypoint_shape")
    return value is None or (is_optional and DetectSettings.parse_one(name, value) is None)


def joined(
    chosen: Mapping[str, Any], more: Mapping[str, Any], source: str, sources: dict[str, str]
) -> dict[str, Any]:
    """Return `chosen` with those of `more` that it lacks, and note their source in `sources`."""
    new = {name: value for name, value in more.items() if name not in chosen}
    sources |= dict.fromkeys(new, source)
    return {**chosen, **new}


def tells_pixels(chosen: Mapping[str, Any]) -> bool:
    return "preset" in chosen or {"fit", "mean", "std"} <= chosen.keys()


def _in_metadata(file: OnnxFile) -> Claims:
    outputs = [tensor.shape for tensor in file.outputs.values()]
    try:
        found = rfdetr.read(file.metadata) or ultralytics.read(
            file.metadata, outputs, file.operators
        )
    except ValueError as error:
        raise ValueError(f"{str(file.path)!r} cannot be used: {error}") from None
    return found or Claims()


def with_config(
    config: Path,
    chosen: Mapping[str, Any],
    own: Claims,
    sources: dict[str, str],
    shapes_for: Callable[[Mapping[str, Any]], hub_config.Shapes],
    role: Role,
) -> tuple[dict[str, Any], Claims]:
    """Return `chosen` with a preprocessor's values, and the model's `own` claims or the config's.

    `shapes_for` gives the outputs' shapes under some settings. Raises NotItsConfig or ValueError.
    """
    rest = {key: value for key, value in chosen.items() if key != "preprocessor"}
    try:
        values = preprocessor.read(config, rest)
    except ValueError as error:
        if role is DETECTOR:
            raise
        raise ValueError(f"{error} (the second model's options begin with --second-)") from None
    for side in _CANVAS:
        if sources.get(side) == report.SHAPES and values.get(side, rest[side]) != rest[side]:
            raise hub_config.NotItsConfig(
                f"it has a {side} of {values[side]}, and the model takes {rest[side]}"
            )
    rest = joined(rest, values, repr(str(config)), sources)
    return rest, own if own.source else hub_config.read(config, rest, lambda: shapes_for(rest))


def with_claims(
    chosen: Mapping[str, Any],
    given: Mapping[str, Any],
    claims: Claims,
    defaults: Claims,
    sources: dict[str, str],
) -> dict[str, Any]:
    """Return `chosen` with what a model `claims` beneath the `given` settings, then `defaults`."""
    chosen = joined(chosen, claims.beneath(given), claims.source, sources)
    if tells_pixels(chosen):
        defaults = replace(defaults, pixels={})
    return joined(chosen, defaults.beneath(chosen), defaults.source, sources)


def missing_pixels(chosen: Mapping[str, Any], role: Role) -> list[str]:
    """Return words for each part of the preprocessing that is still open."""
    missing = []
    if not tells_pixels(chosen):
        missing.append(
            f"how its images are prepared: give {role.option('preset')} ({', '.join(PRESETS)}) or "
            f"{role.option('preprocessor')} CONFIG"
        )
    if sides := [side for side in _CANVAS if side not in chosen]:
        options = " and ".join(map(role.option, sides))
        missing.append(f"what size of image it was trained on: give {options}")
    return missing


def require_complete(who: str, missing: list[str]) -> None:
    """Raise one ValueError for all that is `missing` of the settings of the model `who`."""
    if missing:
        raise ValueError(f"{who} does not say " + "; nor ".join(missing))


def second_classes(settings: DetectSettings, names: Names) -> frozenset[int] | None:
    """Return the classes that get a crop, or None for all. `names` are the detector's.

    Raises ValueError for an unknown class.
    """
    if not (settings.second_model and settings.second_classes):
        return None
    try:
        return class_numbers(settings.second_classes, names)
    except ValueError as error:  # Its message starts with "classes".
        raise ValueError(f"second_{error}; it names the detector's classes") from None


def output_shapes(
    file: OnnxFile, name: str, chosen: Mapping[str, Any], role: Role
) -> dict[str, Shape]:
    """Return the outputs' shapes, from a trial run if the file leaves any size of an image free."""
    declared = {output: tensor.shape for output, tensor in file.outputs.items()}
    is_whole = all(s and all(isinstance(size, int) for size in s[1:]) for s in declared.values())
    if is_whole or not set(_CANVAS) <= chosen.keys():
        return declared
    tensor = Settings(**{key: chosen[key] for key in (*_CANVAS, "layout")})
    first = image_input.shape_of(file, name)[0]
    (outputs,) = trial_run.outputs(file, tensor, [first if isinstance(first, int) else 1], role)
    return {output: array.shape for output, array in outputs.items()}


def _format(file: OnnxFile, name: str, chosen: Mapping[str, Any]) -> tuple[str | None, str]:
    """Return the format if only one has such outputs, and otherwise a hint for the user.

    A YOLO's one tensor never shows it, since key points and angles look like more classes.
    """
    known = output_shapes(file, name, chosen, DETECTOR)
    arrays = {
        output: np.broadcast_to(
            np.zeros((), file.outputs[output].dtype),
            [n if isinstance(n, int) else 1 for n in shape],
        )
        for output, shape in known.items()
    }
    width, height = (Settings.parse_one(side, chosen.get(side, 1)) for side in _CANVAS)
    likely = shapes.likely_format(arrays, (width, height))
    if likely in DETECTOR_FORMATS and (shapes.by_names(arrays) or likely == "scrfd"):
        return likely, ""
    tensors = (f"{n!r} {file.outputs[n]._replace(shape=shape)}" for n, shape in known.items())
    choices = f"perhaps {likely}" if likely else ", ".join(DETECTOR_FORMATS)
    return None, f"{choices}; or raw for {', '.join(tensors)} as they are"


def _class_count(file: OnnxFile, format: str) -> int | None:
    """Return how many classes the declared shapes of a file's outputs show, if they do."""
    match format, [tensor.dims for tensor in file.outputs.values()]:
        case "classify", [[count, *_]] if count > 0:
            return count
        case "yolo", [[values, anchors]] if values > 4 and not 0 < anchors <= values:
            return values - 4
        case "yolov5" | "yolox", [[_, values]] if values > 6:  # Final rows have 6 values too.
            return values - 5
        case "detr" | "detr_sigmoid", [[_, scores], [_, 4]] | [[_, 4], [_, scores]] if scores > 0:
            return scores - (format == "detr")
    return None


def _spec(
    file: OnnxFile, name: str, settings: DetectSettings, claims: Claims, role: Role
) -> tuple[DetectorSpec, str]:
    """Return how to call the network, and the source of the limit on its batch."""
    first = image_input.shape_of(file, name)[0]
    firsts = {output: each.shape[0] for output, each in file.outputs.items() if each.shape}
    sizes = (first,) if isinstance(first, int) else ()
    # An exporter may free the input alone, or an output may have no batch dimension.
    limit = sizes[0] if sizes else int(any(isinstance(size, int) for size in firsts.values()))
    if sizes and settings.detector_batch_sizes not in (None, sizes):
        raise ValueError(
            f"{str(file.path)!r} takes exactly {first} in a batch: leave out detector_batch_sizes"
        )
    limits = {
        report.SHAPES: limit,
        f"nms=True in {claims.source}": claims.batch,
        "the NMS in its graph": None if claims.batch else _images_with_nms(file, settings),
        "its dynamic quantisation, which mixes a batch": int(file.is_dynamically_quantised),
        report.GIVEN: settings.detector_batch_size,
    }
    source = min((each for each in limits if limits[each]), key=limits.get, default="")  # type: ignore[arg-type]
    batch = limits.get(source)
    may_lack_batch = limit == 1 and (settings.is_raw or settings.detector_format == "scrfd")
    unbatched = [o for o, size in firsts.items() if may_lack_batch and size not in (1, first)]
    others = {
        each: (tensor.triton_type, tensor.dims if tensor.shape else [-1] * (1 + (each == MASK)))
        for each, tensor in file.inputs.items()
        if each != name
    }
    return DetectorSpec(file.path.name, name, others, batch, tuple(unbatched), sizes, role), source


def _images_with_nms(file: OnnxFile, settings: DetectSettings) -> int:
    """Return how many images an `nms=True` export without metadata handles, or 0 if it is none.

    Its graph has one NMS for each image. For oriented boxes that is built around a Trilu.
    """
    format = settings.detector_format
    if not (format.startswith("yolo") or (settings.is_raw and "output0" in file.outputs)):
        return 0
    return file.nms_nodes or int("Trilu" in file.operators)
