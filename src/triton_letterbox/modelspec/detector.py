"""What a detector takes and gives, as far as its config.pbtxt says."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from triton_letterbox.core.settings import DTYPES, DetectSettings
from triton_letterbox.modelspec import config, pbtxt
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.networks.interface import MASK, SIZES, DetectorSpec, Tensors
from triton_letterbox.postprocess import shapes

log = logging.getLogger(__name__)

_USUAL_INPUT = "images"
_PIXEL_SETTINGS = {"preset", "preprocessor", "fit", "mean", "std"}
# What the detectors of a format usually take, where that is not the default preset.
_USUAL_PIXELS = {
    "yolox": "--preset yolox",
    "detr": "--preset rtdetr with ImageNet's --mean and --std",
    "detr_sigmoid": "--preset rtdetr, and for some ImageNet's --mean and --std",
    "rtdetr": "--preset rtdetr",
    "ultralytics_rtdetr": "--fit stretch",
}


class Declared(NamedTuple):
    """A detector's tensors as its config.pbtxt declares them, without the batch dimension.

    They are empty where Triton is left to complete the configuration.
    """

    inputs: Tensors
    outputs: Tensors
    batch: int | None  # the most images in a request; None is any or unknown
    batches: bool  # its max_batch_size is over 0
    unbatched: Collection[str] = ()  # outputs that have no batch dimension, as SCRFD's

    def image_input(self) -> str | None:
        return next((name for name in self.inputs if name not in (SIZES, MASK)), None)


def declared(folder: Path, config_name: str | None = None) -> Declared:
    """Read the model in `folder`. Raises ValueError if it cannot take a batch of our tensors.

    `config_name` is a --model-config-name, by default that of the server that runs this process.
    """
    if config_name is None:
        config_name = (ServerFlags.of_parent() or ServerFlags()).config_name
    if not pbtxt.path_of(folder, config_name).exists():
        return Declared({}, {}, None, False)
    model = pbtxt.read(folder, config_name)
    inputs = pbtxt.tensors(each for each in model.input if not each.optional or each.name == MASK)
    outputs = pbtxt.tensors(model.output)
    if model.max_batch_size:
        return Declared(inputs, outputs, model.max_batch_size, True)
    for name, (_, dims) in inputs.items():
        if name not in (SIZES, MASK) and len(dims) == 3:
            raise ValueError(
                f"the detector {folder.name!r} takes {name!r} as {dims}, with no batch dimension: "
                f"give it a max_batch_size, or dims of {[1, *dims]} and no reshape"
            )
    first = max((dims[0] for _, dims in inputs.values() if len(dims) == 4), default=-1)
    if first > 1:
        raise ValueError(
            f"the detector {folder.name!r} takes exactly {first} images: export it for one, or for "
            "any number"
        )
    whole = {name: each for name, each in outputs.items() if first == 1 and each[1][:1] != [1]}
    inputs, outputs = ({n: (t, dims[1:]) for n, (t, dims) in g.items()} for g in (inputs, outputs))
    return Declared(inputs, outputs | whole, 1 if first == 1 else None, False, whole.keys())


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


def check(found: Declared, settings: DetectSettings) -> DetectorSpec:
    """Return how to call the detector. Raises ValueError if it cannot take what `settings` make."""
    who, others = f"the detector {settings.detector!r}", dict(found.inputs)
    name = settings.detector_input or found.image_input() or _USUAL_INPUT
    if found.inputs:
        if name not in found.inputs:
            raise ValueError(f"{who} has no input {name!r}, only {', '.join(found.inputs)}")
        (wanted_type, wanted_dims), (data_type, dims) = others.pop(name), config.tensor_of(settings)
        if wanted_type != data_type or not config.fits(wanted_dims, dims):
            raise ValueError(
                f"{who} takes {name!r} as {wanted_type} {wanted_dims}, but with these settings it "
                f"is {data_type} {dims}"
            )
    elif settings.detector_format == "rtdetr":
        others[SIZES] = "TYPE_INT64", [2]
    if unknown := [each for each in others if each not in (SIZES, MASK)]:
        raise ValueError(
            f"{who} also needs {unknown[0]!r}. Beside the image, it can get {SIZES} and {MASK}"
        )
    is_padded = settings.fit == "contain" or not settings.enlarge
    if MASK in others and is_padded and settings.anchor != "top_left":
        raise ValueError(f"{who} takes a {MASK}, and so needs anchor=top_left or fit=stretch")
    if MASK in others and len(others[MASK][1]) != 2:
        raise ValueError(f"{who} takes {MASK} as {others[MASK][1]}, and not as [height, width]")
    batch = settings.detector_batch_size or found.batch
    unbatched = found.unbatched if settings.is_raw else ()
    return DetectorSpec(settings.detector, name, others, batch, unbatched)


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


def own_outputs(found: Declared, name: str) -> Tensors:
    """Return the detector's outputs as they must be declared beside ours. Raises ValueError."""
    if not found.outputs:
        raise ValueError(f"the outputs of the detector {name!r} must be in its config.pbtxt")
    if taken := [output for output in found.outputs if output in config.FACTS]:
        raise ValueError(f"the detector's output {taken[0]!r} has the name of one of ours")
    return {output: (kind, dims or [1]) for output, (kind, dims) in found.outputs.items()}
