"""Writing model repositories."""

import contextlib
import filecmp
import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.labels import read_labels
from triton_letterbox.core.selection import selection_of
from triton_letterbox.core.settings import DetectSettings, Settings, without_effect
from triton_letterbox.modelspec import (
    config,
    declared,
    detector,
    json_model,
    onnx_detector,
    pbtxt,
    second,
    templates,
)
from triton_letterbox.modelspec.declared import Declared
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.modelspec.onnx_detector import Files
from triton_letterbox.modelspec.second import Say
from triton_letterbox.networks.inference import Described, second_classes
from triton_letterbox.networks.interface import Tensors

log = logging.getLogger(__name__)

LETTERBOX, DETECT, ENSEMBLE = "letterbox", "detect", "ensemble"
_CONFIG = "config.pbtxt"
_MAPPING_BACK = ("shift", "scale", "source_size")
_STATUS_OUTPUTS = ("status", "info")
_LETTERBOX_SETTINGS = frozenset(each.name for each in fields(Settings))


def letterbox_settings(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return `chosen` without the settings that only `detect` has."""
    return {name: value for name, value in chosen.items() if name in _LETTERBOX_SETTINGS}


def _model(folder: Path, settings: Settings, text: str) -> Files:
    return {folder / _CONFIG: text, folder / "1" / "model.py": templates.model_py(settings)}


def _holds(path: Path, content: str | Path) -> bool:
    """Return whether a file has this content. A text may be as the first release wrote it."""
    if isinstance(content, Path):
        return filecmp.cmp(path, content, shallow=False)
    return path.read_bytes() in map(str.encode, templates.as_earlier_releases_wrote(content))


def store(files: Files, link: bool = False) -> None:
    """Write the files, or raise SetupError and write none if one exists with other content.

    With `link`, a link stands for each copy.
    """
    for path, content in files.items():
        if path.exists() and not _holds(path, content):
            raise SetupError(
                f"{str(path)!r} exists with other content: edit it, or remove it first"
            )
    # The copies come first, so that a server that watches the folder never sees half a model.
    for path, content in sorted(files.items(), key=lambda each: isinstance(each[1], str)):
        if path.exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif link:
            path.symlink_to(content.resolve())
        else:
            _copy(content, path)


def _copy(source: Path, target: Path) -> None:
    """Copy a file, and leave no part of it if that fails, so that `init` can be run again."""
    try:
        shutil.copyfile(source, target)
    except BaseException:
        target.unlink(missing_ok=True)
        raise


def write(
    repository: Path, chosen: Mapping[str, Any], name: str = LETTERBOX, for_our_client: bool = False
) -> Path:
    """Write the letterbox model with the `chosen` settings, and return its folder.

    Under `preset=dali` it has that pipeline's tensors alone, unless it is also `for_our_client`.
    """
    settings, outputs, input_name = Settings.parse(chosen), None, templates.USUAL_INPUT
    if settings.preset == "dali":
        names = config.DALI_OUTPUTS + (config.USUAL_OUTPUTS if for_our_client else ())
        if settings.on_error == "mark":
            names += ("status",)
        outputs, input_name = templates.ours(settings, names), config.DALI_INPUT
    text = templates.config_text(chosen, outputs=outputs, input_name=input_name)
    store(_model(repository / name, settings, text))
    return repository / name


def _declared(repository: Path, chosen: Mapping[str, Any], *names: str) -> Declared:
    """Read the detector. `names` are the models about to be written, and must differ from it."""
    folder = repository / DetectSettings(detector=chosen["detector"]).detector
    if folder.name in names:
        raise ValueError(f"the detector is named {folder.name!r} too: give another --name")
    found = declared.read(folder, ServerFlags())
    if found.mixes_images and found.batch != 1:
        log.warning(
            "the detector %r is quantised dynamically, so an image's result depends on the others "
            "in its batch: give it a max_batch_size of 1",
            folder.name,
        )
    if pbtxt.path_of(folder).exists():
        file = pbtxt.load(folder)
        for each in file.unknown:
            log.warning("%s, which is ignored here", file.describe(each))
    return found


def _as_first_released(
    folder: Path, found: Declared, chosen: Mapping[str, Any], text_for: Callable[[Any], str]
) -> dict[str, Any] | None:
    """Return the settings of the model in `folder`, if the first release wrote it for `chosen`.

    That release took nothing from a detector's metadata or its ONNX file, and padded no batch.
    """
    if (path := pbtxt.path_of(folder)).exists():
        for settings in {**detector.fitting_settings(found), **chosen}, dict(chosen):
            with contextlib.suppress(ValueError):
                if _holds(path, text_for(settings)):
                    return settings
    return None


def _detect_files(
    folder: Path, chosen: Mapping[str, Any], own: Tensors, instances: int, kept: second.Kept | None
) -> Files:
    """Return the texts of a detect model. `own` are the detector's outputs, for the format raw."""
    outputs = own | config.detect_outputs(settings := DetectSettings.parse(chosen))
    if kept and kept.outputs:
        chosen, outputs = kept.in_place_of(chosen), outputs | kept.outputs
    files = _model(folder, settings, templates.config_text(chosen, instances, outputs))
    if not pbtxt.path_of(folder).exists():  # a stored repository gains no model
        files |= json_model.files_beside(folder)
    return files


def write_onnx(
    repository: Path,
    described: Described,
    name: str = DETECT,
    link: bool = False,
    say: Say | None = None,
) -> Path:
    """Write a detect model that holds its ONNX files, or links to them, and return its folder.

    `say` is given the lines that tell how any second model will be used.
    """
    folder, instances = repository / name, templates.ONNX_INSTANCES
    chosen, files = onnx_detector.stored_in(folder / "1", described)
    chosen = templates.memory_for(instances) | chosen
    kept, own = (
        second.kept_in(folder / "1", described.settings, say),
        onnx_detector.own_outputs(described),
    )
    store(kept.beside(files) | _detect_files(folder, chosen, own, instances, kept), link)
    return folder


def write_detect(
    repository: Path,
    chosen: Mapping[str, Any],
    name: str = DETECT,
    say: Say | None = None,
) -> Path:
    """Write the detect model in front of another model, `detector`, and return its folder.

    `say` is given the lines that tell what was taken from the detector's metadata.
    """
    folder, found, given = repository / name, _declared(repository, chosen, name), chosen

    def texts(chosen: Mapping[str, Any], kept: second.Kept | None = None) -> Files:
        is_raw = DetectSettings.parse(chosen).is_raw
        own = detector.own_outputs(found.outputs, chosen["detector"]) if is_raw else {}
        return _detect_files(folder, chosen, own, templates.INSTANCES, kept)

    earlier = _as_first_released(folder, found, chosen, lambda c: str(texts(c)[folder / _CONFIG]))
    chosen = earlier or detector.completed(found, chosen)
    settings = DetectSettings.parse(chosen)
    if "detector_format" not in chosen:
        detector.require_a_format(found, settings.detector)
    size = detector.steady_size(found, settings, templates.MAX_BATCH_SIZE)
    if size and not earlier:
        chosen.setdefault("detector_batch_sizes", size)
    names, files = found.claims.names, Files()
    if settings.labels:
        names = read_labels(Path(settings.labels))
        found.claims.warn_of_labels(f"the detector {settings.detector!r}", names)
        labels, files = onnx_detector.labels_in(folder / "1", names)
        chosen |= labels
    settings = DetectSettings.parse(chosen)
    called = detector.check(found, settings)
    selection_of(settings, names)
    second_classes(settings, names)
    of_second: list[str] = []
    kept = second.kept_in(folder / "1", settings, of_second.extend)
    store(kept.beside(files) | texts(chosen, kept))
    if say and (found.claims.source or called.sizes or settings.holds_pictures):
        say(detector.report_for(found, given, chosen, called, names) + of_second)
    for warning in without_effect(given, settings):
        log.warning("%s", warning)
    detector.warn_of_pixels(settings.detector_format, chosen)
    if not (repository / called.name).is_dir():
        log.warning("there is no model %r in %r yet", called.name, str(repository))
    elif not (found.inputs or found.claims.source):
        log.warning(
            "the config.pbtxt of %r lists no input, so it gets batches of %d x %d as %r. If that "
            "is wrong, set detector_batch_size, width, height or detector_input",
            called.name,
            settings.width,
            settings.height,
            called.input,
        )
    return folder


def write_ensemble(repository: Path, chosen: Mapping[str, Any], name: str = ENSEMBLE) -> Path:
    """Write the letterbox model and its ensemble with the detector. Return the latter's folder."""
    if name == LETTERBOX:
        raise ValueError(f"the ensemble's first step is named {name!r}: give another --name")
    if unused := sorted(chosen.keys() - _LETTERBOX_SETTINGS - {"detector", "detector_input"}):
        raise ValueError(f"an ensemble returns the detector's own outputs: leave out {unused[0]}")
    first, found = repository / LETTERBOX, _declared(repository, chosen, name, LETTERBOX)
    if found.merges_too_many:
        raise ValueError(
            f"the detector {chosen['detector']!r} {found.why_unsafe}: leave out --ensemble"
        )

    def text_for(chosen: Mapping[str, Any]) -> str:
        return templates.config_text(letterbox_settings(chosen))

    raw = {**chosen, "detector_format": "raw"}
    chosen = _as_first_released(first, found, raw, text_for) or detector.completed(found, raw)
    settings = DetectSettings.parse(chosen)
    called = detector.check(found, settings)
    its_outputs = detector.own_outputs(found.outputs, settings.detector)
    if called.other_inputs or not found.batches:
        raise ValueError(
            "an ensemble needs a detector with one input and a max_batch_size over 0: leave out "
            "--ensemble"
        )
    status_outputs = _STATUS_OUTPUTS if settings.on_error == "mark" else ()
    facts = templates.ours(settings, (*_MAPPING_BACK, *status_outputs))
    files = _model(first, Settings.parse(letterbox_settings(chosen)), text_for(chosen))
    text = templates.ensemble_text(LETTERBOX, facts, called, its_outputs)
    # Triton wants a version's folder, and git would not keep an empty one.
    store(files | {repository / name / _CONFIG: text, repository / name / "1" / ".keep": ""})
    if found.replans:
        log.warning(
            "on a GPU, Triton's ONNX backend takes over a second at each change of batch size, and "
            "an ensemble cannot pad its batches: leave out --ensemble, and `detect` will"
        )
    return repository / name
