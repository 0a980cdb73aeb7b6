"""Expanding local folders, globs and brace patterns into files."""

import functools
import glob
import os
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from letterbox_client.datasets import shards
from letterbox_client.datasets.listings import Found, Listings, missing, names_in


def _holds_images(path: Path) -> bool:
    """Return whether a file is an image or a shard.

    Its name decides first, so that a broken file is reported and not skipped. Then its content
    does.
    """
    named_so = shards.is_named_so(path.name)
    try:
        return stat.S_ISREG(path.stat().st_mode) and (named_so or shards.starts_so(path))
    except OSError:  # If its folder has gone too, it may itself have been a folder of images.
        return named_so or not _is_folder(path.parent)


def _is_an_idx(path: Path) -> bool:
    return path.suffix == ".idx" and os.path.lexists(path.with_suffix(".rec"))


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 - unlike Path.is_dir, this never raises


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # nor do these, even at a link to itself


def _is_plain(path: Path) -> bool:
    try:
        return stat.S_ISREG(path.lstat().st_mode)
    except OSError:
        return False


def _matches(pattern: str) -> list[Path]:
    found = [Path(name) for name in sorted(glob.iglob(pattern, recursive=True))]  # noqa: PTH207
    if "**" not in pattern:
        return found
    # What is in a folder is matched by itself, and again through any link that leads back there.
    folders = sorted({path.parent for path in found}, key=lambda f: (len(f.parts), f), reverse=True)
    direct = set({_real(folder): folder for folder in folders}.values())
    at_any_depth = pattern.endswith(("**", "**/*"))
    return [p for p in found if p.parent in direct and not (at_any_depth and _is_folder(p))]


def _listing(folder: Path) -> tuple[list[str], set[str]]:
    """Return a folder's names in order, and those that are links, folders, pipes or the like."""
    names, others = [], set()
    with os.scandir(folder) as entries:
        for entry in entries:
            names.append(entry.name)
            if not entry.is_file(follow_symlinks=False):
                others.add(entry.name)
    names.sort()
    return names, others


class LocalInputs:
    """Finds the files that local inputs stand for, outside the `excluded` files and folders."""

    def __init__(self, excluded: Collection[Path], listings: Listings) -> None:
        self._excluded, self._listings = {_real(path) for path in excluded}, listings
        self._excluded_names = {path.name for path in self._excluded}

    def expand(self, text: str) -> Iterator[tuple[Path, bool]]:
        """Yield each path that an input stands for, and whether it was named and not matched.

        A name that exists is never treated as a pattern.
        """
        if os.path.lexists(text):
            yield Path(text), True
            return
        for name in names_in(text):
            name = name if os.path.lexists(name) else os.path.expanduser(name)  # noqa: PTH111
            if os.path.lexists(name):
                yield Path(name), True
            elif matches := self._listings.get(_matches, name):
                yield from ((path, False) for path in matches)
            else:
                raise missing(name)

    def found(self, text: str) -> Iterator[Found]:
        """Yield each file that an input stands for, and the suffix of each that is skipped."""
        is_in_excluded = functools.lru_cache(64)(self._is_in_excluded)
        for path, is_named in self.expand(text):
            if is_named and _is_folder(path):
                yield from self._walk(path, self._excluded - {_real(path)})
            elif is_named and not _is_an_idx(path):
                yield path
            elif self._is_wanted(path.name) and _is_plain(path):
                if not is_in_excluded(path.parent):
                    yield path
            elif not self._is_in_excluded(path):
                yield from self._walk(path, set(self._excluded))

    def _is_in_excluded(self, path: Path) -> bool:
        return any(map(_real(path).is_relative_to, self._excluded))

    def _is_wanted(self, name: str) -> bool:
        """Return whether a plain file is taken for its name alone, which needs no system call."""
        return shards.is_named_so(name) and name[0] != "." and name not in self._excluded_names

    def _walk(self, path: Path, seen: set[Path]) -> Iterator[Found]:
        """Yield what is found at or under `path`, outside the folders already `seen`.

        A folder that cannot be listed is yielded itself, so that it is reported.
        """
        if not _is_folder(path):
            is_excluded = path.name in self._excluded_names and _real(path) in self._excluded
            if not path.name.startswith(".") and not is_excluded and _holds_images(path):
                yield path
            elif not _is_an_idx(path):
                yield path.suffix
        elif (real := _real(path)) not in seen:
            seen.add(real)
            try:
                names, others = self._listings.get(_listing, path)
            except OSError:
                yield path
                return
            for name in names:
                if self._is_wanted(name) and (name not in others or _is_file(path / name)):
                    yield path / name
                elif not (name.startswith(".") and _is_folder(path / name)):
                    yield from self._walk(path / name, seen)
