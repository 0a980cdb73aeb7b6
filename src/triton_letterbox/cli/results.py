"""The folder that `run` writes."""

import json
import re
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from PIL import Image

from letterbox_client import ImageError, Record
from letterbox_client.model import Model, Reply
from letterbox_client.results import BATCH_OUTPUTS, DETECTION_OUTPUTS, detections_of
from triton_letterbox.cli.drawing import Painter
from triton_letterbox.core import colours
from triton_letterbox.core.settings import DetectSettings, Settings

FOLDERS = ("tensors", "previews")


class _Folder:
    """The output folder. Its results.jsonl has a line per input, with paths relative to it."""

    outputs: tuple[str, ...]  # the model's outputs to request
    _KEYS: tuple[str, ...]
    _FOLDERS: tuple[str, ...]

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        for name in self._FOLDERS:
            (folder / name).mkdir(parents=True, exist_ok=True)
        self._lines: TextIO | None = None
        self._count = 0

    def _name(self, source: Record) -> str:
        # The line's number keeps names apart, whatever the inputs are called.
        label = source.file.name + f"-{source.index}" * (source.index is not None)
        return f"{self._count:06}-" + re.sub(r"[^\w.-]", "_", label)[-48:]

    def _write_line(self, source: Record, **values: Any) -> None:
        # The file is opened late, so that an earlier run's results survive a server that fails.
        self._lines = self._lines or (self._folder / "results.jsonl").open("w", buffering=1)
        blank = dict.fromkeys((*self._KEYS, "error"))
        place: dict[str, Any] = {"input": str(source.file)}
        if source.index is not None:
            place |= {"index": source.index, "offset": source.offset, "name": source.name}
        print(json.dumps({**place, **blank, **values}), file=self._lines)
        self._count += 1

    def add_failure(self, source: Record, error: ImageError) -> None:
        """Write the line of an image that has no result."""
        self._write_line(source, error={"code": error.code, "message": error.message})

    def close(self) -> None:
        if self._lines:
            self._lines.close()


class Tensors(_Folder):
    """The output folder for a letterbox model, with a .npy tensor and a preview per image."""

    outputs, _KEYS, _FOLDERS = BATCH_OUTPUTS, ("tensor", "preview", *BATCH_OUTPUTS[1:]), FOLDERS

    def __init__(self, folder: Path, settings: Settings) -> None:
        super().__init__(folder)
        self._settings = settings

    def add(self, source: Record, reply: Reply) -> None:
        """Write one image's tensor, preview and line."""
        name, image = self._name(source), reply.arrays["images"]
        tensor, preview = f"tensors/{name}.npy", f"previews/{name}.png"
        np.save(self._folder / tensor, image)
        picture = Image.fromarray(colours.picture(self._settings, image))
        picture.save(self._folder / preview, compress_level=1)
        facts = {key: reply.arrays[key].tolist() for key in BATCH_OUTPUTS[1:]}
        self._write_line(source, tensor=tensor, preview=preview, **facts)


class Boxes(_Folder):
    """The output folder for a detect model, with a preview that shows each image's boxes."""

    outputs, _FOLDERS = DETECTION_OUTPUTS, ("previews",)
    _KEYS = ("preview", "boxes", "scores", "classes", "labels")

    def __init__(self, folder: Path, settings: Settings, labels: list[str]) -> None:
        super().__init__(folder)
        self._painter, self._labels = Painter(settings), dict(enumerate(labels))

    def add(self, source: Record, reply: Reply) -> None:
        """Write one image's line, and its preview if that can be drawn."""
        found = detections_of([reply])
        boxes, scores, classes = (x[0].tolist() for x in (found.boxes, found.scores, found.classes))
        labels = [self._labels.get(number) or str(number) for number in classes]
        preview = None
        if picture := self._painter.draw(source, boxes, scores, classes, labels):
            preview = f"previews/{self._name(source)}.jpg"
            picture.save(self._folder / preview, quality=90)
        self._write_line(
            source, preview=preview, boxes=boxes, scores=scores, classes=classes, labels=labels
        )

    def close(self) -> None:
        self._painter.close()
        super().close()


def folder_for(model: Model, folder: Path, labels: list[str]) -> Tensors | Boxes:
    """Create and return the output folder that suits `model`.

    If the model lacks the outputs to fill it, this raises before anything is changed.
    """
    settings = model.settings()
    if isinstance(settings, DetectSettings):
        model.require(Boxes.outputs)
        return Boxes(folder, settings, labels)
    model.require(Tensors.outputs)
    if labels:
        raise ValueError(f"the model {model.name!r} returns no classes: leave out --labels")
    return Tensors(folder, settings)
