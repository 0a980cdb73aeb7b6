"""Writing model repositories."""

import logging
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import DetectSettings, Settings
from triton_letterbox.modelspec import config, detector, json_model, pbtxt, templates

log = logging.getLogger(__name__)

LETTERBOX, DETECT, ENSEMBLE = "letterbox", "detect", "ensemble"
_MAPPING_BACK = ("shift", "scale", "source_size")
_STATUS_OUTPUTS = ("status", "info")
_LETTERBOX_SETTINGS = frozenset(each.name for each in fields(Settings))

Files = dict[Path, str]


def letterbox_settings(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return `chosen` without the settings that only `detect` has."""
    return {name: value for name, value in chosen.items() if name in _LETTERBOX_SETTINGS}


def _model(folder: Path, settings: Settings, text: str) -> Files:
    return {folder / "config.pbtxt": text, folder / "1" / "model.py": templates.model_py(settings)}


def _store(files: Files) -> None:
    """Write the files, or raise SetupError and write none if one exists with other content.

    A file that the first release wrote for the same settings stays as it is.
    """
    for path, text in files.items():
        same = map(str.encode, templates.as_earlier_releases_wrote(text))
        if path.exists() and path.read_bytes() not in same:
            raise SetupError(
                f"{str(path)!r} exists with other content: edit it, or remove it first"
            )
    for path, text in files.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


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
    _store(_model(repository / name, settings, text))
    return repository / name


def _settings_for_detector(
    repository: Path, chosen: Mapping[str, Any], *names: str
) -> tuple[dict[str, Any], DetectSettings, detector.Declared]:
    """Complete `chosen` with the canvas and dtype that the detector's configuration fixes.

    Returns the completed values, their parsed settings, and what the detector declares. `names` are
    the models about to be written, none of which may have the detector's name.
    """
    folder = repository / DetectSettings(detector=chosen["detector"]).detector
    if folder.name in names:
        raise ValueError(f"the detector is named {folder.name!r} too: give another --name")
    found = detector.declared(folder, config_name="")
    if pbtxt.path_of(folder).exists():
        file = pbtxt.load(folder)
        for each in file.unknown:
            log.warning("%s, which is ignored here", file.describe(each))
    chosen = {**detector.fitting_settings(found), **chosen}
    return chosen, DetectSettings.parse(chosen), found


def write_detect(repository: Path, chosen: Mapping[str, Any], name: str = DETECT) -> Path:
    """Write the detect model in front of the detector in `chosen`, and return its folder."""
    chosen, settings, found = _settings_for_detector(repository, chosen, name)
    if "detector_format" not in chosen:
        detector.require_a_format(found, settings.detector)
    called = detector.check(found, settings)
    own = detector.own_outputs(found, called.name) if settings.is_raw else {}
    text = templates.config_text(chosen, outputs=own | config.detect_outputs(settings))
    files = _model(repository / name, settings, text)
    if not pbtxt.path_of(repository / name).exists():  # a stored repository gains no model
        files |= json_model.files_beside(repository / name, settings.is_raw)
    _store(files)
    detector.warn_of_pixels(settings.detector_format, chosen)
    if not (repository / called.name).is_dir():
        log.warning("there is no model %r in %r yet", called.name, str(repository))
    elif not found.inputs:
        log.warning(
            "the config.pbtxt of %r lists no input, so it gets batches of %d x %d as %r. If that "
            "is wrong, set detector_batch_size, width, height or detector_input",
            called.name,
            settings.width,
            settings.height,
            called.input,
        )
    return repository / name


def write_ensemble(repository: Path, chosen: Mapping[str, Any], name: str = ENSEMBLE) -> Path:
    """Write the letterbox model and its ensemble with the detector. Return the latter's folder."""
    if name == LETTERBOX:
        raise ValueError(f"the ensemble's first step is named {name!r}: give another --name")
    if unused := sorted(chosen.keys() - _LETTERBOX_SETTINGS - {"detector", "detector_input"}):
        raise ValueError(f"an ensemble returns the detector's own outputs: leave out {unused[0]}")
    chosen, settings, found = _settings_for_detector(repository, chosen, name, LETTERBOX)
    called, its_outputs = (
        detector.check(found, settings),
        detector.own_outputs(found, settings.detector),
    )
    if called.other_inputs or not found.batches:
        raise ValueError(
            "an ensemble needs a detector with one input and a max_batch_size over 0: leave out "
            "--ensemble"
        )
    status_outputs = _STATUS_OUTPUTS if settings.on_error == "mark" else ()
    facts = templates.ours(settings, (*_MAPPING_BACK, *status_outputs))
    own = letterbox_settings(chosen)
    files = _model(repository / LETTERBOX, Settings.parse(own), templates.config_text(own))
    text = templates.ensemble_text(LETTERBOX, facts, called, its_outputs)
    # Triton wants a version's folder, and git would not keep an empty one.
    _store(
        files | {repository / name / "config.pbtxt": text, repository / name / "1" / ".keep": ""}
    )
    return repository / name
