"""`run --coco`: the lines of results.jsonl as a file in COCO's results format."""

import argparse
import functools
import json
import logging
import math
import re
import sqlite3
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import orjson

from letterbox_client.datasets import WHOLE
from triton_letterbox.cli import whole_files
from triton_letterbox.cli.coco_ids import AnnotatedImage, Annotations, Id, Line, own_ids, place_of
from triton_letterbox.cli.job.model import require_boxes

log = logging.getLogger(__name__)

_EXAMPLES = 3
_START_OF_RESULTS = re.compile(rb'\s*(\Z|\[\s*\]|\[.*"score")', re.S)
_AGAIN = "then add --resume to write the COCO file without decoding anything again"

# What a warning says after its count. `{}` stands for the annotations file.
_NOT_FINITE = "detections that are left out, since a number of theirs is not finite"
_NO_CATEGORY = (
    "detections that are left out, since {} has no category with their class's name. "
    "To keep them, rename the category there and add --resume"
)
_NO_IMAGE = (
    "images that are left out, since {} has no file_name with which their path ends. "
    "To keep them, correct it there and add --resume"
)
_INEXACT = "images whose file_name in {} has other folders or another suffix, so check those"
_OTHER_SIZE = (
    "images whose results do not fit their size in {}, and so will score badly. Either the picture "
    "was resized, or it was annotated with the other value of --exif, which turns it"
)
_NO_RESULT = "images of {} that failed or were not among the inputs, and so count as missed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of the COCO file to the parser of `run`."""
    parser.add_argument("--coco", metavar="FILE", help="also write the results in COCO's format")
    parser.add_argument(
        "--coco-annotations",
        metavar="FILE",
        help="COCO annotations, whose image and category ids the --coco file then has",
    )


def export_for(options: argparse.Namespace) -> "Export | None":
    """Return the export that the options ask for, if any. Raises ValueError if it cannot work."""
    if options.coco is not None:
        return Export(options)
    if options.coco_annotations is not None:
        raise ValueError("--coco-annotations only gives the ids for --coco FILE: add that")
    return None


def _writable(text: str, out: Path) -> Path:
    """Return the path of --coco. Raises ValueError if it cannot be written, or is another file."""
    path = Path(text)
    try:
        if "://" in text or text.endswith("/") or path.is_dir() or path.resolve() == out.resolve():
            raise ValueError(f"--coco must name a local file, such as coco.json, and not {text!r}")
        if path.suffix == ".jsonl":  # It could be results.jsonl.
            raise ValueError(f"--coco writes one JSON list, so {text!r} must not end in .jsonl")
        if path.is_file():
            with path.open("rb") as file:
                if not _START_OF_RESULTS.match(file.read(1 << 20)):
                    raise ValueError(
                        f"--coco would replace {text!r}, which does not hold COCO results: name a "
                        "new file, and give any annotations as --coco-annotations"
                    )
        if path.is_file() or not path.exists():
            tempfile.TemporaryFile(dir=next(filter(Path.exists, path.parents))).close()
    except OSError as error:
        raise ValueError(f"--coco {text!r} cannot be written: {error.strerror}") from None
    return path


def _good_lines(path: Path) -> Iterator[Line]:
    with path.open("rb") as file:  # orjson would refuse the names that are not UTF-8.
        yield from (line for line in map(json.loads, file) if not line["error"])


def _some(texts: Iterable[str]) -> str:
    return ", ".join(repr(text) for text, _ in zip(texts, range(_EXAMPLES), strict=False))


def _corners(x: float, y: float, width: float, height: float, radians: float) -> list[float]:
    """Return an oriented box as a polygon: x and y of each corner in turn."""
    cos, sin, polygon = math.cos(radians) / 2, math.sin(radians) / 2, []
    for across, down in ((-width, -height), (width, -height), (width, height), (-width, height)):
        polygon += [x + across * cos - down * sin, y + across * sin + down * cos]
    return polygon


def _shapes(line: Line, row: int) -> dict[str, Any] | None:
    """Return a detection's score, box and further shapes, or None if a number is not finite."""
    score, box = line["scores"][row], line["boxes"][row]
    oriented = line["oriented_boxes"][row] if line.get("oriented_boxes") else ()
    if score is None or None in box or None in oriented:
        return None
    left, top, right, bottom = box
    shapes = {"score": score, "bbox": [left, top, right - left, bottom - top]}
    if oriented:
        shapes["segmentation"] = [_corners(*oriented)]
    if line.get("masks"):
        shapes["segmentation"] = line["masks"][row]
    if line.get("keypoints"):
        points = ((0, 0, 0) if None in each else (*each, 1)[:3] for each in line["keypoints"][row])
        shapes["keypoints"] = [value for point in points for value in point]
    return shapes


def _fits(line: Line, width: float, height: float) -> bool:
    """Return whether a line's results can be those of a picture of this size."""
    if line.get("masks"):
        return bool(line["masks"][0]["size"] == [height, width])
    return all((x or 0) <= width and (y or 0) <= height for _, _, x, y in line["boxes"])


class _Warnings:
    """Counts of what is wrong, with a few examples of each kind."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = defaultdict(list)

    def add(self, kind: str, example: str) -> None:
        self.counts[kind] += 1
        if len(self.examples[kind]) < _EXAMPLES and example not in self.examples[kind]:
            self.examples[kind].append(example)

    def log(self, annotations: str) -> None:
        for kind, count in self.counts.items():
            what, examples = kind.format(annotations), _some(self.examples[kind])
            log.warning("--coco: %s: %s, such as %s", what, f"{count:,}", examples)


class Export:
    """The COCO results file of one run."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._path = options, _writable(options.coco, options.out)
        self._is_part = options.shard != WHOLE
        given = options.coco_annotations
        self._annotations = None if given is None else Annotations(given)
        self._require_its_own_file()

    def _require_its_own_file(self) -> None:
        """Raise ValueError if a part would replace a file that can be another part's."""
        path, out, part = self._path, self._options.out, self._options.shard
        has_its_number = part.number in map(int, re.findall(r"[0-9]+", str(path)))
        is_its_own = has_its_number or path.resolve().is_relative_to(out.resolve())
        if self._is_part and path.is_file() and not is_its_own:
            raise ValueError(
                f"--coco would replace {str(path)!r}, which may be another part's: give each "
                f"--shard its own, such as {str(out / 'coco.json')!r}, {_AGAIN}"
            )

    def check(self, format: str | None, names: Mapping[int, str]) -> None:
        """Raise ValueError unless a model with this format and these classes can fill the file.

        `format` is None for a model that only preprocesses, and `names` is empty if not known.
        """
        require_boxes("--coco", format)
        # Only an ONNX file is known to have no names. Its classes are then called by their numbers.
        if (annotations := self._annotations) and (names or self._options.detector):
            labels = [*names.values()] or ["0", "1"]
            if {*map(annotations.category_of, labels)} == {None}:
                raise ValueError(_no_categories(annotations, labels))

    def write(self, lines: Path) -> None:
        """Write the file from a finished results.jsonl. Raises ValueError if an id is in doubt."""
        warnings, separator = _Warnings(), b"\n"
        self._require_its_own_file()  # Another part may have written it meanwhile.
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with whole_files.writing(self._path) as file:
            file.write(b"[")
            for result in self._results(lines, warnings):
                file.write(separator + orjson.dumps(result))
                separator = b",\n"
            file.write(b"\n]\n")
        warnings.log(self._annotations.shown if self._annotations else "")
        if separator == b"\n" and not self._is_part:
            log.warning("%r is an empty list, which pycocotools cannot load", str(self._path))

    def _results(self, lines: Path, warnings: _Warnings) -> Iterator[dict[str, Any]]:
        """Yield COCO's object for each detection."""
        annotations, has_category = self._annotations, False
        category_of = annotations and functools.cache(annotations.category_of)
        if annotations:
            images = self._annotated(lines, annotations, warnings)
        else:
            id_of = own_ids(self._options.inputs)
            images = ((line, id_of(line)) for line in _good_lines(lines))
        for line, image_id in self._distinct(images):
            for row, (number, label) in enumerate(
                zip(line["classes"], line["labels"], strict=True)
            ):
                category_id = category_of(label) if category_of else number
                has_category |= category_id is not None
                if category_id is None:
                    warnings.add(_NO_CATEGORY, label)
                elif shapes := _shapes(line, row):
                    yield {"image_id": image_id, "category_id": category_id, **shapes}
                else:
                    warnings.add(_NOT_FINITE, place_of(line))
        labels = warnings.examples[_NO_CATEGORY]
        if annotations and labels and not has_category and all(map(str.isdecimal, labels)):
            raise ValueError(_no_categories(annotations, labels))

    def _annotated(
        self, lines: Path, annotations: Annotations, warnings: _Warnings
    ) -> Iterator[tuple[Line, Id]]:
        """Yield each good line whose image the annotations have, with the image's id there."""
        # Where some names match exactly, train/1.jpg is not a misspelling of val/1.jpg.
        exactly = any(annotations.images_like(line, True) for line in _good_lines(lines))
        found: set[AnnotatedImage] = set()
        for line in _good_lines(lines):
            place, images = place_of(line), annotations.images_like(line, exactly)
            if not images:
                warnings.add(_NO_IMAGE, place)
                continue
            if len({image.id for image in images}) > 1:
                raise ValueError(
                    f"{place!r} could be several images of {annotations.shown}, such as "
                    f"{_some(image.name for image in images)}: make each file_name there the end "
                    f"of one image's path, {_AGAIN}"
                )
            found.add(image := images[0])
            if not exactly:
                warnings.add(_INEXACT, f"{place} as {image.name}")
            if image.size_wh and not _fits(line, *image.size_wh):
                warnings.add(_OTHER_SIZE, place)
            yield line, image.id
        if warnings.counts[_NO_IMAGE] and not found:
            raise ValueError(
                f"no image is in {annotations.shown}: it has "
                f"{_some(image.name for image in annotations.images)}, and the inputs are "
                f"{_some(warnings.examples[_NO_IMAGE])}. Give their --coco-annotations, {_AGAIN}"
            )
        for image in () if self._is_part else annotations.images:
            if image not in found:
                warnings.add(_NO_RESULT, image.name)

    def _distinct(self, images: Iterator[tuple[Line, Id]]) -> Iterator[tuple[Line, Any]]:
        """Yield each line with its id as JSON. Raises ValueError if two lines have the same."""
        try:
            with closing(sqlite3.connect("")) as seen:  # a temporary file, so memory stays flat
                seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, place TEXT) WITHOUT ROWID")
                for line, id in images:
                    row = text, place = json.dumps(id), ascii(place_of(line))
                    if not seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", row).rowcount:
                        query = seen.execute("SELECT place FROM ids WHERE id = ?", [text])
                        raise ValueError(
                            f"{query.fetchone()[0]} and {place} would both have the image id "
                            f"{text}: leave one out, or give --coco-annotations in which each has "
                            f"its own file_name and id, {_AGAIN}"
                        )
                    yield line, orjson.Fragment(text)
        except sqlite3.OperationalError as error:
            raise OSError(f"--coco cannot keep its image ids in TMPDIR: {error}") from None


def _no_categories(annotations: Annotations, labels: list[str]) -> str:
    """Return the message for a model none of whose classes, such as `labels`, is a category."""
    has = "have only numbers" if all(map(str.isdecimal, labels)) else f"begin {_some(labels)}"
    return (
        f"no class of the model is a category of {annotations.shown}. The categories begin "
        f"{_some(name for name, _ in annotations.categories)}, and the classes {has}: "
        "give --labels a file with the categories' names, in the model's order"
    )
