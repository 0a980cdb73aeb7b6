"""Writing model repositories, and reading what the launcher needs to know of one."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from triton_letterbox.errors import SetupError
from triton_letterbox.settings import Settings
from triton_letterbox.triton import config

MODEL_NAME = "letterbox"
MAX_BATCH_SIZE = 32
INSTANCES = 2  # one works while Triton feeds the other; each costs a CUDA context

# Stored repositories hold this import, so it must keep working.
_MODEL_PY = '''\
"""The letterbox model. Its settings are in ../config.pbtxt."""

from triton_letterbox.triton.model import LetterboxModel


class TritonPythonModel(LetterboxModel):
    pass
'''
_CONFIG = """\
backend: "python"
max_batch_size: {batch}
dynamic_batching {{ }}

# One encoded file per row. Without allow_ragged_batch, each request would run alone.
input [
  {{ name: "image_bytes" data_type: TYPE_UINT8 dims: [ -1 ] allow_ragged_batch: true }}
]

# The type and dims of "images" must agree with dtype, height and width below.
output [
{outputs}
]

# KIND_AUTO gives `count` instances on every GPU, or on the CPU where there is no GPU.
instance_group [ {{ count: {instances} {placement} }} ]

{parameters}
"""
_ALWAYS_WRITTEN = ("preset", "width", "height", "dtype")


def _placement(settings: Settings) -> str:
    kind = {"auto": "KIND_AUTO", "cpu": "KIND_CPU", "cuda": "KIND_GPU"}[settings.device_kind]
    index = settings.device_index
    return f"kind: {kind}" + ("" if index is None else f" gpus: [ {index} ]")


def config_text(chosen: Mapping[str, Any], instances: int = INSTANCES) -> str:
    """config.pbtxt for these settings. The others are left out, and so follow their defaults."""
    settings = Settings.parse(chosen)
    names = [name for name in dict.fromkeys([*_ALWAYS_WRITTEN, *chosen]) if name != "device"]
    return _CONFIG.format(
        outputs=",\n".join(
            f'  {{ name: "{name}" data_type: {data_type} dims: [ {", ".join(map(str, dims))} ] }}'
            for name, (data_type, dims) in config.outputs(settings).items()
            if name != "preview"
        ),
        instances=instances,
        batch=MAX_BATCH_SIZE,
        placement=_placement(settings),
        parameters="\n".join(
            f'parameters {{ key: "{name}" value {{ string_value: "{settings.text(name)}" }} }}'
            for name in names
        ),
    )


def write(repository: Path, chosen: Mapping[str, Any]) -> Path:
    """Write the model into a repository, and return its folder. Never overwrites other content."""
    model = repository / MODEL_NAME
    files = {model / "config.pbtxt": config_text(chosen), model / "1" / "model.py": _MODEL_PY}
    for path, text in files.items():
        if path.exists() and path.read_bytes() != text.encode():
            raise SetupError(
                f"{str(path)!r} exists with other content: edit it, or remove it first"
            )
    (model / "1").mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        path.write_text(text)
    return model


def _read(model: Path) -> Any:
    path = model / "config.pbtxt"
    try:
        # The server may be newer than this schema, and it reports the real mistakes itself.
        return text_format.Parse(
            path.read_bytes(), model_config_pb2.ModelConfig(), allow_unknown_field=True
        )
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise SetupError(f"cannot read {str(path)!r}: {error}") from error


def overlay(repository: Path, chosen: Mapping[str, Any], target: Path) -> None:
    """Make `target` a view of a repository in which the letterbox model has other settings."""
    model = _read(repository / MODEL_NAME)
    stored = {name: value.string_value for name, value in model.parameters.items()}
    settings = config.settings_from({**stored, **chosen})
    for name in chosen.keys() - {"device"}:
        model.parameters[name].string_value = settings.text(name)
    known = config.outputs(settings)
    for output in model.output:
        if output.name in known:
            data_type, output.dims[:] = known[output.name]
            output.data_type = model_config_pb2.DataType.Value(data_type)
    if "device" in chosen:
        count = max((group.count for group in model.instance_group), default=1)
        del model.instance_group[:]
        text_format.Merge(_placement(settings), model.instance_group.add(count=count))
    (target / MODEL_NAME).mkdir(parents=True)
    (target / MODEL_NAME / "config.pbtxt").write_text(text_format.MessageToString(model))
    for entry in [*repository.iterdir(), *(repository / MODEL_NAME).iterdir()]:
        link = target / entry.relative_to(repository)
        if not link.exists():
            link.symlink_to(entry.resolve())


def largest_batch_bytes(repository: Path, gpu: int) -> int:
    """The size of the largest full batch of `images` that any model declares on one GPU."""
    largest = 0
    for path in repository.glob("*/config.pbtxt"):
        try:
            model = _read(path.parent)
        except SetupError:
            continue
        groups = model.instance_group or [model.instance_group.add()]
        here = any(g.kind != g.KIND_CPU and (gpu in g.gpus or not g.gpus) for g in groups)
        if not here or model.platform == "ensemble":
            continue
        for output in model.output:
            if output.name == "images":
                largest = max(largest, 4 * model.max_batch_size * abs(math.prod(output.dims)))
    return largest
