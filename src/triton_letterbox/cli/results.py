"""The folder that `run` writes."""

import fcntl
import io
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from letterbox_client import ImageError, Record
from letterbox_client.model import PLAIN_VALUES, Model, Reply
from letterbox_client.results import BATCH_OUTPUTS, detection_outputs, found_in
from triton_letterbox.cli.drawing import Painter
from triton_letterbox.cli.labels import Labels
from triton_letterbox.core import colours
from triton_letterbox.core.result_json import plain
from triton_letterbox.core.settings import DetectSettings, Settings

log = logging.getLogger(__name__)

FOLDERS = ("tensors", "previews")
LINES = "results.jsonl"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder` for the block. Raises ValueError if one is in it.

    The lock is on the folder itself, and the kernel releases it however the process ends.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fix = "wait for it to end, or give another --out"
            raise ValueError(f"another run is writing to {str(folder)!r}: {fix}") from None
        except OSError as error:  # Some network file systems have no locks.
            log.warning("%r cannot be locked against other runs: %s", str(folder), error.strerror)
        yield
    finally:
        os.close(descriptor)


def _as_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)[-48:]


class _Folder:
    """The output folder. Its results.jsonl has a line per input, with paths relative to it."""

    outputs: tuple[str, ...]  # the model's outputs to request
    _KEYS: tuple[str, ...]
    _FOLDERS: tuple[str, ...]

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        for name in self._FOLDERS:
            (folder / name).mkdir(parents=True, exist_ok=True)
        self._lines: io.FileIO | None = None
        self._count = self._whole_bytes = 0

    def _name(self, source: Record) -> str:
        # The line's number keeps names apart, whatever the inputs are called.
        label = source.file.name + f"-{source.index}" * (source.index is not None)
        return f"{self._count:06}-{_as_file_name(label)}"

    def _open_lines(self) -> io.FileIO:
        """Return results.jsonl, which replaces an earlier run's only once there is a result."""
        if not self._lines:
            path = self._folder / LINES
            replaces = path.is_file() and path.stat().st_size > 0
            self._lines = path.open("wb", buffering=0)
            if replaces:
                log.warning("replacing %r from an earlier run", str(path))
        return self._lines

    def _write_file(self, name: str, content: io.BytesIO) -> None:
        """Write a file whole, or leave none of it.

        The content is made in memory, because NumPy's own writes do not say why they failed.
        """
        self._open_lines()  # An earlier run's lines must not outlive the files that they name.
        path = self._folder / name
        try:
            path.write_bytes(content.getbuffer())
        except OSError as error:
            if error.filename is None:  # The file was opened, so part of it may be there.
                with suppress(OSError):
                    path.unlink()
            raise OSError(error.errno, error.strerror, str(path)) from None

    def _append(self, line: bytes) -> None:
        """Add a line to results.jsonl whole, or leave none of it."""
        lines, written = self._open_lines(), 0
        try:
            while written < len(line):
                written += lines.write(line[written:])
        except OSError as error:
            with suppress(OSError):
                lines.truncate(self._whole_bytes)
            raise OSError(error.errno, error.strerror, str(self._folder / LINES)) from None
        self._whole_bytes += written

    def _write_preview(self, name: str, picture: Image.Image, format: str, **options: int) -> None:
        picture.save(content := io.BytesIO(), format, **options)
        self._write_file(name, content)

    def _write_line(self, source: Record, **values: Any) -> None:
        blank = dict.fromkeys((*self._KEYS, "error"))
        place: dict[str, Any] = {"input": str(source.file)}
        if source.index is not None:
            place |= {"index": source.index, "offset": source.offset, "name": source.name}
        self._append(json.dumps({**place, **blank, **values}).encode() + b"\n")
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

    def __init__(self, folder: Path, settings: Settings | None) -> None:
        """Without the model's `settings`, there are no previews."""
        super().__init__(folder)
        self._settings = settings

    def add(self, source: Record, reply: Reply) -> None:
        """Write one image's tensor, preview and line."""
        name, image = self._name(source), reply.arrays["images"]
        tensor, preview = f"tensors/{name}.npy", None
        np.save(content := io.BytesIO(), image)
        self._write_file(tensor, content)
        if self._settings:
            preview = f"previews/{name}.png"
            picture = Image.fromarray(colours.picture(self._settings, image))
            self._write_preview(preview, picture, "PNG", compress_level=1)
        facts = {key: reply.arrays[key].tolist() for key in BATCH_OUTPUTS[1:]}
        self._write_line(source, tensor=tensor, preview=preview, **facts)


class Drawings(_Folder):
    """The output folder for a detect model, with a preview that shows what each image holds."""

    _FOLDERS = ("previews",)

    def __init__(self, folder: Path, model: Model, labels: Labels) -> None:
        super().__init__(folder)
        settings = _settings_for_previews(model)
        self._model, self._painter, self._labels = model, settings and Painter(settings), labels
        self.outputs = tuple(detection_outputs(model))
        further = (key for key in ("masks", "keypoints", "oriented_boxes") if key in self.outputs)
        self._KEYS = ("preview", "boxes", "scores", "classes", "labels", *further)

    def add(self, source: Record, reply: Reply) -> None:
        """Write one image's line, and its preview if that can be drawn."""
        found = found_in(self._model, reply)
        if self._labels.path:
            found = found._replace(labels=[*map(self._labels.name, found.classes.tolist())])
        values: dict[str, Any] = {"labels": found.labels}
        for key, each in found._asdict().items():
            if isinstance(each, np.ndarray):
                values[key] = plain(each)
        if found.masks is not None:
            values["masks"] = found.masks.coco()
        if self._painter and (picture := self._painter.draw(source, found)):
            values["preview"] = f"previews/{self._name(source)}.jpg"
            self._write_preview(values["preview"], picture, "JPEG", quality=90)
        self._write_line(source, **values)

    def close(self) -> None:
        if self._painter:
            self._painter.close()
        super().close()


class RawOutputs(_Folder):
    """The output folder under the format `raw`, with a .npy file for each output of each image."""

    _FOLDERS = ("tensors",)

    def __init__(self, folder: Path, model: Model) -> None:
        super().__init__(folder)
        self._own = detection_outputs(model)
        self._facts = [name for name in BATCH_OUTPUTS[1:] if name in model.outputs]
        self.outputs, self._KEYS = (*self._own, *self._facts), ("outputs", *self._facts)

    def add(self, source: Record, reply: Reply) -> None:
        """Write one image's files and line."""
        paths = {}
        for number, name in enumerate(self._own):
            array = reply.arrays[name]
            paths[name] = f"tensors/{self._name(source)}.{number}-{_as_file_name(name)}.npy"
            # Objects would be pickled.
            np.save(content := io.BytesIO(), array.astype("S") if array.dtype.hasobject else array)
            self._write_file(paths[name], content)
        facts = {key: reply.arrays[key].tolist() for key in self._facts}
        self._write_line(source, outputs=paths, **facts)


def _settings_for_previews(model: Model) -> Settings | None:
    """Return the model's settings, or warn and return None if previews could only be a guess."""
    if not model.hides_pixels:
        return model.settings()
    log.warning(
        "there are no previews, since the rules of %r are in a preprocessor file on the server: %s",
        model.name,
        PLAIN_VALUES,
    )
    return None


def folder_for(model: Model, folder: Path, labels: Labels) -> Tensors | Drawings | RawOutputs:
    """Create and return the output folder that suits `model`.

    If the model lacks the outputs to fill it, this raises before anything is changed.
    """
    detects = isinstance(model.settings(), DetectSettings)
    model.require(detection_outputs(model) if detects else Tensors.outputs)
    if detects and model.format != "raw":
        return Drawings(folder, model, labels)
    if labels.path:
        raise ValueError(f"the model {model.name!r} returns no classes: leave out --labels")
    return RawOutputs(folder, model) if detects else Tensors(folder, _settings_for_previews(model))
