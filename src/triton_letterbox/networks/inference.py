"""Completing the settings for an ONNX file, from its shapes and its metadata."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from triton_letterbox.core.labels import read_labels
from triton_letterbox.core.selection import Names
from triton_letterbox.core.settings import DTYPES, DetectSettings
from triton_letterbox.networks import onnx_file, ultralytics
from triton_letterbox.networks.interface import MASK, SIZES, DetectorSpec
from triton_letterbox.networks.onnx_file import OnnxFile


class Described(NamedTuple):
    """An ONNX file, and how to use it."""

    file: OnnxFile
    chosen: dict[str, Any]
    settings: DetectSettings
    spec: DetectorSpec
    names: Names
    report: list[str]


def describe(path: str | os.PathLike[str], chosen: Mapping[str, Any]) -> Described:
    """Complete `chosen` for the ONNX file at `path`. Raises SetupError or ValueError."""
    file = onnx_file.read(path)
    name = next(name for name in file.inputs if name not in (SIZES, MASK))
    dtype, (first, _, height, width) = file.inputs[name]
    export = ultralytics.read(file.metadata) or ultralytics.Export({}, {}, None)
    fixed = {k: v for k, v in {"width": width, "height": height}.items() if isinstance(v, int)}
    fixed |= {"dtype": word for word, each in DTYPES.items() if each == dtype}
    chosen = {**export.settings, **fixed, **chosen, "detector": file.path}
    settings = DetectSettings.parse(chosen)
    sizes = (first,) if isinstance(first, int) else ()
    batch = min(filter(None, (*sizes, export.batch, settings.detector_batch_size)), default=None)
    known = {SIZES: ("TYPE_INT64", [2]), MASK: ("TYPE_INT64", [-1, -1])}
    others = {each: known[each] for each in file.inputs if each in known}
    spec = DetectorSpec(file.path.name, name, others, batch, (), sizes)
    names = read_labels(Path(settings.labels)) if settings.labels else export.names
    return Described(file, chosen, settings, spec, names, [])
