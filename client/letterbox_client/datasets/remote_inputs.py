"""Expanding URLs, with their prefixes, globs and brace patterns, into files."""

import fnmatch
import glob
import itertools
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from letterbox_client.datasets import shards
from letterbox_client.datasets.listings import Found, Listings, missing, names_in
from letterbox_client.datasets.remote import RemoteFile

Result = TypeVar("Result")

_THREADS, _AT_ONCE = 32, 256
# A look into each label would double the requests, and every part of a job would make them all.
_NEVER_IMAGES = {".cls", ".csv", ".idx", ".json", ".md", ".txt", ".xml", ".yaml", ".yml"}


def _batches(files: Iterable[RemoteFile]) -> Iterator[list[RemoteFile]]:
    rest = iter(files)
    return iter(lambda: list(itertools.islice(rest, _AT_ONCE)), [])


def _in_parallel(ask: Callable[[RemoteFile], Result], files: list[RemoteFile]) -> Iterator[Result]:
    if len(files) < 2:
        yield from map(ask, files)
        return
    # Unlike those of concurrent.futures, these threads do not keep the process from ending.
    with ThreadPool(min(len(files), _THREADS)) as pool:
        yield from pool.imap(ask, files)


def _children(folder: RemoteFile) -> list[RemoteFile]:
    try:
        return folder.children()
    except FileNotFoundError:
        return []


def _below(
    folder: RemoteFile, steps: list[str], children: list[RemoteFile]
) -> Iterator[RemoteFile]:
    """Yield what the `steps` of a glob match in a folder, by the rules of a local glob."""
    step, *rest = steps
    if step == "**":
        yield from _below(folder, rest or ["*"], children)
    for child in children:
        if child.name.startswith(".") and not step.startswith("."):
            continue
        if step != "**" and not fnmatch.fnmatchcase(child.name, step):
            continue
        if step != "**" and not rest:
            yield child
        elif child.is_folder:
            yield from _below(child, steps if step == "**" else rest, _children(child))


def _matches(pattern: RemoteFile) -> list[tuple[RemoteFile, bool]]:
    """Return what a name or a glob stands for, and whether each was named and not matched."""
    start = pattern.address.index("://") + 3
    steps = pattern.address[start:].removesuffix("/").split("/")
    has_host = not pattern.tail.startswith("::")
    first = next((n for n in range(has_host, len(steps)) if glob.has_magic(steps[n])), None)
    if first is not None:
        base = pattern.address[:start] + "".join(f"{step}/" for step in steps[:first])
        folder, steps = RemoteFile(base, pattern.tail), steps[first:]
        found = set(_below(folder, steps, _children(folder)))
        if pattern.is_folder:
            found = {each for each in found if each.is_folder}
        elif steps[-1] == "**" or steps[-2:] == ["**", "*"]:
            found = {each for each in found if not each.is_folder}
        if found:
            end = "/" * pattern.is_folder
            return [(each, False) for each in sorted(found, key=lambda each: each.path + end)]
    return [(named, True)] if (named := pattern.found()) else []


def expand(url: str) -> list[tuple[RemoteFile, bool]]:
    """Return what an input stands for, and whether each was named and not matched.

    A pattern that matches nothing is tried as a name. Raises ValueError if that is missing too.
    """
    expanded: list[tuple[RemoteFile, bool]] = []
    for batch in _batches(map(RemoteFile.parse, names_in(url))):
        for name, matches in zip(batch, _in_parallel(_matches, batch), strict=True):
            if not matches:
                whole = RemoteFile.parse(url)
                if expanded or whole == name or not (named := whole.found()):
                    raise missing(str(name))
                return [(named, True)]
            expanded += matches
    return expanded


def _holds_images(file: RemoteFile) -> bool:
    try:
        return shards.starts_so(file)
    except FileNotFoundError:
        return False


def _walk(files: list[RemoteFile], listings: Listings) -> Iterator[Found]:
    """Yield what is found at or under `files`. A folder that is gone is yielded, to be reported."""
    for batch in _batches(files):
        plain = [file for file in batch if not file.is_folder and not file.name.startswith(".")]
        wanted = {file for file in plain if shards.is_named_so(file.name)}
        unsure = [f for f in plain if f not in wanted and f.suffix.lower() not in _NEVER_IMAGES]
        wanted.update(itertools.compress(unsure, list(_in_parallel(_holds_images, unsure))))
        for file in batch:
            if file in wanted:
                yield file
            elif not file.is_folder:
                if file.suffix != ".idx":
                    yield file.suffix
            elif not file.name.startswith("."):
                yield from _in_folder(file, listings)


def _in_folder(folder: RemoteFile, listings: Listings) -> Iterator[Found]:
    try:
        children = listings.get(RemoteFile.children, folder)
    except FileNotFoundError:
        yield folder
    else:
        yield from _walk(children, listings)


def found(expanded: list[tuple[RemoteFile, bool]], listings: Listings) -> Iterator[Found]:
    """Yield each file that an expanded input stands for, and the suffix of each that is skipped."""
    for is_named, pairs in itertools.groupby(expanded, lambda pair: pair[1]):
        files = [file for file, _ in pairs]
        if not is_named:
            yield from _walk(files, listings)
        for file in files if is_named else ():
            if file.is_folder:
                yield from _in_folder(file, listings)
            elif file.suffix != ".idx":
                yield file
