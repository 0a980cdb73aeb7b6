"""The second model of a detect model: a file in its version folder, or a model beside it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from triton_letterbox.core import colours, preprocessor
from triton_letterbox.core.labels import read_labels
from triton_letterbox.core.settings import SECOND_SETTINGS, DetectSettings
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import config, declared, detector, onnx_detector, stored
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.modelspec.onnx_detector import Files
from triton_letterbox.networks import hub_config, inference, preflight, report
from triton_letterbox.networks.batch_sizes import MOST_CROPS
from triton_letterbox.networks.interface import Tensors
from triton_letterbox.networks.role import SECOND
from triton_letterbox.networks.second import (
    Second,
    defaults_for,
    describe_second,
    given_settings,
    require_usable,
)
from triton_letterbox.pipeline.memory_split import crop_rows

_FOLDER = "second"  # in a version folder, so that no name there is one of the detector's

Say = Callable[[list[str]], None]


def _beside(
    settings: DetectSettings, model: Path, start: Path, flags: ServerFlags | None
) -> Second:
    """Describe the second model that stands beside the detect model in the folder `model`.

    Relative paths start at `start`.
    """
    name = str(settings.second_model)
    folder, who = model.parent / name, SECOND.who(name)
    if name == model.name:
        raise ValueError(f"the model {name!r} cannot be its own second model")
    if not folder.is_dir():
        raise ValueError(
            f"{who} is not in the repository: add it, or give --second-model an ONNX file"
        )
    if stored.is_ours(folder):
        raise ValueError(f"{who} takes files, and not a tensor: give --second-model a network")
    found, given = declared.read(folder, flags, SECOND), given_settings(settings, start)
    if not (found.inputs and found.outputs):
        raise ValueError(f"the input and the outputs of {who} must be in its config.pbtxt")
    sources, claims = dict.fromkeys(given, report.GIVEN), found.claims
    chosen = inference.joined(given, detector.fitting_settings(found), report.SHAPES, sources)
    path = given.get("preprocessor")
    if not (path or claims.pixels or inference.tells_pixels(given)):
        path = preprocessor.find(found.version_folder) or preprocessor.find(folder)
    if path:
        shapes = {
            n: (None, *(d if d > 0 else None for d in e[1])) for n, e in found.outputs.items()
        }
        with hub_config.belonging_to(name, path, SECOND):
            chosen, claims = inference.with_config(
                path, chosen, claims, sources, lambda _: shapes, SECOND
            )
    claims = claims.of_a_second_model(given)
    chosen = inference.with_claims(chosen, given, claims, defaults_for(settings), sources)
    claims.require_usable(who, chosen, SECOND)
    inference.require_complete(who, inference.missing_pixels(chosen, SECOND))
    own = DetectSettings.parse(chosen)
    # The number of crops differs from call to call, and Triton's ONNX backend is slow to follow it.
    size = detector.steady_size(found, own, min(crop_rows(own), MOST_CROPS))
    if size and cuda.gpu_count():
        own = DetectSettings.parse(chosen | {"detector_batch_sizes": size})
    spec = detector.check(found, own, SECOND)._replace(unbatched=found.unbatched)
    names = read_labels(Path(own.labels)) if own.labels else claims.names
    sources["names"] = repr(own.labels) if own.labels else claims.source * bool(names)
    lines = report.lines(name, own, spec, names, sources)
    second = Second(own, spec, names, found.outputs, None, lines, chosen)
    require_usable(second, settings.second_crop)
    if own.labels and second.is_classifier:
        _, (count, *_) = found.outputs.get("logits") or next(iter(found.outputs.values()))
        claims.warn_of_labels(who, names, max(count, 0))
    return second


def stored_second(
    settings: DetectSettings, version: Path, flags: ServerFlags | None = None
) -> Second:
    """Describe the second model of the detect model whose version folder is `version`.

    `flags` are those of its server, by default the one that runs this process. Raises ValueError or
    SetupError, with the fix. `config.check_second_outputs` compares it with the declared outputs.
    """
    name = str(settings.second_model)
    is_a_model = "/" not in name and (version.parent.parent / name).is_dir()
    if (version / name).is_file() or (name.lower().endswith(".onnx") and not is_a_model):
        return describe_second(settings, version)
    return _beside(settings, version.parent, version, flags)


class Kept(NamedTuple):
    """What a detect model stores for its second model."""

    settings: dict[str, Any]
    files: Files
    outputs: Tensors

    def in_place_of(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Return the detect model's `chosen` settings, with those to store for its second model."""
        return {
            k: v for k, v in chosen.items() if k not in SECOND_SETTINGS.values()
        } | self.settings

    def beside(self, files: Files) -> Files:
        """Return the detector's `files` with the second model's. Raises ValueError on a clash."""
        taken = {*self.files, *(folder for path in self.files for folder in path.parents)}
        if clashes := sorted(taken & files.keys()):
            raise ValueError(
                f"the detector keeps its weights in {clashes[0].name!r}, a name that the second "
                "model needs: export it again under another name"
            )
        return files | self.files


def kept_in(
    version: Path,
    settings: DetectSettings,
    say: Say | None = None,
    repository: Path | None = None,
    flags: ServerFlags | None = None,
) -> Kept:
    """Check the second model that a user's `settings` name, and return what `version` must hold.

    Nothing else is then needed outside the `repository`, which by default is that of `version`.
    `say` is given the report. Raises SetupError or ValueError if the model would not work.
    """
    if not settings.second_model:
        return Kept({}, {}, {})
    repository, folder = repository or version.parent.parent, version / _FOLDER
    if onnx_detector.file_for(settings.second_model, repository):
        second = describe_second(settings)
        assert second.described
        preflight.require_runnable(second.described)
        own, files = onnx_detector.stored_in(folder, second.described)
        own["detector"] = f"{_FOLDER}/{own['detector']}"
    else:
        second = _beside(settings, repository / version.parent.name, Path(), flags or ServerFlags())
        labels, files = onnx_detector.labels_in(folder, second.names) if second.names else ({}, {})
        own = {k: v for k, v in second.chosen.items() if k != "labels"} | labels
    if "labels" in own:
        own["labels"] = f"{_FOLDER}/{own['labels']}"
    colours.warn_of_units(second.settings)
    if say:
        say(second.report)
    renamed = {name: own[key] for key, name in SECOND_SETTINGS.items() if key in own}
    return Kept(renamed, files, config.second_outputs(second))
