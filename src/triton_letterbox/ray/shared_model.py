"""Carrying an ONNX model from the driver's disk to the actors of every node."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ray

from triton_letterbox.modelspec import onnx_detector, second
from triton_letterbox.networks import preflight
from triton_letterbox.networks.inference import describe

_PATHS = ("detector", "labels", "second_model", "second_labels")


class SharedModel(NamedTuple):
    """A model's complete settings, and a reference to the bytes of its files by relative path."""

    settings: dict[str, Any]
    files: Any

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Give the path and the settings for a `Detector`, whose files last for the block."""
        with tempfile.TemporaryDirectory(prefix="letterbox-model-") as folder:
            for name, content in ray.get(self.files).items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            settings = {n: Path(folder, v) if n in _PATHS else v for n, v in self.settings.items()}
            yield settings.pop("detector"), settings


def share_model(model: str | os.PathLike[str], **settings: object) -> SharedModel:
    """Put an ONNX model into Ray's object store, for `Detect` on nodes that lack its files.

    Its external weights, class names, config and any second model go with it, and so do the
    `settings` of `Detector`. The model is tried here first, so a mistake raises ValueError or
    RuntimeError at once, and not in an actor.
    """
    described = describe(model, settings)
    preflight.require_runnable(described)
    chosen, files = onnx_detector.stored_in(Path(), described)
    kept = second.kept_in(Path(), described.settings)
    contents = {
        name: source.encode() if isinstance(source, str) else source.read_bytes()
        for name, source in kept.beside(files).items()
    }
    return SharedModel(kept.in_place_of(chosen), ray.put(contents))
