"""The files and the line of results.jsonl that an outcome becomes, for each kind of model."""

import errno
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray
from PIL import Image

from letterbox_client import Record
from letterbox_client.model import PLAIN_VALUES
from letterbox_client.results import BATCH_OUTPUTS
from triton_letterbox.cli import whole_files
from triton_letterbox.cli.job.labels import Labels
from triton_letterbox.cli.job.model import JobModel, Outcome, require_boxes
from triton_letterbox.cli.job.pictures import PictureMaker, encoded
from triton_letterbox.core import colours
from triton_letterbox.core.result_tensors import SECOND
from triton_letterbox.core.results import Found
from triton_letterbox.core.settings import DetectSettings

log = logging.getLogger(__name__)

TENSORS, PREVIEWS, CROPS = "tensors", "previews", "crops"
_GEOMETRY = BATCH_OUTPUTS[1:]
# The outputs that only some detect models have, and that go into a line under their own names.
_FURTHER = ("masks", "keypoints", "oriented_boxes", "has_second", "second_labels", "second_scores")


class Wanted(NamedTuple):
    """Which kinds of file to write, where the model gives them."""

    tensors: bool = True
    previews: bool = True
    crops: bool = False


def _as_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)[-48:]


def _as_json(value: Any) -> str:
    """Return a value as JSON, in which a number that is not finite is null.

    Most of a line is the numbers of arrays, which orjson writes far faster than `json`. Text
    is left to `json`, which keeps a line ASCII and can escape a file name that is not UTF-8.
    """
    if not isinstance(value, np.ndarray):
        return "null" if value is None else json.dumps(value)
    exact = np.ascontiguousarray(value, np.float64 if value.dtype.kind == "f" else None)
    return orjson.dumps(exact, option=orjson.OPT_SERIALIZE_NUMPY).decode().replace(",", ", ")


class ImageFiles:
    """The files of one record. The number of its line keeps their names apart from all others.

    Attributes:
        written: the names of those that exist, relative to `folder`.
    """

    def __init__(self, folder: Path, number: int, record: Record) -> None:
        self.folder, self._number, self._record = folder, number, record
        self.written: list[str] = []

    @property
    def stem(self) -> str:
        file, index = self._record.file, self._record.index
        return f"{self._number:06}-{_as_file_name(file.name + f'-{index}' * (index is not None))}"

    def write(self, name: str, content: bytes | NDArray[Any]) -> str:
        """Write a file whole or not at all, an array as .npy, and return its `name`."""
        with whole_files.writing(self.folder / name) as file:
            if isinstance(content, np.ndarray):
                # Objects would be pickled, and NumPy's own writes do not say why they failed.
                array = np.asarray(content, "S" if content.dtype.hasobject else None, order="C")
                header = np.lib.format.header_data_from_array_1_0(array)  # type: ignore[no-untyped-call]
                np.lib.format.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call]
                file.write(array.data)
            else:
                file.write(content)
        self.written.append(name)
        return name

    def write_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> dict[str, str]:
        """Write a .npy file for each of a network's outputs, and return their paths by name."""
        return {
            name: self.write(f"{TENSORS}/{self.stem}.{number}-{_as_file_name(name)}.npy", array)
            for number, (name, array) in enumerate(arrays.items())
        }

    def write_crop(self, found: Found, row: int, content: bytes) -> str | None:
        """Write a detection's crop and return its path, or warn and return None."""
        # The number keeps apart classes whose names are alike, and makes even ".." a plain name.
        folder = f"{CROPS}/{found.classes[row]}-{_as_file_name(found.labels[row])}"
        try:
            (self.folder / folder).mkdir(exist_ok=True)
            return self.write(f"{folder}/{self.stem}.{row}.png", content)
        except (OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # Nothing else could be written either.
            log.warning("%s: crop %d is not saved: %s", self._record, row, error)
            return None

    def remove(self) -> None:
        """Delete what was written, since no line will name it."""
        for name in self.written:
            with suppress(OSError):
                (self.folder / name).unlink()


class Layout:
    """How one kind of model's outcomes are kept. Several threads may call `line` at once.

    Attributes:
        arrays: the names for `Outcome.arrays`.
        folders: those that it writes files in. With none, `line` is quick.
    """

    def __init__(self, keys: list[str], arrays: list[str], folders: list[str]) -> None:
        self._blank, self.arrays, self.folders = dict.fromkeys([*keys, "error"]), arrays, folders

    def line(self, outcome: Outcome, files: ImageFiles) -> bytes:
        """Write an outcome's files, and return the line that names them."""
        record, error = outcome.record, outcome.error
        values: dict[str, Any] = {"input": str(record.file)}
        if record.index is not None:
            values |= {"index": record.index, "offset": record.offset, "name": record.name}
        values |= self._blank
        if error:
            values["error"] = {"code": error.code, "message": error.message}
        else:
            values |= self._values(outcome, files)
        pairs = [f'"{key}": {_as_json(value)}' for key, value in values.items()]
        return f"{{{', '.join(pairs)}}}\n".encode()

    def _values(self, outcome: Outcome, files: ImageFiles) -> dict[str, Any]:
        raise NotImplementedError

    def close(self) -> None:
        """Free what it holds. Calls that are under way may then fail."""


class _Tensors(Layout):
    """For a letterbox model: a .npy tensor, and a preview of it."""

    def __init__(self, model: JobModel, wanted: Wanted) -> None:
        folders = [TENSORS] * wanted.tensors + [PREVIEWS] * wanted.previews
        arrays = ["images"] * bool(folders) + [*_GEOMETRY]
        super().__init__(["tensor", "preview", *_GEOMETRY], arrays, folders)
        self._settings = model.settings

    def _values(self, outcome: Outcome, files: ImageFiles) -> dict[str, Any]:
        values: dict[str, Any] = dict(outcome.arrays)
        image = values.pop("images", None)
        if TENSORS in self.folders:
            values["tensor"] = files.write(f"{TENSORS}/{files.stem}.npy", image)
        if PREVIEWS in self.folders:
            preview = encoded(Image.fromarray(colours.picture(self._settings, image)), "PNG")
            values["preview"] = files.write(f"{PREVIEWS}/{files.stem}.png", preview)
        return values


class _RawOutputs(Layout):
    """For the format `raw`: a .npy file for each output."""

    def __init__(self, model: JobModel) -> None:
        geometry = [name for name in _GEOMETRY if name in model.outputs]
        super().__init__(["outputs", *geometry], geometry, [TENSORS])

    def _values(self, outcome: Outcome, files: ImageFiles) -> dict[str, Any]:
        assert outcome.found and outcome.found.outputs
        # A server gives a scalar as an array of one value, and the file is the same without one.
        outputs = {name: np.atleast_1d(each) for name, each in outcome.found.outputs.items()}
        return {"outputs": files.write_arrays(outputs), **outcome.arrays}


class _Detections(Layout):
    """For a detect model: what was found, a preview that shows it, and any crops."""

    def __init__(self, model: JobModel, wanted: Wanted, labels: Labels, threads: int) -> None:
        has_arrays = any(name.startswith(SECOND) for name in model.outputs)
        self._results = ["boxes", "scores", "classes", "labels"]
        self._results += [key for key in _FURTHER if key in model.outputs]
        keys = ["preview", *self._results, *["second"] * has_arrays, *["crops"] * wanted.crops]
        folders = [PREVIEWS] * wanted.previews + [CROPS] * wanted.crops
        self._labels, own, self._pictures = labels, model.settings, None
        if folders:
            self._pictures = PictureMaker(own, threads, wanted.crops)
        super().__init__(keys, [], folders + [TENSORS] * (has_arrays and wanted.tensors))
        # With tiles, it warns once if a picture has this many results.
        self._most = own.max_detections if isinstance(own, DetectSettings) and own.tile_size else -1

    def _values(self, outcome: Outcome, files: ImageFiles) -> dict[str, Any]:
        record, found = outcome.record, outcome.found
        assert found
        if len(found.scores) == (most := self._most):
            self._most = -1
            log.warning("%s may have more than max_detections=%d: raise that", record, most)
        if self._labels.path:
            found = found._replace(labels=[*map(self._labels.name, found.classes.tolist())])
        values = {key: getattr(found, key) for key in self._results}
        if found.masks is not None:
            values["masks"] = found.masks.coco()
        if found.second and TENSORS in self.folders:
            values["second"] = files.write_arrays(found.second)
        if self._pictures:
            preview = f"{PREVIEWS}/{files.stem}.jpg" if PREVIEWS in self.folders else None
            crops = self._pictures.make(record, found, preview and str(files.folder / preview))
            if preview and crops is not None:
                values["preview"] = preview
                files.written.append(preview)
            if CROPS in self.folders:
                rows = enumerate(crops or [None] * len(found.boxes))
                values["crops"] = [crop and files.write_crop(found, n, crop) for n, crop in rows]
        return values

    def close(self) -> None:
        if self._pictures:
            self._pictures.close()


def _require_crops(model: JobModel) -> None:
    """Raise ValueError unless the model gives boxes, in a frame that is known here."""
    require_boxes("--save-crops", model.format)
    if model.hides_pixels:
        raise ValueError(
            f"--save-crops must decode as the model {model.name!r} does, whose rules are in a "
            f"preprocessor file on the server: {PLAIN_VALUES}"
        )


def layout_for(model: JobModel, wanted: Wanted, labels: Labels, threads: int) -> Layout:
    """Return the layout that suits a model, for use by `threads`. Raises ValueError."""
    if wanted.crops:
        _require_crops(model)
    if labels.path and model.format in (None, "raw"):
        raise ValueError(f"the model {model.name!r} returns no classes: leave out --labels")
    if model.format == "raw":
        if not wanted.tensors:
            raise ValueError("the format raw gives nothing but tensors: leave out --no-tensors")
        return _RawOutputs(model)
    if wanted.previews and model.hides_pixels:  # They could only be a guess.
        wanted = wanted._replace(previews=False)
        log.warning(
            "there are no previews, since the rules of %r are in a preprocessor file on the "
            "server: %s",
            model.name,
            PLAIN_VALUES,
        )
    return _Detections(model, wanted, labels, threads) if model.format else _Tensors(model, wanted)
