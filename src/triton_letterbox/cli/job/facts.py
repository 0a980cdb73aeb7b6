"""What decides a job's results, as text by name. A resumed job must have the same."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path

from letterbox_client.datasets.remote import URL, redacted
from triton_letterbox.core.selection import Names
from triton_letterbox.core.settings import SECOND_SETTINGS, Settings
from triton_letterbox.modelspec import pbtxt, stored
from triton_letterbox.networks.onnx_file import digest_of

# A job may go on with other values of these, on another machine or with less memory.
_OF_RESOURCES = {
    *("device", "output_memory", "gpu_memory_mb", "host_memory_mb", "max_decoders_per_gpu"),
    *("decoder_threads", "decode_timeout_s", "on_error", "fuse_convolutions"),
    *("detector_batch_size", "detector_batch_sizes", "second_batch_size"),
}
# These name files, or stand for settings, that have facts of their own.
_INDIRECT = {"detector", "labels", *SECOND_SETTINGS.values()}
_LOGS_AND_CACHES = {".jsonl", ".log", ".pyc"}  # which a Python model may write beside itself


def of_input(given: str) -> str:
    """Return an INPUT argument in one spelling, and a URL without its secrets."""
    return redacted(given).rstrip("/") if URL.match(given) else str(Path(given))


def of_settings(settings: Settings, prefix: str = "") -> dict[str, str]:
    """Return the settings that can change a result, except those that name a file."""
    names = (each.name for each in fields(settings))
    return {prefix + n: settings.text(n) for n in names if n not in _OF_RESOURCES | _INDIRECT}


def of_parameters(parameters: Mapping[str, str]) -> str:
    """Return those of a stored model's parameters that can change a result."""
    return json.dumps({n: parameters[n] for n in sorted(parameters.keys() - _OF_RESOURCES)})


def of_names(names: Names) -> str:
    """Return a digest of the classes' names."""
    digest = hashlib.sha256(json.dumps(sorted(names.items())).encode()).hexdigest()
    return f"sha256:{digest[:16]}" if names else "none"


def of_repository(repository: Path, model: str, others: Iterable[str]) -> dict[str, str]:
    """Return the facts of a stored model, of `others`, and of the models that they call."""
    models, names, called = stored.models([repository]), set[str](), {model, *others}
    while called - names:
        names = stored.with_steps(names | called, models)
        parameters = [pbtxt.parameters(each.config) for each in models if each.name in names]
        called = {
            each.get(key, model) for each in parameters for key in ("detector", "second_model")
        }
    facts = {}
    for each in (each for each in models if each.name in names):
        files = sorted(path for version in each.versions() for path in version.rglob("*"))
        files = [path for path in files if path.is_file() and path.suffix not in _LOGS_AND_CACHES]
        facts[f"the files of {each.name!r}"] = digest_of(files)
        if each.name != model:
            facts[f"the parameters of {each.name!r}"] = of_parameters(pbtxt.parameters(each.config))
    return facts
