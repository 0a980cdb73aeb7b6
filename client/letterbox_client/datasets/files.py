"""Expanding folders, globs and brace patterns into files."""

import glob
import itertools
import os
import stat
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from braceexpand import UnbalancedBracesError, braceexpand

from letterbox_client.datasets import shards
from letterbox_client.datasets.location import Location
from letterbox_client.datasets.parts import WHOLE, Part
from letterbox_client.datasets.record import IMAGE_SUFFIX, Record
from triton_letterbox.formats import sniff

_MOST_SUFFIXES = 100

Input = str | os.PathLike[str]


def _holds_images(path: Path) -> bool:
    """Return whether a file is an image or a shard.

    Its name decides first, so that a broken file is reported and not skipped. Then its content
    does.
    """
    named_so = bool(IMAGE_SUFFIX.search(path.name) or shards.format_by_name(path))
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return False
        if named_so:
            return True
        with path.open("rb") as file:
            kind, stream = shards.identify(path, file)
            return bool(kind or sniff(stream.peek(shards.HEAD_BYTES)))
    except OSError:
        return named_so


def _is_an_idx(path: Path) -> bool:
    return path.suffix == ".idx" and os.path.lexists(path.with_suffix(".rec"))


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 - unlike Path.is_dir, this never raises


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # nor does this, at a link to itself


def _matches(pattern: str) -> list[Path]:
    found = [Path(name) for name in sorted(glob.iglob(pattern, recursive=True))]  # noqa: PTH207
    if "**" not in pattern:
        return found
    # What is in a folder is matched by itself, and again through any link that leads back there.
    folders = sorted({path.parent for path in found}, key=lambda f: (len(f.parts), f), reverse=True)
    direct = set({_real(folder): folder for folder in folders}.values())
    at_any_depth = pattern.endswith(("**", "**/*"))
    return [p for p in found if p.parent in direct and not (at_any_depth and _is_folder(p))]


def _expand(given: Input) -> Iterator[tuple[Path, bool]]:
    """Yield each path that an input stands for, and whether it was named and not matched.

    A name that exists is never treated as a pattern.
    """
    text = os.fspath(given)
    try:
        names = [text] if os.path.lexists(text) else braceexpand(text, escape=False)
    except UnbalancedBracesError:
        names = [text]
    for name in names:
        name = name if os.path.lexists(name) else os.path.expanduser(name)  # noqa: PTH111
        if os.path.lexists(name):
            yield Path(name), True
        elif matches := _matches(name):
            yield from ((path, False) for path in matches)
        else:
            raise ValueError(f"there is no file or folder {name!r}")


class Files:
    """The images and shards among the inputs, in order. Only one folder's names are held at a time.

    Raises ValueError for an input that matches nothing, or if they have no images at all.

    Attributes:
        skipped: the other files that the last iteration met, counted by suffix.
    """

    def __init__(
        self, inputs: Iterable[Input], excluded: Collection[Path] = (), part: Part = WHOLE
    ) -> None:
        self._inputs, self._excluded = list(inputs), {_real(folder) for folder in excluded}
        self._excluded_names = {path.name for path in self._excluded}
        self.skipped: Counter[str] = Counter()
        for given in self._inputs:  # now, and not hours into a run
            for _ in _expand(given):
                pass
        if not (count := sum(1 for _ in itertools.islice(self._all(), part.count))):
            names = ", ".join(repr(os.fspath(given)) for given in self._inputs)
            raise ValueError(f"found no images in {names or 'no inputs'}")
        self._of_files, self.of_records = part.among(count)

    def __iter__(self) -> Iterator[Location]:
        return itertools.islice(self._all(), self._of_files.number, None, self._of_files.count)

    def read(self, file: Location, key: str | None, max_bytes: int) -> Iterator[Record]:
        """Return this part's records of one of its files."""
        number, count = self.of_records
        return itertools.islice(shards.records_in(file, key, max_bytes), number, None, count)

    def _all(self) -> Iterator[Path]:
        self.skipped.clear()
        for given in self._inputs:
            for path, is_named in _expand(given):
                if is_named and _is_folder(path):
                    yield from self._walk(path, self._excluded - {_real(path)})
                elif is_named and not _is_an_idx(path):
                    yield path
                elif not any(map(_real(path).is_relative_to, self._excluded)):
                    yield from self._walk(path, set(self._excluded))

    def _walk(self, path: Path, seen: set[Path]) -> Iterator[Path]:
        """Yield the images and shards at or under `path`, outside the folders already `seen`.

        A folder that cannot be listed is yielded itself, so that it is reported.
        """
        if not _is_folder(path):
            is_excluded = path.name in self._excluded_names and _real(path) in self._excluded
            if not path.name.startswith(".") and not is_excluded and _holds_images(path):
                yield path
            elif not _is_an_idx(path):
                has_room = path.suffix in self.skipped or len(self.skipped) < _MOST_SUFFIXES
                self.skipped[path.suffix if has_room else ""] += 1
        elif (real := _real(path)) not in seen:
            seen.add(real)
            try:
                names = sorted(os.listdir(path))  # noqa: PTH208 - a Path for each costs far more
            except OSError:
                yield path
                return
            for name in names:
                if not (name.startswith(".") and _is_folder(path / name)):
                    yield from self._walk(path / name, seen)
