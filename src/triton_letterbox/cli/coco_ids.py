"""The image and category ids of a COCO results file: from the inputs, or from annotations."""

import functools
import itertools
import json
import operator
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from letterbox_client.datasets.record import IMAGE_SUFFIX
from letterbox_client.datasets.remote import URL, RemoteFile, redacted

Id = int | float | str
Line = Mapping[str, Any]  # of results.jsonl
_Parts = tuple[str, ...]

_NUMBER = re.compile(r"0*([0-9]{1,15})")  # Every reader of JSON holds so many digits exactly.
# COCO's names for the classes that Pascal VOC and Darknet call otherwise.
_SYNONYMS = {
    "aeroplane": "airplane",
    "hairdryer": "hairdrier",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def _parts(path: str) -> _Parts:
    """Split a path of any system, or a URL, into its folders and its name."""
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", path))
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _without_suffix(parts: _Parts) -> _Parts:
    return (*parts[:-1], *(IMAGE_SUFFIX.sub("", name) for name in parts[-1:]))


def _shared(first: _Parts, second: _Parts) -> _Parts:
    """Return the parts with which two paths both begin."""
    return first[: sum(itertools.takewhile(bool, map(operator.eq, first, second)))]


def place_of(line: Line) -> str:
    """Return the path of a line's image. A shard counts as a folder of its records."""
    if line.get("index") is None:
        return str(line["input"])
    return f"{line['input']}/{line['name'] or line['index']}"


def own_ids(inputs: Sequence[str]) -> Callable[[Line], Id]:
    """Return a function that gives an image's id: its path below what all the `inputs` share.

    A name that is only a number and a suffix gives that number. The id depends on no other image,
    so every part of a job agrees on it.
    """
    shared = functools.reduce(_shared, map(_parts, map(redacted, inputs)))

    def id_of(line: Line) -> Id:
        parts = _parts(place_of(line))
        parts = parts[len(_shared(shared, parts[:-1])) :]
        number = _NUMBER.fullmatch("/".join(_without_suffix(parts)))
        return int(number[1]) if number else "/".join(parts)

    return id_of


class AnnotatedImage(NamedTuple):
    """An entry of the annotations' `images`. Its `size_wh` is None if they do not give one."""

    id: Id
    name: str
    size_wh: tuple[float, float] | None


def _id_in(entry: Any, key: str) -> Id:
    if not (isinstance(entry, dict) and isinstance(entry.get("id"), Id)):
        raise ValueError(f"an entry of {key!r} has no id: {entry!r:.100}")
    id: Id = entry["id"]
    return id


def _image_in(entry: Any) -> AnnotatedImage:
    id, name = _id_in(entry, "images"), entry.get("file_name")
    if not name:  # LVIS has only the address, which ends with COCO's folder and the file's name.
        name = "/".join(_parts(str(entry.get("coco_url") or ""))[-2:])
    if not (isinstance(name, str) and _parts(name)):
        raise ValueError(f"the image with the id {id!r} has no file_name")
    size = entry.get("width"), entry.get("height")
    has_size = all(isinstance(side, int | float) and side > 0 for side in size)
    return AnnotatedImage(id, name, size if has_size else None)


def _plain(name: str) -> str:
    """Return a class's name without the differences of spelling that do not change its meaning."""
    name = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()
    name = re.sub(r"(?<=[a-z])[ -](?=[a-z])", "", name)  # "A-" is not "A", nor "1 1" "11".
    return _SYNONYMS.get(name, name)


class Annotations:
    """The images and categories of a COCO annotations file.

    Attributes:
        shown: the file's path, quoted for a message.
        images: its entries of `images`.
        categories: the name and the id of each category.
    """

    def __init__(self, given: str) -> None:
        """Read the file at a path or a URL. Raises ValueError unless it is COCO's annotations."""
        path = RemoteFile.parse(given) if URL.match(given) else Path(given)
        self.shown = repr(str(path))
        self._used: set[Id] = set()
        try:
            with path.open("rb") as file:
                root = json.load(file, object_hook=self._without_objects)
            for key in ("images", "categories"):
                if not (isinstance(root, dict) and isinstance(root.get(key), list) and root[key]):
                    raise ValueError(f"it has no list of {key!r}")
            self.images = [*map(_image_in, root["images"])]
            ids = [_id_in(entry, "categories") for entry in root["categories"]]
            names = [str(entry.get("name", "")) for entry in root["categories"]]
            self.categories = [*zip(names, ids, strict=True)]
        except (OSError, ValueError, RecursionError) as error:
            why = getattr(error, "strerror", None) or error
            raise ValueError(f"{self.shown} cannot be read as COCO annotations: {why}") from None

    def _without_objects(self, entry: dict[str, Any]) -> dict[str, Any] | None:
        """Note an annotated object's category and drop the object, since those fill most files."""
        if "image_id" in entry and isinstance(entry.get("category_id"), Id):
            self._used.add(entry["category_id"])
            return None
        return entry

    @functools.cached_property
    def _by_whole_name(self) -> dict[_Parts, list[AnnotatedImage]]:
        images = defaultdict(list)
        for image in self.images:
            images[_parts(image.name)].append(image)
        return images

    @functools.cached_property
    def _by_ending(self) -> dict[_Parts, list[AnnotatedImage]]:
        images = defaultdict(list)
        for image in self.images:
            parts = _without_suffix(_parts(image.name))
            for start in range(len(parts)):
                images[parts[start:]].append(image)
        return images

    def images_like(self, line: Line, exactly: bool) -> list[AnnotatedImage]:
        """Return the images whose names share the longest ending with the path of a line's image.

        With `exactly`, that ending is the whole of a name. Otherwise it may lack leading folders,
        and the suffix counts only between images that are otherwise alike.
        """
        file = line["input"]
        # Unlike `Path.absolute`, `abspath` resolves "..".
        file = RemoteFile.parse(file).path if URL.match(file) else os.path.abspath(file)  # noqa: PTH100
        parts = _parts(place_of({**line, "input": file}))
        key = parts if exactly else _without_suffix(parts)
        index = self._by_whole_name if exactly else self._by_ending
        for start in range(len(key)):
            if images := index.get(key[start:]):
                return [each for each in images if _parts(each.name)[-1] == parts[-1]] or images
        return []

    @functools.cached_property
    def _by_plain_name(self) -> dict[str, list[tuple[str, Id]]]:
        categories = defaultdict(list)
        for name, id in self.categories:
            categories[_plain(name)].append((name, id))
        return categories

    def category_of(self, label: str) -> Id | None:
        """Return the id of a class's category, if any. Raises ValueError if several could be it."""
        alike = self._by_plain_name.get(_plain(label), [])
        ids = [id for name, id in alike if name == label] or [id for _, id in alike]
        # Roboflow's exports begin with a parent category without objects, often of a class's name.
        used = [id for _, id in alike if id in self._used]
        if len(used) == 1 and (used[0] in ids or ids == [0]):
            return used[0]
        if len({*ids}) > 1:
            raise ValueError(
                f"the class {label!r} could be any of the categories with the ids {ids} in "
                f"{self.shown}: give those different names there"
            )
        return ids[0] if ids else None
