"""Checks of the configurations in a model repository."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import DetectSettings, Settings, kind_for, without_effect
from triton_letterbox.decode.factory import MOST_THREADS, usable_cores
from triton_letterbox.deploy import hazards, install
from triton_letterbox.deploy.doctor.finding import Finding, fail, ok, warn
from triton_letterbox.deploy.server import needs_shell_quoting
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import backends, config, pbtxt, stored, templates
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.modelspec.stored import StoredModel
from triton_letterbox.triton import workarounds


class RunningServer(NamedTuple):
    """The server of a repository: its flags, and the paths by which this process sees its files."""

    flags: ServerFlags
    backend_directory: Path
    repositories: Sequence[Path] = ()


def _as_triton_config(model: Any) -> dict[str, Any]:
    """Return a ModelConfig message in the JSON form that Triton hands to a model.

    Ragged batching is set and the instance groups are emptied, because Triton would complete the
    groups and this module checks both with a better fix. It also checks the queue, and `hazards`
    checks the cache and the warm-up.
    """
    given: dict[str, Any] = json_format.MessageToDict(model, preserving_proto_field_name=True)
    for side in "input", "output":
        given[side] = [
            {"name": name, "data_type": kind, "dims": dims, "allow_ragged_batch": True}
            for name, (kind, dims) in pbtxt.tensors(getattr(model, side)).items()
        ]
    for checked_elsewhere in "dynamic_batching", "response_cache", "model_warmup":
        given.pop(checked_elsewhere, None)
    return given | {"max_batch_size": model.max_batch_size, "instance_group": []}


def _batching(model: Any) -> Iterator[Finding]:
    (tensor,) = model.input
    if list(tensor.dims) == [-1] and not tensor.allow_ragged_batch:
        fact = "files of different lengths run one request at a time"
        yield warn(fact, "add `allow_ragged_batch: true` to the input")
    if not model.HasField("dynamic_batching"):
        yield warn("requests are not batched", "add `dynamic_batching { }`")


def _queue(model: Any) -> Iterator[Finding]:
    """Yield a finding if the queue has no limit, or has one that slows Triton's batcher."""
    batching, gpus = model.dynamic_batching, cuda.gpu_count()
    instances = sum(
        (group.count or 1) * (stored.gpus_of(group, gpus) or 1) for group in model.instance_group
    )
    needs = ["set `count: 2` in instance_group"] * ((instances or gpus) < 2)
    needs += ["remove max_queue_delay_microseconds"] * bool(batching.max_queue_delay_microseconds)
    if not batching.default_queue_policy.max_queue_size:
        size = templates.queue_size(model.max_batch_size)
        fix = f"put `default_queue_policy {{ max_queue_size: {size} }}` in dynamic_batching"
        fact = "its queue has no limit, so under overload memory and latency keep growing"
        yield warn(fact, ", and ".join([fix, *needs]))
    elif needs:
        yield warn("with a limit on its queue, Triton leaves instances idle", ", and ".join(needs))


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
    """Yield findings on settings that can give wrong pixels."""
    if settings.output_memory == "gpu" and not pool_is_off and "detector" not in model.parameters:
        fact = "output_memory=gpu gives an ensemble wrong pixels if Triton has its pinned pool"
        fix = f"remove output_memory, or run Triton with {workarounds.SAFE_FLAG}"
        yield (warn if pool_is_off is None else fail)(fact, fix)


def _consumers(name: str, model: Any, others: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names of the models that receive the image tensor of the model `name`."""
    called = model.parameters.keys() & {"detector", "second_model"}
    yield from (model.parameters[name].string_value for name in called)
    for steps in (other.ensemble_scheduling.step for other in others.values()):
        maps = (step.output_map for step in steps if step.model_name == name)
        pictures = {to for each in maps for output, to in each.items() if output in config.PICTURES}
        yield from (step.model_name for step in steps if pictures & {*step.input_map.values()})


def _check_model(
    name: str, folder: Path, models: Mapping[str, Any], pool_is_off: bool | None
) -> Iterator[Finding]:
    """Yield the problems in the configuration of one of our models, given its version folder."""
    model = models[name]
    try:
        kind = kind_for(pbtxt.parameters(model))
        settings = config.ModelConfig.parse(_as_triton_config(model), kind, folder).settings
    except ValueError as error:
        yield fail("it will not load", str(error))
        return
    yield from _batching(model)
    yield from _queue(model)
    yield from _instances(model, settings)
    yield from _unsafe_settings(model, settings, pool_is_off)
    if isinstance(settings, DetectSettings):
        for fact in without_effect(sorted(model.parameters), settings):
            yield warn(fact, "add that parameter, or remove the others")
    for consumer in sorted({*_consumers(name, model, models)} & models.keys()):
        consumer_config = models[consumer]
        copies = pbtxt.parameters(consumer_config).get("FORCE_CPU_ONLY_INPUT_TENSORS") != "no"
        if consumer_config.backend == "python" and copies:
            fix = 'if it can take GPU tensors, set its FORCE_CPU_ONLY_INPUT_TENSORS to "no"'
            yield warn(f"Triton copies its tensor to the host for {consumer!r}", fix)


def _files(
    folder: Path, config_name: str, server: RunningServer | None
) -> Iterator[tuple[str, Finding]]:
    """Yield what is wrong with the text of each model's configuration, with the model's name."""
    # tritonclient's schema is at least as new as the Triton of the `server` extra.
    may_be_newer = server is not None or install.release() != install.EXTRA_RELEASE
    for model in stored.folders_in(folder):
        if not pbtxt.path_of(model, config_name).exists():
            if stored.is_ours(model):
                fix = "write one with `triton-letterbox init`"
                yield model.name, fail(f"{model.name}: it has no config.pbtxt", fix)
            continue
        try:
            file = pbtxt.load(model, config_name)
        except SetupError as error:
            level = fail if stored.is_ours(model) else warn
            yield model.name, level(str(error), "correct that line")
            continue
        for fact in map(file.describe, file.unknown):
            if may_be_newer:
                yield model.name, warn(fact, "correct it, unless this Triton knows it")
            else:
                yield model.name, fail(fact, "correct it, or use a Triton that knows it")


def _backend(model: StoredModel, directory: Path) -> Iterator[Finding]:
    backend = backends.backend_of(model)
    if not (backend or model.is_ensemble):
        fix = "set `backend` in its config.pbtxt, or if it is no model, move the folder away"
        yield fail("Triton cannot tell which backend it needs", fix)
    elif backend and not backends.is_installed(backend, model, directory):
        fix = "use NVIDIA's Triton container, or give Triton a --backend-directory that has it"
        yield fail(f"it needs the backend {backend!r}, which this Triton lacks", fix)
    if not model.versions():
        yield fail("it has no folder of a version to load", "put its files in a folder named 1")


def check(folder: Path, server: RunningServer | None = None) -> Iterator[Finding]:
    """Yield findings on the models in the repository `folder`, above all letterbox and detect.

    Without a `server`, they are for the Triton that `serve` would run, with flags that are unknown.
    """
    flags = server.flags if server else None
    config_name = flags.config_name if flags else ""
    pool_is_off = workarounds.pinned_pool_is_off(flags.arguments) if flags else None
    directory = server.backend_directory if server else install.backend_directory()
    others = [each for each in server.repositories if not each.samefile(folder)] if server else []
    served = stored.models([folder, *others], config_name)
    here = {model.name: model for model in served if model.folder.parent == folder}
    our_names, loaded = stored.our_models(folder), hazards.loaded_at_start(served, flags)

    found = list(_files(folder, config_name, server))
    found += (each for each in hazards.find(served, flags) if each[0] in here)
    configs = {model.name: model.config for model in served}
    for name, model in here.items():
        findings = list(_backend(model, directory)) if directory else []
        if name in our_names and pbtxt.path_of(model.folder, config_name).exists():
            findings += _check_model(name, model.version_folder, configs, pool_is_off)
        found += ((name, hazards.about(name, each, name in loaded)) for each in findings)

    if any(needs_shell_quoting(folder.absolute() / name) for name in our_names):
        fact = "a model's path has a space or the like, at which Triton 24.10 hangs"
        yield warn(fact, "rename it; `triton-letterbox serve` copes with all but the model's name")
    if server is None:  # one that runs has taken its share already
        yield from hazards.of_shared_memory(served, flags)
    if not our_names:
        yield fail("it has no letterbox or detect model", "add one with `triton-letterbox init`")
    for name in sorted({*our_names, *dict(found)}):
        own = [finding for about, finding in found if about == name]
        yield from own or [ok(f"{name}: its configuration is sound")]
