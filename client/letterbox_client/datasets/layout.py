"""Telling a WebDataset sample that lacks its image from the other files that a tar can hold."""

import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from letterbox_client.datasets.stream import CHUNK

Item = TypeVar("Item")

# These are the usual names of what describes a whole data set, and not one sample.
_GENERAL_STEM = re.compile(
    r"_?((readme|licen[cs]e|instances|captions|person_keypoints)([_-].*)?|copying|citation|changelog"
    r"|notes|classes|categories|label(s|_?map)?|annotations?|meta(data)?|info|data(set)?|index"
    r"|manifest|config|(train|val|valid|test|trainval)(20\d\d|_?list)?)",
    re.I,
)
_GENERAL_EXTENSION = re.compile(
    r"(.*\.)?(cache|cfg|[ct]sv|data|db|html|ini|ipynb|jsonl|log|lst|md|md5|names|parquet|pdf|py|rst"
    r"|sh|sha256|toml|xlsx|ya?ml)"
)
_FOLDER_OF_LABELS = re.compile(
    r"(^|/)(labels?|annotations?|imagesets|meta(data)?|docs?)(/|$)", re.I
)
_MOST_EXTENSIONS = 100


def _general_word(stem: str) -> str | None:
    """Return the word by which a name seems to describe the whole set, if it has one."""
    match = _GENERAL_STEM.fullmatch(stem.rpartition("/")[2])
    return (match[2] or match[1]).lower() if match else None


def _folder_word(stem: str) -> str | None:
    """Return the name of the folder by which a member seems to be a label, if it is in one."""
    match = _FOLDER_OF_LABELS.search(stem.rpartition("/")[0])
    return match[2].lower() if match else None


@dataclass(slots=True)
class Sample:
    """A run of members whose names agree up to the first dot.

    Attributes:
        stem: the part of the names that agrees, with the folder.
        extensions: those of the members that are not taken as images.
        has_image: whether it gave a record, which may be an error.
        has_other_image: whether it has an image that the key does not choose.
    """

    index: int
    offset: int
    stem: str
    extensions: list[str] = field(default_factory=list)
    has_image: bool = False
    has_other_image: bool = False


class _Spool(Generic[Item]):
    """A list that can only grow, and that moves to a temporary file once it is large."""

    def __init__(self) -> None:
        self._file, self._count = tempfile.SpooledTemporaryFile(CHUNK), 0  # noqa: SIM115

    def __len__(self) -> int:
        return self._count

    def append(self, item: Item) -> None:
        self._file.write(pickle.dumps(item))
        self._count += 1

    def __iter__(self) -> Iterator[Item]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def close(self) -> None:
        self._file.close()


class Layout:
    """What the samples of one tar have shown about where its images and labels lie."""

    def __init__(self) -> None:
        self._images: _Spool[str] = _Spool()
        self._undecided: _Spool[Sample] = _Spool()
        self._beside_images: Counter[str] = Counter()
        # A word that the images' own names or folders have marks nothing as apart from them.
        self._stem_words: set[str | None] = {None}
        self._folder_words: set[str | None] = {None}

    def add_image(self, sample: Sample) -> None:
        """Take note of a sample that has an image."""
        self._images.append(sample.stem)
        for extension in sample.extensions:
            if extension in self._beside_images or len(self._beside_images) < _MOST_EXTENSIONS:
                self._beside_images[extension] += 1
        self._stem_words.add(_general_word(sample.stem))
        self._folder_words.add(_folder_word(sample.stem))

    def postpone(self, sample: Sample) -> None:
        """Keep a sample without an image for `lacking`, since its image may still come."""
        self._undecided.append(sample)

    def _is_general(self, sample: Sample) -> bool:
        return _general_word(sample.stem) not in self._stem_words and "cls" not in sample.extensions

    def surely_lacks_image(self, sample: Sample) -> bool:
        """Return whether a sample has a member that most images so far have had beside them."""
        if sample.has_other_image:
            return True
        most = max((self._beside_images[each] for each in sample.extensions), default=0)
        is_apart = _folder_word(sample.stem) not in self._folder_words
        return 2 * most > len(self._images) and not is_apart and not self._is_general(sample)

    def _is_among_images(self, sample: Sample, folders: set[str]) -> bool:
        if sample.stem.rpartition("/")[0] not in folders or self._is_general(sample):
            return False
        return any(
            each in self._beside_images or not _GENERAL_EXTENSION.fullmatch(each)
            for each in sample.extensions
        )

    def lacking(self) -> Iterator[Sample]:
        """Yield the postponed samples that lack an image, in order. Call this at the tar's end."""
        if not self._images or not self._undecided:
            yield from self._undecided
            return
        folders = {sample.stem.rpartition("/")[0] for sample in self._undecided}
        folders.intersection_update(stem.rpartition("/")[0] for stem in self._images)
        stems = {
            sample.stem
            for sample in self._undecided
            if self.surely_lacks_image(sample) or self._is_among_images(sample, folders)
        }
        stems.difference_update(self._images)  # Unless a tar is sorted, a label can lie anywhere.
        yield from (sample for sample in self._undecided if sample.stem in stems)

    def close(self) -> None:
        self._images.close()
        self._undecided.close()
