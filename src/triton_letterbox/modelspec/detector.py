"""The settings that fit a detector in the repository, and how to call it."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from triton_letterbox.core.selection import Names
from triton_letterbox.core.settings import DTYPES, DetectSettings
from triton_letterbox.modelspec import config
from triton_letterbox.modelspec.declared import Declared
from triton_letterbox.networks import report
from triton_letterbox.networks.interface import (
    MASK,
    SIZES,
    DetectorSpec,
    Tensors,
    fits,
    require_a_usable_mask,
)
from triton_letterbox.networks.role import DETECTOR, Role
from triton_letterbox.postprocess import require_settings, shapes

log = logging.getLogger(__name__)

_USUAL_INPUT = "images"
_SECOND_TENSOR = ": check --second-width, --second-height, --second-dtype and --second-layout"
_PIXEL_SETTINGS = {"preset", "preprocessor", "fit", "mean", "std"}
# What the detectors of a format usually take, where that is not the default preset.
_USUAL_PIXELS = {
    "yolox": "--preset yolox",
    "detr": "--preset rtdetr with ImageNet's --mean and --std",
    "detr_sigmoid": "--preset rtdetr, and for some ImageNet's --mean and --std",
    "rtdetr": "--preset rtdetr",
    "ultralytics_rtdetr": "--fit stretch",
    "classify": "--preprocessor, or --preset imagenet",
    "mmdeploy": "--preset rtmdet, or the --mean and --std of its training",
    "scrfd": "--preset scrfd",
}


def fitting_settings(found: Declared) -> Mapping[str, Any]:
    """Return those of `dtype`, `layout`, `width` and `height` that the detector's input fixes."""
    name = found.image_input()
    if name is None:
        return {}
    data_type, dims = found.inputs[name]
    dtype = data_type.removeprefix("TYPE_").lower()
    height, width = dims[1:] if len(dims) == 3 and dims[0] == 3 else (-1, -1)
    layout = {}
    if len(dims) == 3 and dims[0] != 3 and dims[2] == 3:
        (height, width), layout = dims[:2], {"layout": "nhwc"}
    sides = {side: size for side, size in (("width", width), ("height", height)) if size > 0}
    return sides | layout | ({"dtype": dtype} if dtype in DTYPES else {})


def completed(found: Declared, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return `chosen` with what the detector's input fixes, and then what its metadata says."""
    chosen = {**fitting_settings(found), **chosen}
    chosen |= found.claims.beneath(chosen)
    found.claims.require_usable(f"the detector {chosen['detector']!r}", chosen)
    return chosen


def left_to_metadata(found: Declared, given: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    """Return the settings that a detector's metadata adds to a stored model's parameters."""
    if not found.claims.source:
        return ()
    added = found.claims.beneath(given)
    found.claims.require_usable(f"the detector {given['detector']!r}", {**added, **given})
    return added.items()


def steady_size(found: Declared, settings: DetectSettings, most: int) -> int | None:
    """Return the batch size to pad every call to, if changes of size would slow the detector.

    `most` is the largest batch that the caller has. Only a full batch is never joined to another.
    """
    if not found.replans or found.is_exact or settings.stride or settings.device == "cpu":
        return None
    if not (found.inputs or found.batch):  # It may take only one image.
        return None
    limits = found.batch, found.claims.batch, settings.detector_batch_size, most
    size = found.batch if found.merges else min(filter(None, limits))
    return None if size == 1 else size


def _batches(
    who: str, found: Declared, settings: DetectSettings
) -> tuple[int | None, tuple[int, ...]]:
    """Return the most real images for one call, and the sizes that calls are padded to."""
    sizes, most = settings.detector_batch_sizes or (), found.batch
    if found.is_exact and most and sizes not in ((), (most,)):
        raise ValueError(f"{who} takes exactly {most} in a batch: leave out detector_batch_sizes")
    if most and sizes and sizes[-1] > max(most, settings.detector_batch_size or 0):
        raise ValueError(f"{who} takes at most {most} in a batch: lower detector_batch_sizes")
    # A batcher joins nothing to a full batch, so no real image is pushed past the export's limit.
    if most and (found.merges_too_many or (found.is_exact and most > 1)):
        sizes = (most,)
    limits = settings.detector_batch_size or most, found.claims.batch, *sizes[-1:]
    return min(filter(None, limits), default=None), sizes


def check(found: Declared, settings: DetectSettings, role: Role = DETECTOR) -> DetectorSpec:
    """Return how to call the detector. Raises ValueError if it cannot take what `settings` make."""
    who, others = role.who(settings.detector), dict(found.inputs)
    name = settings.detector_input or found.image_input() or _USUAL_INPUT
    if found.inputs:
        if name not in found.inputs:
            raise ValueError(f"{who} has no input {name!r}, only {', '.join(found.inputs)}")
        (wanted_type, wanted_dims), (data_type, dims) = others.pop(name), config.tensor_of(settings)
        if wanted_type != data_type or not fits(wanted_dims, dims):
            raise ValueError(
                f"{who} takes {name!r} as {wanted_type} {wanted_dims}, but with these settings it "
                f"is {data_type} {dims}" + (role is not DETECTOR) * _SECOND_TENSOR
            )
    elif settings.detector_format == "rtdetr":
        others[SIZES] = "TYPE_INT64", [2]
    if unknown := [each for each in others if each not in (SIZES, MASK)]:
        raise ValueError(
            f"{who} also needs {unknown[0]!r}. Beside the image, it can get {SIZES} and {MASK}"
        )
    require_a_usable_mask(who, others, settings, role)
    require_settings(settings)
    batch, sizes = _batches(who, found, settings)
    unbatched = found.unbatched if settings.detector_format in ("raw", "scrfd") else ()
    return DetectorSpec(settings.detector, name, others, batch, unbatched, sizes, role)


def report_for(
    found: Declared,
    given: Collection[str],
    chosen: Mapping[str, Any],
    spec: DetectorSpec,
    names: Names,
) -> list[str]:
    """Return the lines that tell a user which of the `chosen` settings were not `given`."""
    settings, claims = DetectSettings.parse(chosen), found.claims
    sources = dict.fromkeys(chosen, claims.source)
    sources |= dict.fromkeys(fitting_settings(found), report.SHAPES)
    sources |= dict.fromkeys(given, report.GIVEN)
    sources["names"] = report.GIVEN if settings.labels else claims.source * bool(names)
    note = ""
    if found.merges_too_many:
        note = f"it {found.why_unsafe}, so export it with batch={found.batch} to save the padding"
    elif spec.sizes and not found.is_exact and "detector_batch_sizes" not in given:
        note = "the padding is for a GPU: on a CPU, give --detector-batch-sizes none"
    return report.lines(spec.name, settings, spec, names, sources, note)


def require_a_format(found: Declared, name: str) -> None:
    """Raises ValueError if the names of its outputs show that the default is wrong."""
    ranks = {output: np.empty([0] * (1 + len(dims))) for output, (_, dims) in found.outputs.items()}
    if likely := shapes.by_names(ranks):
        raise ValueError(f"the detector {name!r} is no YOLO: give --detector-format {likely}")


def warn_of_pixels(format: str, chosen: Collection[str]) -> None:
    """Warn if a format that usually needs a preset has none. That would only give worse boxes."""
    if format in _USUAL_PIXELS and not _PIXEL_SETTINGS & set(chosen):
        log.warning(
            "no preset was given, so the detector gets Ultralytics' letterbox. One of the format "
            "%s usually needs %s",
            format,
            _USUAL_PIXELS[format],
        )


def own_outputs(outputs: Tensors, name: str) -> Tensors:
    """Return the detector's outputs as they must be declared beside ours. Raises ValueError."""
    if not outputs:
        raise ValueError(f"the outputs of the detector {name!r} must be in its config.pbtxt")
    if taken := [output for output in outputs if output in config.FACTS]:
        raise ValueError(f"the detector's output {taken[0]!r} has the name of one of ours")
    return {output: (kind, dims or [1]) for output, (kind, dims) in outputs.items()}
