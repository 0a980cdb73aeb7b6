"""What a detector in the repository takes and gives, as far as its files say."""

import contextlib
import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tritonclient.grpc import model_config_pb2

from triton_letterbox.core.errors import SetupError
from triton_letterbox.modelspec import backends, pbtxt
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.modelspec.stored import StoredModel
from triton_letterbox.networks import onnx_file, ultralytics
from triton_letterbox.networks.claims import Claims
from triton_letterbox.networks.interface import MASK, SIZES, Tensors
from triton_letterbox.networks.onnx_file import OnnxFile
from triton_letterbox.networks.role import DETECTOR, Role

log = logging.getLogger(__name__)

_ONNX_BACKEND, _TENSORRT = "onnxruntime", "tensorrt"
_ONNX_FILE = "model.onnx"
_DEFAULT_MAX_BATCH_SIZE = 4  # what Triton gives a model whose configuration it completes
_DEFAULT_FLAG = re.compile(rf"(?:{_ONNX_BACKEND},)?default-max-batch-size=([0-9]+)")


@dataclass(frozen=True)
class Declared:
    """A detector's tensors, without the batch dimension, and how Triton will batch for it.

    Attributes:
        inputs, outputs: empty where Triton is left to complete them, and we cannot.
        batch: the most images in a request, or None for any or unknown.
        is_exact: whether a request must have exactly `batch` images.
        batches: whether its max_batch_size is over 0.
        merges: whether its own dynamic batcher may join requests, up to `batch` images.
        unbatched: the outputs that have no batch dimension, as SCRFD's.
        claims: what Ultralytics' metadata says of it.
        replans: whether Triton's ONNX backend may run it on a GPU, where every change of the batch
            size takes over a second.
        mixes_images: whether its ONNX file shows that the images of a batch affect each other.
        version_folder: the folder of the last version that Triton loads.
    """

    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    batch: int | None = None
    is_exact: bool = False
    batches: bool = False
    merges: bool = False
    unbatched: Collection[str] = ()
    claims: Claims = field(default_factory=Claims)
    replans: bool = False
    mixes_images: bool = False
    version_folder: Path = Path()

    def image_input(self) -> str | None:
        return next((name for name in self.inputs if name not in (SIZES, MASK)), None)

    @property
    def merges_too_many(self) -> bool:
        """Whether its batcher can join requests into more images than its export handles."""
        return self.merges and 0 < (self.claims.batch or 0) < (self.batch or 0)

    @property
    def why_unsafe(self) -> str:
        """Words that follow the name of a detector that `merges_too_many`."""
        return (
            f"was exported with nms=True and batch={self.claims.batch}, and finds nothing in any "
            f"further image of a batch, but its dynamic batcher makes batches of {self.batch}"
        )


def read(folder: Path, flags: ServerFlags | None = None, role: Role = DETECTOR) -> Declared:
    """Read the model in `folder`. Raises ValueError if it cannot take a batch of our tensors.

    `flags` are those of its server, by default the one that runs this process.
    """
    flags = flags or ServerFlags.of_parent() or ServerFlags()
    has_config = pbtxt.path_of(folder, flags.config_name).exists()
    config = pbtxt.read(folder, flags.config_name) if has_config else model_config_pb2.ModelConfig()
    model, who = StoredModel(folder, config), role.who(folder.name)
    backend = backends.backend_of(model)
    file = _onnx_file(model) if backend == _ONNX_BACKEND else None
    try:
        metadata = ultralytics.from_parameter(pbtxt.parameters(config).get("metadata", ""))
        metadata = metadata or dict(file.metadata if file else {})
        outputs = [tensor.shape for tensor in file.outputs.values()] if file else []
        claims = ultralytics.read(metadata, outputs, file.operators if file else ()) or Claims()
    except ValueError as error:
        raise ValueError(f"{who} cannot be used: {error}") from None
    if config.input and config.output:
        found = _as_written(who, model)
    else:
        found = _as_completed(who, model, file, metadata if claims.source else {}, flags)
    return replace(
        found,
        claims=claims,
        replans=backend == _ONNX_BACKEND and model.may_use_gpu,
        mixes_images=bool(file and file.is_dynamically_quantised),
        version_folder=model.version_folder,
    )


def _onnx_file(model: StoredModel) -> OnnxFile | None:
    """Return the model's ONNX file, or None without the package onnx. Triton reports a bad file."""
    path = model.version_folder / (model.config.default_model_filename or _ONNX_FILE)
    try:
        onnx_file.require("onnx")
    except SetupError:
        if path.exists() and "metadata" not in model.config.parameters:
            log.warning(
                "without the package onnx, nothing is read from the file of %r: if it was exported "
                "with nms=True, install that package, or a batch's further images get no boxes",
                model.name,
            )
    with contextlib.suppress(SetupError):
        # Triton also takes a folder of that name, for a model with external weights.
        return onnx_file.read(path / _ONNX_FILE if path.is_dir() else path)
    return None


def _as_written(who: str, model: StoredModel) -> Declared:
    config = model.config
    inputs = pbtxt.tensors(each for each in config.input if not each.optional or each.name == MASK)
    outputs = pbtxt.tensors(config.output)
    if most := config.max_batch_size:
        # TensorRT's backend adds a dynamic batcher even to a configuration that is complete.
        merges = config.HasField("dynamic_batching") or backends.backend_of(model) == _TENSORRT
        return Declared(inputs, outputs, most, batches=True, merges=merges)
    return _without_batching(who, inputs, outputs)


def _without_batching(who: str, inputs: Tensors, outputs: Tensors) -> Declared:
    """Describe a model whose max_batch_size is 0, so that its dims start with the batch."""
    for tensor, (_, dims) in inputs.items():
        if tensor not in (SIZES, MASK) and len(dims) == 3:
            raise ValueError(
                f"{who} takes {tensor!r} as {dims}, with no batch dimension: "
                f"give it a max_batch_size, or dims of {[1, *dims]} and no reshape"
            )
    first = max((dims[0] for _, dims in inputs.values() if len(dims) == 4), default=-1)
    whole = {n: each for n, each in outputs.items() if first == 1 and each[1][:1] != [1]}
    inputs, outputs = ({n: (t, dims[1:]) for n, (t, dims) in g.items()} for g in (inputs, outputs))
    batch = first if first > 0 else None
    return Declared(inputs, outputs | whole, batch, is_exact=first > 0, unbatched=whole.keys())


def _as_completed(
    who: str,
    model: StoredModel,
    file: OnnxFile | None,
    metadata: Mapping[str, Any],
    flags: ServerFlags,
) -> Declared:
    """Describe a model whose tensors Triton fills in, by the rules of its ONNX backend.

    If every tensor's first dimension is free, that backend sets a max_batch_size where there is
    none, and adds a dynamic batcher. TensorRT's takes the size from the engine.
    """
    config, written = model.config, _as_written(who, model)
    exported, is_dynamic = ultralytics.exported_batch(metadata) if metadata else (None, None)
    if file:
        inputs, outputs = (
            {name: (each.triton_type, each.all_dims) for name, each in tensors.items()}
            for tensors in (file.inputs, file.outputs)
        )
        whole = _without_batching(who, inputs, outputs)
        is_dynamic = all(dims[:1] == [-1] for _, dims in (*inputs.values(), *outputs.values()))
        written = replace(whole, outputs=written.outputs or whole.outputs)
        if not is_dynamic:
            return written
    elif is_dynamic is False:
        return written if written.inputs else replace(written, batch=exported, is_exact=True)
    elif not is_dynamic and not config.max_batch_size:  # An old export may be of either kind.
        return replace(written, batch=written.batch or exported)
    matches = (_DEFAULT_FLAG.fullmatch(value) for value in flags.values("--backend-config"))
    default = [_DEFAULT_MAX_BATCH_SIZE, *(int(match[1]) for match in matches if match)][-1]
    if backends.backend_of(model) == _TENSORRT:
        default = exported or 0
    most = config.max_batch_size or default
    return replace(written, batch=most or None, batches=most > 0, merges=most > 1)
