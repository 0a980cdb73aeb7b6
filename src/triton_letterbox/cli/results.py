"""The folder that `run` writes."""

import errno
import fcntl
import io
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from letterbox_client import ImageError, Record
from letterbox_client.model import PLAIN_VALUES, Model, Reply
from letterbox_client.results import BATCH_OUTPUTS, detection_outputs, found_in
from triton_letterbox.cli.decoding import Decoded, PictureReader
from triton_letterbox.cli.drawing import Painter
from triton_letterbox.cli.labels import Labels
from triton_letterbox.core import colours
from triton_letterbox.core.regions import rectangles_in
from triton_letterbox.core.result_json import plain
from triton_letterbox.core.result_tensors import SECOND
from triton_letterbox.core.results import Found
from triton_letterbox.core.settings import DetectSettings, Settings

log = logging.getLogger(__name__)

FOLDERS = ("tensors", "previews")
CROPS = "crops"
LINES = "results.jsonl"
# The outputs that only some detect models have, and that go into a line under their own names.
_FURTHER = ("masks", "keypoints", "oriented_boxes", "has_second", "second_labels", "second_scores")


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

    def _write_picture(self, name: str, picture: Image.Image, format: str, **options: int) -> None:
        picture.save(content := io.BytesIO(), format, **options)
        self._write_file(name, content)

    def _write_arrays(self, source: Record, arrays: Mapping[str, NDArray[Any]]) -> dict[str, str]:
        """Write a .npy file for each of a network's outputs, and return their paths by name."""
        paths = {}
        for number, (name, array) in enumerate(arrays.items()):
            paths[name] = f"tensors/{self._name(source)}.{number}-{_as_file_name(name)}.npy"
            # Objects would be pickled.
            np.save(content := io.BytesIO(), array.astype("S") if array.dtype.hasobject else array)
            self._write_file(paths[name], content)
        return paths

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
            self._write_picture(preview, picture, "PNG", compress_level=1)
        facts = {key: reply.arrays[key].tolist() for key in BATCH_OUTPUTS[1:]}
        self._write_line(source, tensor=tensor, preview=preview, **facts)


class Drawings(_Folder):
    """The output folder for a detect model, with a preview that shows what each image holds."""

    def __init__(self, folder: Path, model: Model, labels: Labels, saves_crops: bool) -> None:
        self.outputs = tuple(detection_outputs(model))
        has_arrays = any(name.startswith(SECOND) for name in self.outputs)
        further = [key for key in _FURTHER if key in self.outputs]
        further += ["second"] * has_arrays + ["crops"] * saves_crops
        self._KEYS = ("preview", "boxes", "scores", "classes", "labels", *further)
        self._FOLDERS = ("previews", *["tensors"] * has_arrays, *[CROPS] * saves_crops)
        super().__init__(folder)
        settings = _settings_for_previews(model)
        self._model, self._labels, self._saves_crops = model, labels, saves_crops
        own = model.settings()
        # With tiles, it warns once if a picture has this many results.
        self._most = own.max_detections if isinstance(own, DetectSettings) and own.tile_size else -1
        self._reader, self._painter = settings and PictureReader(settings), Painter()

    def add(self, source: Record, reply: Reply) -> None:
        """Write one image's line and files. It has a preview and crops only if it decodes here."""
        found = found_in(self._model, reply)
        if len(found.scores) == self._most:
            log.warning("%s may have more than max_detections=%d: raise that", source, self._most)
            self._most = -1
        if self._labels.path:
            found = found._replace(labels=[*map(self._labels.name, found.classes.tolist())])
        values: dict[str, Any] = {"labels": found.labels}
        for key, each in found._asdict().items():
            if isinstance(each, np.ndarray):
                values[key] = plain(each)
        if found.masks is not None:
            values["masks"] = found.masks.coco()
        if found.second_labels is not None:
            values["second_labels"] = found.second_labels
        if found.second:
            values["second"] = self._write_arrays(source, found.second)
        if self._reader:
            values |= self._write_pictures(source, found, self._reader)
        self._write_line(source, **values)

    def _write_pictures(
        self, source: Record, found: Found, reader: PictureReader
    ) -> dict[str, Any]:
        """Write the preview and any crops, and return their paths as the line has them."""
        paths: dict[str, Any] = {}
        if decoded := reader.for_preview(source):
            paths["preview"] = name = f"previews/{self._name(source)}.jpg"
            self._write_picture(name, self._painter.draw(decoded, found), "JPEG", quality=90)
        if self._saves_crops:
            rows = range(len(found.boxes))
            if rows and not (decoded and decoded.scale == (1, 1)):
                decoded = reader.for_crops(source)
            paths["crops"] = [decoded and self._write_crop(source, decoded, found, n) for n in rows]
        return paths

    def _write_crop(self, source: Record, whole: Decoded, found: Found, row: int) -> str | None:
        """Write a detection's crop and return its path, or None if it is empty or is not saved."""
        height, width, _ = whole.pixels.shape
        (rectangle,) = rectangles_in(found.boxes[[row]], (width, height))
        if isinstance(rectangle, ImageError):
            return None
        left, top, across, down = rectangle
        # The number keeps apart classes whose names are alike, and makes even ".." a plain name.
        folder = f"{CROPS}/{found.classes[row]}-{_as_file_name(found.labels[row])}"
        name = f"{folder}/{self._name(source)}.{row}.png"
        try:
            (self._folder / folder).mkdir(exist_ok=True)
            crop = Image.fromarray(whole.pixels[top : top + down, left : left + across])
            self._write_picture(name, crop, "PNG", compress_level=1)
        except (OSError, UnicodeError, MemoryError) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # Nothing else could be written either.
            log.warning("%s: crop %d is not saved: %s", source, row, str(error) or "no memory")
            return None
        return name

    def close(self) -> None:
        if self._reader:
            self._reader.close()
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
        paths = self._write_arrays(source, {name: reply.arrays[name] for name in self._own})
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


def _require_crops(model: Model, detects: bool) -> None:
    """Raise ValueError unless the model gives boxes, in a frame that is known here."""
    if not detects or model.format in ("classify", "raw"):
        why = f"its format is {model.format}" if detects else "it only preprocesses"
        raise ValueError(
            f"--save-crops needs boxes, and the model {model.name!r} gives none, since {why}: "
            "give a detector as --model"
        )
    if model.hides_pixels:
        raise ValueError(
            f"--save-crops must decode as the model {model.name!r} does, whose rules are in a "
            f"preprocessor file on the server: {PLAIN_VALUES}"
        )


def folder_for(
    model: Model, folder: Path, labels: Labels, saves_crops: bool
) -> Tensors | Drawings | RawOutputs:
    """Create and return the output folder that suits `model`.

    If the model lacks the outputs to fill it, this raises before anything is changed.
    """
    detects = isinstance(model.settings(), DetectSettings)
    if saves_crops:
        _require_crops(model, detects)
    model.require(detection_outputs(model) if detects else Tensors.outputs)
    if detects and model.format != "raw":
        return Drawings(folder, model, labels, saves_crops)
    if labels.path:
        raise ValueError(f"the model {model.name!r} returns no classes: leave out --labels")
    return RawOutputs(folder, model) if detects else Tensors(folder, _settings_for_previews(model))
