"""Serving a stored repository with other settings, through a folder of links to it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_letterbox.core import preprocessor
from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.labels import read_labels
from triton_letterbox.core.presets import Preset
from triton_letterbox.core.selection import PER_REQUEST
from triton_letterbox.core.settings import (
    SECOND_SETTINGS,
    DetectSettings,
    Settings,
    kind_for,
    without_effect,
)
from triton_letterbox.modelspec import (
    config,
    declared,
    detector,
    onnx_detector,
    pbtxt,
    repository,
    second,
    stored,
    templates,
)
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.modelspec.onnx_detector import Files
from triton_letterbox.modelspec.pbtxt import ConfigFile
from triton_letterbox.modelspec.text_layout import Editor
from triton_letterbox.networks.inference import Described, describe
from triton_letterbox.networks.interface import Tensors

log = logging.getLogger(__name__)

_OF_THE_NETWORK = (
    *("preset", "preprocessor", *Preset._fields, "stride", "background"),
    *("detector_input", "detector_batch_size", "detector_batch_sizes"),
    *("keypoint_shape", "score_activation"),
)


def _set_parameters(file: ConfigFile, editor: Editor, texts: Mapping[str, str]) -> None:
    values = {name: f"string_value: {pbtxt.quoted(text)}" for name, text in texts.items()}
    written = set()
    for entry in file.layout.messages("parameters"):
        if (name := file.key_of(entry)) in values:
            written.add(name)
            for value in entry.messages("value"):
                editor.replace(value, values[name], "string_value")
            if not entry.messages("value"):
                editor.add(entry, f"value {{ {values[name]} }}")
    for name in sorted(values.keys() - written):
        editor.add(file.layout, f'parameters {{ key: "{name}" value {{ {values[name]} }} }}')


def _set_outputs(file: ConfigFile, editor: Editor, before: Tensors, after: Tensors) -> None:
    """Change the types and sizes that the new settings change. A mistake or a -1 stays as it is."""
    for output, place in zip(file.model.output, file.layout.messages("output"), strict=True):
        if output.name not in after:
            continue
        declared_type, declared_dims = pbtxt.tensors([output])[output.name]
        old_type, old_dims = before.get(output.name, (declared_type, declared_dims))
        new_type, new_dims = after[output.name]
        if declared_type == old_type != new_type:
            editor.replace(place, f"data_type: {new_type}", "data_type")
        if len(declared_dims) == len(new_dims):
            sizes = zip(declared_dims, old_dims, new_dims, strict=True)
            dims = [new if size == old else size for size, old, new in sizes]
            if dims != declared_dims:
                editor.replace(place, f"dims: {dims}", "dims")


def _add_results(file: ConfigFile, editor: Editor, settings: DetectSettings) -> None:
    """Declare the results that a model lacks, such as `labels` in one from the first release."""
    has = {output.name for output in file.model.output}
    missing = {n: each for n, each in config.detect_outputs(settings).items() if n not in has}
    if missing:
        editor.add(file.layout, f"output [\n{pbtxt.tensor_lines(missing)}\n]")


def _set_device(file: ConfigFile, editor: Editor, settings: Settings) -> None:
    """Move the largest instance group to the device, and remove the others."""
    groups = dict(
        zip(file.layout.messages("instance_group"), file.model.instance_group, strict=True)
    )
    if not groups:
        editor.add(file.layout, f"instance_group {{ {templates.placement(settings)} }}")
        return
    kept = max(groups, key=lambda place: (not groups[place].passive, groups[place].count))
    for each in file.unknown:
        if any(place.start <= each.start < place.end for place in groups if place is not kept):
            raise SetupError(
                f"{file.describe(each)}, in an instance_group that --device would remove: correct "
                "it, or leave out --device"
            )
    editor.keep_only(file.layout, "instance_group", kept)
    editor.replace(kept, templates.placement(settings), "kind", "gpus")


def _warn_of_the_preset(file: ConfigFile, chosen: Mapping[str, Any], settings: Settings) -> None:
    """Warn if stored parameters override a chosen preset, as all that `init` infers would."""
    pure = Settings.parse({n: chosen[n] for n in ("preset", "channel_order") if n in chosen})
    stays = (n for n in Preset._fields if n not in chosen and settings.text(n) != pure.text(n))
    if "preset" in chosen and (kept := [f"{n}={settings.text(n)}" for n in stays]):
        log.warning(
            "%r overrides the preset %s with %s: remove those there, or give them as options too",
            str(file.path),
            settings.preset,
            " ".join(kept),
        )


def with_settings(
    file: ConfigFile, chosen: Mapping[str, Any], folder: Path, outputs: Tensors | None = None
) -> bytes:
    """Return a configuration's text with the `chosen` settings, and with no other change.

    So Triton judges the rest of the file just as it would without them. `folder` is the model's
    version folder. Any `outputs` replace those that the file declares.
    """
    parameters, editor = pbtxt.parameters(file.model), Editor(file.data)
    kind = kind_for(parameters)
    replaces = "preprocessor" in chosen and "preprocessor" in parameters
    chosen = preprocessor.expanded(chosen) | ({"preprocessor": None} if replaces else {})
    settings = config.settings_from({**parameters, **chosen}, kind, folder)
    _warn_of_the_preset(file, chosen, settings)
    if isinstance(settings, DetectSettings):
        for warning in without_effect(chosen, settings):
            log.warning("%s", warning)
    try:
        before = config.outputs(config.settings_from(parameters, kind, folder))
    except ValueError:  # the chosen settings replace a bad one
        before = {}
    _set_parameters(file, editor, {n: settings.text(n) for n in chosen if n != "device"})
    if outputs:
        editor.replace(file.layout, f"output [\n{pbtxt.tensor_lines(outputs)}\n]", "output")
    else:
        _set_outputs(file, editor, before, config.outputs(settings))
        if isinstance(settings, DetectSettings) and chosen.keys() & {"labels", "detector_format"}:
            _add_results(file, editor, settings)
    if "device" in chosen:
        _set_device(file, editor, settings)
    return editor.result()


def _with_network(
    file: ConfigFile, network: Described, version: Path
) -> tuple[dict[str, Any], Files, Tensors]:
    """Return the settings, files and outputs that put another network into a detect model.

    What the configuration says of its own network, such as the canvas, does not apply to this one.
    """
    parameters = pbtxt.parameters(file.model)
    own, files = onnx_detector.stored_in(version, network)
    reset = {n: getattr(network.settings, n) for n in _OF_THE_NETWORK if n in parameters}
    if parameters.get("detector_format") != network.settings.detector_format:
        reset |= {n: getattr(network.settings, n) for n in PER_REQUEST if n in parameters}
    own = reset | ({"labels": None} if "labels" in parameters else {}) | own
    settings = config.settings_from(parameters | own, DetectSettings, version)
    assert isinstance(settings, DetectSettings)
    return own, files, onnx_detector.own_outputs(network) | config.detect_outputs(settings)


def _outputs_for_format(model: stored.StoredModel, chosen: Mapping[str, Any]) -> Tensors | None:
    """Return a detect model's outputs under a chosen format, or None if its own suit that."""
    parameters, version = pbtxt.parameters(model.config), model.version_folder
    if "detector_format" not in chosen:
        return None
    changed = parameters | preprocessor.expanded(chosen)
    settings = config.settings_from(changed, DetectSettings, version)
    assert isinstance(settings, DetectSettings)
    has, own = pbtxt.tensors(model.config.output), Tensors()
    was_raw = parameters.get("detector_format", "").strip().lower() == "raw"
    if was_raw == settings.is_raw and (was_raw or has.keys() <= config.outputs(settings).keys()):
        return None
    if settings.is_raw and (path := version / settings.detector).is_file():
        names = *_OF_THE_NETWORK, "width", "height", "layout", "detector_format"
        own = onnx_detector.own_outputs(describe(path, {n: getattr(settings, n) for n in names}))
    elif settings.is_raw:
        found = declared.read(model.folder.parent / settings.detector, ServerFlags())
        own = detector.own_outputs(found.outputs, settings.detector)
    facts = {name: has[name] for name in config.FACTS if name in has}
    return own | config.detect_outputs(settings) | facts


def _outdated(chosen: Mapping[str, Any]) -> set[str]:
    """Return the stored settings of a second model that the `chosen` ones put out of date."""
    if "second_model" in chosen:
        return {*SECOND_SETTINGS.values()}
    own = {"detector_format"} if "second_labels" in chosen else set()
    if chosen.keys() & {"second_preset", "second_preprocessor"}:
        own |= {"preset", "preprocessor", *Preset._fields}
    if "second_preprocessor" in chosen:
        own |= {"width", "height"}
    return {SECOND_SETTINGS[name] for name in own if name in SECOND_SETTINGS}


def _with_second(
    model: stored.StoredModel,
    chosen: Mapping[str, Any],
    outputs: Tensors | None,
    copy: Path,
    flags: ServerFlags,
    say: second.Say | None,
) -> tuple[dict[str, Any], Files, Tensors | None]:
    """Return `chosen`, the files and the `outputs` of a detect model with those of its second.

    `copy` is the model's folder in the overlay. The outputs are None if the stored ones will do.
    """
    parameters, version = pbtxt.parameters(model.config), model.version_folder
    is_touched = outputs or any(name.startswith("second_") for name in chosen)
    if not (is_touched and "second_model" in {*parameters, *chosen}):
        return dict(chosen), {}, outputs
    outdated = _outdated(chosen)
    valid: dict[str, Any] = {k: v for k, v in parameters.items() if k not in outdated}
    for name in {"second_model", "second_labels", "second_preprocessor"} & valid.keys():
        if (version / valid[name]).exists():  # The user's own paths start elsewhere.
            valid[name] = (version / valid[name]).absolute()
    settings = config.settings_from(valid | preprocessor.expanded(chosen), DetectSettings, version)
    assert isinstance(settings, DetectSettings)
    kept = second.kept_in(copy / version.name, settings, say, model.folder.parent, flags)
    inside = {path.relative_to(copy / version.name): each for path, each in kept.files.items()}
    files = {copy / v.name / path: each for v in model.versions() for path, each in inside.items()}
    known = config.outputs(settings)
    reset = {n: getattr(DetectSettings, n) for n in SECOND_SETTINGS.values() if n in parameters}
    outputs = outputs or pbtxt.tensors(model.config.output) | config.detect_outputs(settings)
    others = {n: known.get(n, each) for n, each in outputs.items() if not config.is_of_second(n)}
    return reset | kept.in_place_of(chosen), files, others | kept.outputs


def _targets(source: Path, only: str | None, config_name: str) -> list[str]:
    """Return the names of the models that the settings apply to."""
    if only:
        models = stored.models([source], config_name)
        inner = stored.with_steps([only], models) - {only}
        return sorted(inner.intersection(stored.our_models(source))) or [only]
    usual = (repository.LETTERBOX, repository.DETECT)
    names = [name for name in usual if any((source / name).glob("*/*.py"))]
    return names or stored.our_models(source) or [repository.LETTERBOX]


def link_the_rest(source: Path, target: Path) -> None:
    """Give `target` a link to everything in `source` that it does not have already."""
    for entry in source.iterdir():
        link = target / entry.name
        if link.is_dir():
            link_the_rest(entry, link)
        elif not link.exists():
            link.symlink_to(entry.resolve())


def write(
    source: Path,
    chosen: Mapping[str, Any],
    target: Path,
    only: str | None = None,
    config_name: str = "",
    network: Described | None = None,
    say: second.Say | None = None,
) -> None:
    """Fill `target` with links to the repository `source`, and configurations that have `chosen`.

    The settings apply to the model `only`, or if that is an ensemble, to our models in it. By
    default they apply to `letterbox` and `detect`, or without those to ours under other names.
    `config_name` is the server's --model-config-name. The repository itself is not changed.
    `network` describes the ONNX file that `chosen` names as the detector, if it names one. `say`
    is given the lines that tell how a second model will be used.
    """
    names = _targets(source, only, config_name)
    files = [pbtxt.load(source / name, config_name) for name in names]
    detects = any("detector" in file.model.parameters for file in files)
    for name, file in zip(names, files, strict=True):
        is_spared = detects and "detector" not in file.model.parameters
        own = repository.letterbox_settings(chosen) if is_spared else chosen
        model, added, outputs = stored.StoredModel(source / name, file.model), Files(), None
        if "detector" in file.model.parameters:
            for version in (target / name / each.name for each in model.versions()):
                if network:
                    own, more, outputs = _with_network(file, network, version)
                    added |= more
                elif labels := DetectSettings.parse_one("labels", chosen.get("labels")):
                    setting, more = onnx_detector.labels_in(version, read_labels(Path(labels)))
                    own, added = {**own, **setting}, added | more
            outputs = outputs or _outputs_for_format(model, own)
            flags = ServerFlags([f"--model-config-name={config_name}"] if config_name else [])
            own, more, outputs = _with_second(model, own, outputs, target / name, flags, say)
            added |= more
        text = with_settings(file, own, model.version_folder, outputs)
        copy = target / file.path.relative_to(source)
        if not copy.resolve().is_relative_to(target.resolve()):
            raise SetupError(f"{str(file.path)!r} is outside the repository: move it into configs/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(text)
        repository.store(added, link=True)
    link_the_rest(source, target)
