"""The files and the settings of a detect model whose network is an ONNX file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_letterbox.core import parsers
from triton_letterbox.core.selection import Names
from triton_letterbox.modelspec import detector
from triton_letterbox.networks import onnx_file
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.interface import Tensors

_LABELS = "labels.json"
_ANY_NETWORK = "network.onnx"  # Triton's Python can open no file whose name is beyond ASCII

# The text of each file to write, or the file of which it is a copy.
Files = dict[Path, str | Path]


def file_for(given: str | os.PathLike[str], repository: Path | None) -> Path | None:
    """Return the file that a user means by a detector, or None if they mean a model's name.

    A model in the `repository` comes first, whatever its name ends in.
    """
    path = Path(given)
    if isinstance(given, os.PathLike):
        return path
    try:
        name = parsers.model_name(given)
    except ValueError:
        return path if path.is_file() or onnx_file.is_named_like_a_model(path) else None
    if repository and (repository / name).is_dir():
        return None
    is_other_file = path.is_file() and (onnx_file.is_named_like_a_model(path) or not repository)
    return path if is_other_file or path.suffix.lower() == ".onnx" else None


def labels_in(version: Path, names: Names) -> tuple[dict[str, str], Files]:
    """Return the setting `labels` and its file, for a model that keeps `names` in `version`."""
    text = json.dumps({"id2label": dict(sorted(names.items()))}, indent=1)
    return {"labels": _LABELS}, {version / _LABELS: text + "\n"}


def stored_in(version: Path, described: Described) -> tuple[dict[str, Any], Files]:
    """Return the settings and the files for a model that needs nothing outside `version`."""
    file, name = described.file, described.file.path.name
    if not (name.isascii() and name.isprintable() and name.lower().endswith(".onnx")):
        name = _ANY_NETWORK
    chosen = {k: v for k, v in described.chosen.items() if k != "labels"} | {"detector": name}
    files: Files = {version / name: file.path}
    if described.names and not described.has_own_names:
        labels, its_file = labels_in(version, described.names)
        chosen, files = chosen | labels, files | its_file
    for data in file.data_files:
        if version / data in files or data.name == "model.py":
            raise ValueError(
                f"{str(file.path)!r} keeps its weights in {str(data)!r}, a name of ours"
            )
        files[version / data] = file.path.parent / data
    return chosen, files


def own_outputs(described: Described) -> Tensors:
    """Return the network's outputs as `detect` declares them under `raw`, and otherwise none."""
    if not described.settings.is_raw:
        return {}
    outputs: Mapping[str, onnx_file.Tensor] = described.file.outputs
    if unknown := [name for name, tensor in outputs.items() if not tensor.shape]:
        raise ValueError(
            f"{str(described.file.path)!r} does not declare the rank of {unknown[0]!r}, which "
            "Triton needs: save the file again after onnx.shape_inference.infer_shapes"
        )
    whole = described.spec.unbatched
    return detector.own_outputs(
        {n: (t.triton_type, t.all_dims if n in whole else t.dims) for n, t in outputs.items()},
        described.spec.name,
    )
