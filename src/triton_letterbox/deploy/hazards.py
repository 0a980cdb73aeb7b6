"""What in a model repository would make Triton crash, hang or give wrong answers.

`doctor` prints these findings, and the commands that start a server refuse to start on a failure.
"""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from triton_letterbox.core.errors import SERVER_FAULTS, SetupError
from triton_letterbox.core.settings import DetectSettings, Settings
from triton_letterbox.deploy import shared_memory
from triton_letterbox.deploy.doctor.finding import Finding, fail, from_error, warn
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import backends, config, declared, pbtxt, stored
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.modelspec.second import stored_second
from triton_letterbox.modelspec.stored import StoredModel
from triton_letterbox.networks import onnx_file
from triton_letterbox.networks.session import require_gpu_runtime
from triton_letterbox.pipeline.letterbox import Letterbox

_LENGTH = struct.Struct("<I")  # precedes each element of a TYPE_STRING tensor


def _sample_file(path: Path, tensor: Any) -> bytes:
    """Return the file that a warm-up input gives the model. Raises OSError or ValueError."""
    data = path.read_bytes()
    if pbtxt.type_name(tensor.data_type) == "TYPE_STRING":
        if data[: _LENGTH.size] != _LENGTH.pack(max(len(data) - _LENGTH.size, 0)):
            raise ValueError("as TYPE_STRING it must start with the length of the rest, in 4 bytes")
        return data[_LENGTH.size :]
    if len(tensor.dims) != 1 or not 0 <= tensor.dims[0] <= len(data):
        raise ValueError(f"it has {len(data):,} bytes, and its dims are {list(tensor.dims)}")
    return data[: tensor.dims[0]]


def _require_an_image(file: bytes, settings: Settings) -> None:
    """Decode a file as the model would. Raises ValueError if it is a bad one."""
    same = {each.name: getattr(settings, each.name) for each in fields(Settings)}
    with Letterbox(**same | {"device": "cpu", "decoders": "cpu"}) as letterbox:
        (error,) = letterbox([file]).errors
    if error and error.code not in SERVER_FAULTS:
        raise ValueError(str(error))


def _warm_up(model: StoredModel, settings: Settings) -> Iterator[Finding]:
    given = json_format.MessageToDict(model.config, preserving_proto_field_name=True)
    try:
        config.check_warm_up(given, settings)
    except ValueError as error:
        yield from_error("FAIL", error)
        return
    samples = (sample for sample in model.config.model_warmup if sample.batch_size)
    tensors = [
        each for sample in samples for each in sample.inputs.values() if each.input_data_file
    ]
    for tensor in tensors:
        try:
            file = _sample_file(model.folder / "warmup" / tensor.input_data_file, tensor)
            if not config.marks_bad_images(given, settings):
                _require_an_image(file, settings)
        except (OSError, ValueError) as error:
            fact = f"the warm-up file {tensor.input_data_file!r} fails the load, which can crash"
            yield fail(f"{fact} the server ({error})", config.NO_WARM_UP)
            return
    if tensors and isinstance(settings, DetectSettings):
        fact = "its warm-up fails, and can crash the server, unless its detector has loaded first"
        yield warn(fact, config.NO_WARM_UP)


def _of_onnx_file(model: StoredModel, path: Path) -> Iterator[Finding]:
    """Yield what keeps a detect model's own ONNX file from running, or from running on its GPU."""
    try:
        onnx_file.read(path)
        onnx_file.require("onnxruntime")
    except SetupError as error:
        yield from_error("FAIL", error)
        return
    if cuda.gpu_count() and model.may_use_gpu:
        try:
            require_gpu_runtime()
        except SetupError as error:
            is_demanded = any(group.kind == group.KIND_GPU for group in model.config.instance_group)
            yield from_error("FAIL" if is_demanded else "warn", error)


def _of_ensemble(
    model: StoredModel, models: Sequence[StoredModel], flags: ServerFlags
) -> Iterator[Finding]:
    """Yield a warning for each step of an ensemble of ours that would lose images in silence."""
    names = stored.with_steps([model.name], models)
    steps = [each for each in models if each.name in names and not each.is_ensemble]
    if not any(stored.is_ours(each.folder) for each in steps):
        return
    for step in steps:
        with contextlib.suppress(ValueError):
            if (found := declared.read(step.folder, flags)).merges_too_many:
                fix = "call it through `detect`, or export it again with that batch"
                yield warn(f"its step {step.name!r} {found.why_unsafe}", fix)


def _of_second(
    model: StoredModel, settings: DetectSettings, flags: ServerFlags
) -> Iterator[Finding]:
    """Yield what keeps a detect model's second model from loading, or from running on its GPU."""
    try:
        second = stored_second(settings, model.version_folder, flags)
        config.check_second_outputs(pbtxt.tensors(model.config.output), second)
    except (ValueError, SetupError, OSError) as error:
        yield from_error("FAIL", error)
        return
    if second.described and not model.own_network:
        yield from _of_onnx_file(model, second.described.file.path)


def _of_our_model(
    model: StoredModel, repositories: set[Path], flags: ServerFlags
) -> Iterator[Finding]:
    try:
        settings = model.settings()
    except ValueError:
        return  # The model says what is wrong when it loads, before any warm-up.
    yield from _warm_up(model, settings)
    if not isinstance(settings, DetectSettings):
        return
    if path := model.own_network:
        yield from _of_onnx_file(model, path)
    elif not any((each / settings.detector).is_dir() for each in repositories):
        fact = f"its detector {settings.detector!r} is not in the repository, so it finds no boxes"
        yield warn(fact, "add that model, or correct the setting `detector`")
    if settings.second_model:
        yield from _of_second(model, settings, flags)


def _of_model(
    model: StoredModel, models: Sequence[StoredModel], flags: ServerFlags | None
) -> Iterator[Finding]:
    if missing := backends.missing_programs(model):
        fact = f"it has no file {missing[0]!r}, for which Triton would wait for ever"
        yield fail(fact, "add the file, or remove that version's folder")
    if model.is_ensemble and model.config.model_warmup:
        yield fail("Triton does not load an ensemble that has a warm-up", "remove model_warmup")
    if model.is_ensemble:
        yield from _of_ensemble(model, models, flags or ServerFlags())
    if model.config.response_cache.enable and (flags is None or flags.has_cache):
        inner = stored.with_steps([model.name], models)
        if any(stored.is_ours(each.folder) for each in models if each.name in inner):
            yield from_error("FAIL" if flags else "warn", ValueError(config.NO_CACHE))
    if stored.is_ours(model.folder):
        yield from _of_our_model(
            model, {each.folder.parent for each in models}, flags or ServerFlags()
        )


def loaded_at_start(models: Sequence[StoredModel], flags: ServerFlags | None) -> set[str]:
    """Return the names of the models that a server with these flags loads when it starts."""
    asked = (model.name for model in models if not flags or flags.asks_to_load(model.name))
    return stored.with_steps(asked, models)


def about(name: str, finding: Finding, is_loaded: bool = True) -> Finding:
    """Return a finding with its model's name. It is a warning at most until the model is loaded."""
    if finding.level == "FAIL" and not is_loaded:
        return warn(f"{name}, if it is loaded: {finding.fact}", finding.fix)
    return finding._replace(fact=f"{name}: {finding.fact}")


def find(models: Sequence[StoredModel], flags: ServerFlags | None) -> Iterator[tuple[str, Finding]]:
    """Yield each hazard among all the `models` of a server, with the name of the model.

    `flags` is None if no server is known.
    """
    loaded = loaded_at_start(models, flags)
    for model in models:
        for finding in _of_model(model, models, flags):
            yield model.name, about(model.name, finding, model.name in loaded)


def of_shared_memory(models: Sequence[StoredModel], flags: ServerFlags | None) -> Iterator[Finding]:
    """Yield a warning if /dev/shm is too small for the models that a new server would load."""
    loaded = loaded_at_start(models, flags)
    ours = [each for each in models if each.name in loaded and stored.is_ours(each.folder)]
    with contextlib.suppress(OSError):  # Triton and `doctor` both report a missing /dev/shm
        if shortage := shared_memory.shortage(ours, cuda.gpu_count(), flags):
            yield from_error("warn", ValueError(shortage))
