"""Checks of the configurations in a model repository."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings, kind_for
from triton_letterbox.decode.factory import MOST_THREADS, usable_cores
from triton_letterbox.deploy.doctor.finding import Finding, fail, ok, warn
from triton_letterbox.deploy.server import needs_shell_quoting
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import config, pbtxt, repository
from triton_letterbox.triton import workarounds


def _as_triton_config(model: Any) -> dict[str, Any]:
    """Return a ModelConfig message in the JSON form that Triton hands to a model.

    Ragged batching is set and the instance groups are emptied, because Triton would complete the
    groups and this module checks both with a better fix.
    """
    given: dict[str, Any] = json_format.MessageToDict(model, preserving_proto_field_name=True)
    for side in "input", "output":
        given[side] = [
            {"name": name, "data_type": kind, "dims": dims, "allow_ragged_batch": True}
            for name, (kind, dims) in pbtxt.tensors(getattr(model, side)).items()
        ]
    return given | {"max_batch_size": model.max_batch_size, "instance_group": []}


def _batching(model: Any) -> Iterator[Finding]:
    (tensor,) = model.input
    if list(tensor.dims) == [-1] and not tensor.allow_ragged_batch:
        fact = "files of different lengths run one request at a time"
        yield warn(fact, "add `allow_ragged_batch: true` to the input")
    if not model.HasField("dynamic_batching"):
        yield warn("requests are not batched", "add `dynamic_batching { }`")


def _instances(model: Any, settings: Settings) -> Iterator[Finding]:
    gpus, groups = cuda.gpu_count(), model.instance_group
    if any(g.kind == g.KIND_GPU and max(g.gpus, default=0) >= gpus for g in groups):
        yield fail(f"it asks for a GPU that this machine, with {gpus}, lacks", "use KIND_AUTO")
    if gpus and sum(group.count or 1 for group in groups) < 2:
        fact = "one instance leaves the GPU idle while Triton handles its requests"
        yield warn(fact, "set `count: 2` in instance_group")
    most = min(MOST_THREADS, usable_cores())
    if most < settings.decoder_threads != Settings.decoder_threads:
        yield warn(f"decoder_threads is cut to {most} here", f"set it to {most} or fewer")


def _unsafe_settings(model: Any, settings: Settings, pool_is_off: bool | None) -> Iterator[Finding]:
    """Yield findings on settings that can crash the server or give wrong pixels."""
    kinds = {i.WhichOneof("input_data_type") for s in model.model_warmup for i in s.inputs.values()}
    if kinds & {"zero_data", "random_data"}:
        fact = "a warm-up sample is no image, which fails the load and can crash the server"
        yield fail(fact, "remove model_warmup: the model warms itself up")
    if settings.output_memory == "gpu" and not pool_is_off and "detector" not in model.parameters:
        fact = "output_memory=gpu gives an ensemble wrong pixels if Triton has its pinned pool"
        fix = f"remove output_memory, or run Triton with {workarounds.SAFE_FLAG}"
        yield (warn if pool_is_off is None else fail)(fact, fix)


def _consumers(name: str, model: Any, others: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names of the models that receive the image tensor of the model `name`."""
    if "detector" in model.parameters:
        yield model.parameters["detector"].string_value
    for steps in (other.ensemble_scheduling.step for other in others.values()):
        maps = (step.output_map for step in steps if step.model_name == name)
        pictures = {to for each in maps for output, to in each.items() if output in config.PICTURES}
        yield from (step.model_name for step in steps if pictures & {*step.input_map.values()})


def _check_model(
    name: str, models: Mapping[str, Any], pool_is_off: bool | None
) -> Iterator[Finding]:
    """Yield the problems in the configuration of one letterbox or detect model."""
    model = models[name]
    try:
        kind = kind_for(pbtxt.parameters(model))
        settings = config.ModelConfig.parse(_as_triton_config(model), kind).settings
    except ValueError as error:
        yield fail("it will not load", str(error))
        return
    yield from _batching(model)
    yield from _instances(model, settings)
    yield from _unsafe_settings(model, settings, pool_is_off)
    for consumer in sorted({*_consumers(name, model, models)} & models.keys()):
        consumer_config = models[consumer]
        copies = pbtxt.parameters(consumer_config).get("FORCE_CPU_ONLY_INPUT_TENSORS") != "no"
        if consumer_config.backend == "python" and copies:
            fix = 'if it can take GPU tensors, set its FORCE_CPU_ONLY_INPUT_TENSORS to "no"'
            yield warn(f"Triton copies its tensor to the host for {consumer!r}", fix)


def check(folder: Path, pool_is_off: bool | None = None) -> Iterator[Finding]:
    """Yield findings on the letterbox and detect models in the repository `folder`.

    `pool_is_off` says whether their server has no pinned pool, and is None if no server is known.
    """
    models, our_names = {}, repository.our_models(folder)
    for path in sorted(folder.glob("*/config.pbtxt")):
        try:
            models[path.parent.name] = pbtxt.read(path.parent)
        except SetupError as error:
            yield (fail if path.parent.name in our_names else warn)(str(error), "correct that line")
    if any(needs_shell_quoting(folder.absolute() / name) for name in our_names):
        fact = "a model's path has a space or the like, at which Triton 24.10 hangs"
        yield warn(fact, "rename it; `triton-letterbox serve` copes with all but the model's name")
    if not our_names:
        yield fail("it has no letterbox or detect model", "add one with `triton-letterbox init`")
    for name in our_names:
        if name in models:
            findings = list(_check_model(name, models, pool_is_off)) or [
                ok("its configuration is sound")
            ]
            yield from (each._replace(fact=f"{name}: {each.fact}") for each in findings)
        elif not (folder / name / "config.pbtxt").exists():
            yield fail(f"{name}: it has no config.pbtxt", "write one with `triton-letterbox init`")
