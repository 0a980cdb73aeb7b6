"""Reading what an ONNX file says about itself, without running it."""

import hashlib
import importlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from triton_letterbox.core.errors import SetupError

# Each dimension is a size, the name of a free dimension, or None for a free one with no name.
Shape = tuple[int | str | None, ...]

EXTRAS = (
    "install one of the extras `onnx` (for the CPU), `onnx-cu12` or `onnx-cu13` (for a GPU), as in "
    "pip install '.[server,onnx]' in the project's folder"
)
_EXPORT_IT = "export it to ONNX, as with `yolo export format=onnx` or torch.onnx.export"
_TO_THE_REPOSITORY = (
    "put it in a model repository, and give that model's name as --detector or --second-model"
)
# The first bytes of files that are mistaken for a model, and what to say of each.
_OTHER_FILES = {
    (b"version https://git-lfs",): "a Git LFS pointer, and not the model: run `git lfs pull`",
    (b"<!doctype", b"<html", b"<?xml"): "a web page, and not a model: download the file itself",
    (b"pk\x03\x04", b"\x80\x02"): f"a PyTorch checkpoint or a ZIP archive: {_EXPORT_IT}",
    (b"ftrt", b"ptrt"): f"a TensorRT engine: {_TO_THE_REPOSITORY}",
}
_OTHER_SUFFIXES = {
    (".pt", ".pth", ".ckpt", ".safetensors"): f"a PyTorch model: {_EXPORT_IT}",
    (".engine", ".plan", ".trt"): f"a TensorRT engine: {_TO_THE_REPOSITORY}",
}


class Tensor(NamedTuple):
    """An input or an output. The `shape` includes the batch, and is empty if it is not declared."""

    dtype: np.dtype[Any]
    shape: Shape

    @property
    def triton_type(self) -> str:
        """The name of its type in a config.pbtxt."""
        name = "string" if self.dtype.kind == "O" else self.dtype.name.replace("float", "fp")
        return f"TYPE_{name.upper()}"

    @property
    def all_dims(self) -> list[int]:
        """Its sizes, with -1 for a free one."""
        return [size if isinstance(size, int) else -1 for size in self.shape]

    @property
    def dims(self) -> list[int]:
        """The same without the batch."""
        return self.all_dims[1:]

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join(str(size or '?') for size in self.shape)}]"


class OnnxFile(NamedTuple):
    """The facts about one ONNX file.

    Attributes:
        inputs: those that a caller must give, so without any weights that the file lists there.
        operators: the types of its nodes, subgraphs and functions included.
        nms_nodes: how many of those are NonMaxSuppression.
        data_files: the files that hold its external weights, relative to its folder.
    """

    path: Path
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    operators: frozenset[str]
    weight_bytes: int
    metadata: Mapping[str, str]
    nms_nodes: int = 0
    data_files: tuple[Path, ...] = ()

    @property
    def paths(self) -> list[Path]:
        """Its own, and those of its external weights."""
        return [self.path, *(self.path.parent / each for each in self.data_files)]

    @property
    def is_dynamically_quantised(self) -> bool:
        """Whether it takes scales from a whole batch, so that its images affect each other."""
        return any(operator.startswith("DynamicQuantize") for operator in self.operators)


def digest_of(paths: Iterable[Path]) -> str:
    """Return a short digest of the contents of a model's files."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return f"sha256:{digest.hexdigest()[:16]}"


def require(package: str) -> Any:
    """Import `onnx` or `onnxruntime`. Raises SetupError, naming the extra, if it is missing."""
    # ONNX Runtime starts a thread for its telemetry on import, and a forked child that lacks the
    # thread hangs or crashes as it exits.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        module = importlib.import_module(package)
        if not module.__file__:  # Uninstalling one ONNX Runtime leaves the other an empty folder.
            raise ImportError("its files are missing, so uninstall it first")
    except ImportError as error:
        raise SetupError(f"an ONNX file needs the package {package} ({error}): {EXTRAS}") from error
    return module


def is_named_like_a_model(path: Path) -> bool:
    """Return whether a file's suffix is that of an ONNX file, or of one mistaken for that."""
    return any(path.suffix.lower() in ends for ends in ((".onnx",), *_OTHER_SUFFIXES))


def other_kind_of_file(path: Path) -> str | None:
    """Return what a file is, and what to do about it, if it is plainly not an ONNX file."""
    with path.open("rb") as file:
        start = file.read(64).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "empty"
    by_content = (what for starts, what in _OTHER_FILES.items() if start.startswith(starts))
    by_name = (what for ends, what in _OTHER_SUFFIXES.items() if path.suffix.lower() in ends)
    return next(by_content, None) or next(by_name, None)


def _load(path: Path) -> Any:
    """Return the file's ModelProto, without its external weights."""
    from google.protobuf.message import DecodeError

    if not path.is_file():
        what = "a folder, and not an ONNX file" if path.is_dir() else "not there"
        raise SetupError(f"the model {str(path)!r} is {what}")
    try:
        if kind := other_kind_of_file(path):
            raise SetupError(f"{str(path)!r} is {kind}")
        model = require("onnx").load_model_from_string(path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except DecodeError:
        model = None
    # The operator sets are stored after the graph, so a file that ends between the two lacks them.
    if model is None or not model.graph.output or not model.opset_import:
        raise SetupError(
            f"{str(path)!r} is not an ONNX file, or it is cut short: export or download it again"
        )
    return model


def _graphs(graph: Any) -> Iterator[Any]:
    """Yield a graph or a function, and every graph inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _graphs(inner)


def _weights(graph: Any) -> Iterator[Any]:
    yield from getattr(graph, "initializer", ())
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _dtype(element_type: int) -> np.dtype[Any]:
    return np.dtype(require("onnx").helper.tensor_dtype_to_np_dtype(element_type))


def _bytes_of(weight: Any) -> int:
    return int(np.prod(weight.dims, dtype=np.int64)) * _dtype(weight.data_type).itemsize


def _tensor(path: Path, value: Any) -> Tensor:
    declared = value.type.tensor_type
    if not declared.elem_type:
        raise SetupError(f"{value.name!r} of {str(path)!r} is not a tensor: export it with tensors")
    # Some exporters write a free dimension as 0 or -1, or name every one of them "?".
    shape = tuple(
        size.dim_value if size.dim_value > 0 else size.dim_param.strip("?") or None
        for size in declared.shape.dim
    )
    return Tensor(_dtype(declared.elem_type), shape)


def _data_files(path: Path, weights: list[Any]) -> tuple[Path, ...]:
    """Return the files of external weights. Raises SetupError if one is missing or too short."""
    needed: dict[Path, int] = {}
    for weight in weights:
        if weight.data_location == weight.EXTERNAL:
            entries = {entry.key: entry.value for entry in weight.external_data}
            # The name is UTF-8, whatever Python takes file names to be. In Triton, that is ASCII.
            name = Path(os.path.normpath(os.fsdecode(entries.get("location", "").encode())))
            end = int(entries.get("offset", 0)) + int(entries.get("length", 0))
            needed[name] = max(needed.get(name, 0), end)
    for name, length in needed.items():
        data, start = path.parent / name, f"{str(path)!r} keeps its weights in {str(name)!r}"
        if name.is_absolute() or ".." in name.parts:
            raise SetupError(f"{start}, outside its own folder, which ONNX Runtime does not allow")
        if not data.is_file():
            raise SetupError(f"{start}, which is missing: put it beside the model, under that name")
        if (size := data.stat().st_size) < length:
            what = other_kind_of_file(data) or f"cut short, at {size:,} of {length:,} bytes"
            raise SetupError(f"{start}, which is {what}")
    return tuple(needed)


def read(path: str | os.PathLike[str]) -> OnnxFile:
    """Read the ONNX file at `path`. Raises SetupError, with the fix, if it is not a whole one."""
    path = Path(path)
    model = _load(path)
    graphs = [graph for top in (model.graph, *model.functions) for graph in _graphs(top)]
    weights = [weight for graph in graphs for weight in _weights(graph)]
    operators = Counter(node.op_type for graph in graphs for node in graph.node)
    stored = {weight.name for weight in model.graph.initializer}
    inputs = (value for value in model.graph.input if value.name not in stored)
    try:
        return OnnxFile(
            path,
            {value.name: _tensor(path, value) for value in inputs},
            {value.name: _tensor(path, value) for value in model.graph.output},
            frozenset(operators),
            sum(map(_bytes_of, weights)),
            {entry.key: entry.value for entry in model.metadata_props},
            operators["NonMaxSuppression"],
            _data_files(path, weights),
        )
    except (KeyError, ValueError) as error:
        raise SetupError(f"{str(path)!r} is damaged, or newer than the package onnx") from error
