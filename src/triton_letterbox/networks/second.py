"""The settings of the second model, which gets a crop of each detection.

It is described as a detector is, by settings of its own without the `second_` before their names.
"""

import logging
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from triton_letterbox.core.presets import Preset
from triton_letterbox.core.selection import Names
from triton_letterbox.core.settings import SECOND_SETTINGS, DetectSettings, Settings
from triton_letterbox.networks import inference, trial_run
from triton_letterbox.networks.claims import Claims
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.interface import DetectorSpec, Tensors
from triton_letterbox.networks.role import SECOND

log = logging.getLogger(__name__)

_ARCFACE = Claims(
    "ArcFace's defaults",
    {"fit": "stretch", "fill": (0, 0, 0), "mean": (127.5,) * 3, "std": (127.5,) * 3},
    {"width": 112, "height": 112},
)
_FACE_SIDES = 112, 128  # ArcFace's template is defined for the multiples of these


class Second(NamedTuple):
    """A second model, and how to use it.

    Attributes:
        settings: its own pixels, canvas and tensor, and a `detector_format` of classify or raw. The
            device, the budgets, `exif` and `background` are the detector's.
        outputs: the Triton types and dims of its outputs, without the batch.
        described: its ONNX file, or None if it is another model of the server.
        report: lines for the user, which say what was inferred and from what.
        chosen: those of its `settings` that were given or inferred, with no `preprocessor`.
    """

    settings: DetectSettings
    spec: DetectorSpec
    names: Names
    outputs: Tensors
    described: Described | None
    report: list[str]
    chosen: Mapping[str, Any] = {}

    @property
    def is_classifier(self) -> bool:
        return not self.settings.is_raw


def given_settings(settings: DetectSettings, folder: Path = Path()) -> dict[str, Any]:
    """Return what the detector's `settings` fix of the second model's own.

    The relative paths of its labels and its preprocessor start at `folder`.
    """
    shared = {each.name for each in fields(Settings)} - {
        *SECOND_SETTINGS,
        *Preset._fields,
        "stride",
    }
    given: dict[str, Any] = {n: settings.text(n) for n in (*shared, "exif", "fuse_convolutions")}
    for own, name in SECOND_SETTINGS.items():
        if (value := getattr(settings, name)) != getattr(DetectSettings, name):
            given[own] = folder / value if own in ("labels", "preprocessor") else value
    return given


def defaults_for(settings: DetectSettings) -> Claims:
    """Return the preprocessing that applies where neither the user nor the model gives any."""
    return _ARCFACE if settings.second_crop == "face" else Claims()


def _require_a_classifier(who: str, outputs: Tensors, settings: DetectSettings) -> None:
    scores = [outputs["logits"]] if "logits" in outputs else [*outputs.values()]
    kind, dims = scores[0]
    is_float = kind.startswith("TYPE_FP")
    if len(scores) > 1 or not (is_float and dims) or any(size not in (1, -1) for size in dims[1:]):
        listed = ", ".join(f"{name!r} {kind} {dims}" for name, (kind, dims) in outputs.items())
        raise ValueError(
            f"{who} gives {listed} for a crop, and a classifier gives one row of scores: give "
            "--second-format raw, without --second-labels"
        )
    if dims[0] == 1 and settings.score_activation not in ("none", "sigmoid"):
        raise ValueError(f"{who} has one score: give --second-score-activation none or sigmoid")


def require_usable(second: Second, crop: str) -> None:
    """Raise ValueError, with the fix, if a second model cannot work with this `second_crop`."""
    who, own = second.spec.who, second.settings
    if second.spec.unbatched:
        raise _unbatched(who, next(iter(second.spec.unbatched)))
    if texts := [name for name, (kind, _) in second.outputs.items() if kind == "TYPE_STRING"]:
        raise ValueError(f"{who} gives {texts[0]!r} as text: export it with numbers alone")
    is_aligned = own.width == own.height and any(own.width % side == 0 for side in _FACE_SIDES)
    if crop == "face" and not is_aligned:
        raise ValueError(
            f"--second-crop face needs a square whose side is a multiple of 112 or 128, and {who} "
            f"takes {own.width} x {own.height}: give --second-width and --second-height, or "
            "--second-crop box"
        )
    if crop == "face" and (own.filter != "linear" or own.fit in ("crop", "squash")):
        log.warning(
            "%s has fit=%s and filter=%s, but a face is placed by its key points, and always with "
            "the linear filter",
            who,
            own.fit,
            own.filter,
        )
    if second.is_classifier:
        _require_a_classifier(who, second.outputs, own)
    elif own.labels:
        log.warning("second_labels cannot apply: the format raw returns the model's own outputs")


def _unbatched(who: str, output: str) -> ValueError:
    return ValueError(
        f"the output {output!r} of {who} has no row for each crop: export it with a batch dimension"
    )


def require_rows(spec: DetectorSpec, shapes: Mapping[str, tuple[Any, ...]], count: int) -> None:
    """Raise ValueError unless outputs of these `shapes` may have a row for `count` crops each."""
    for name, shape in shapes.items():
        if not shape or (isinstance(shape[0], int) and shape[0] != count):
            raise _unbatched(spec.who, name)


def _outputs_of(described: Described) -> Tensors:
    """Return a file's outputs, with the sizes that they have on its canvas."""
    file, spec = described.file, described.spec
    try:
        shapes = inference.output_shapes(file, spec.input, described.chosen, SECOND)
    except trial_run.NotOnTheCpu:
        if not all(each.shape for each in file.outputs.values()):
            raise
        shapes = {name: each.shape for name, each in file.outputs.items()}
    require_rows(spec, shapes, spec.size_for(1))
    return {
        name: (each.triton_type, each._replace(shape=shapes[name]).dims)
        for name, each in file.outputs.items()
    }


def describe_second(settings: DetectSettings, folder: Path = Path()) -> Second:
    """Describe the ONNX file that `second_model` names. Relative paths start at `folder`.

    Raises SetupError for a file that cannot be used, and ValueError, with the option to give, if a
    setting is wrong or cannot be told.
    """
    assert settings.second_model
    path, given = folder / settings.second_model, given_settings(settings, folder)
    described = inference.describe(path, given, SECOND, defaults_for(settings))
    own, spec, outputs = described.settings, described.spec, _outputs_of(described)
    second = Second(
        own, spec, described.names, outputs, described, described.report, described.chosen
    )
    require_usable(second, settings.second_crop)
    return second
