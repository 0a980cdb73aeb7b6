"""Reading WebDataset shards.

A sample is a run of tar members whose names agree up to the first dot.
"""

import heapq
import re
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from letterbox_client.datasets import mjpeg, tar
from letterbox_client.datasets.layout import Layout, Sample
from letterbox_client.datasets.location import Location
from letterbox_client.datasets.record import IMAGE_SUFFIX, Record, record_of
from letterbox_client.datasets.stream import Stream
from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats import sniff

_MOTION_JPEG = re.compile(rf"({mjpeg.ENDING})\Z", re.I)
# So much is held back behind a sample without an image, to see what kind of tar it is in.
_MOST_HELD, _MOST_HELD_BYTES = 256, 4 << 20


def _split(name: str) -> tuple[str, str]:
    """Return a member's sample name and extension. The extension is empty outside any sample."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    is_metadata = name.startswith("__") and name.partition("/")[0].endswith("__")
    return folder + slash + stem, "" if is_metadata or not stem else extension.lower()


def _is_image(name: str, head: bytes) -> bool:
    return bool(IMAGE_SUFFIX.search(name) or sniff(head) or _MOTION_JPEG.search(name))


def _wants(key: str | None, name: str, head: bytes) -> bool:
    extension = _split(name)[1]
    if key is not None:
        return extension == key.lower().removeprefix(".")
    return bool(extension) and _is_image(name, head)


def _contents(
    path: Location, stream: Stream, key: str | None, max_bytes: int
) -> Iterator[Record | Sample]:
    """Yield a record for each image and each damaged stretch, and each sample once it has ended."""
    index, follows_damage = -1, False
    sample: Sample | None = None
    for offset, name, content, head in tar.members(stream, partial(_wants, key), max_bytes):
        if name is None:
            # It stands for the open sample's image, or else for the start of another sample.
            if not sample or sample.has_image:
                index, follows_damage = index + 1, True
        else:
            stem, extension = _split(name)
            if not extension and content is None:
                continue
            if not sample or stem != sample.stem:
                if sample:
                    yield sample
                lost_its_start = follows_damage and content is None
                index += not lost_its_start
                sample = Sample(index, offset, stem, has_image=lost_its_start)
            follows_damage = False
            if content is None and len(sample.extensions) < _MOST_HELD:
                sample.extensions.append(extension)
                sample.has_other_image |= key is not None and _is_image(name, head)
        if content is not None:
            if sample:
                sample.has_image = True
            yield record_of(path, index, offset, name, content)
    if sample:
        yield sample


def records(path: Location, stream: Stream, key: str | None, max_bytes: int) -> Iterator[Record]:
    """Yield the images of a tar, and an error for each WebDataset sample that has none.

    `key` is the images' extension, or None to find them by name or content.
    """
    lacks = "no image" if key is None else f"no member that ends in {key!r}"

    def empty(sample: Sample) -> Record:
        reason = f"the sample has {lacks}; its first member is {sample.extensions[0]!r}"
        return record_of(
            path, sample.index, sample.offset, sample.stem, ImageError("empty", reason)
        )

    held: deque[Record | Sample] = deque()
    held_bytes = 0
    with closing(Layout()) as layout:
        for item in _contents(path, stream, key, max_bytes):
            if isinstance(item, Sample) and item.has_image:
                layout.add_image(item)
                continue
            held.append(item)
            held_bytes += len(item.data) if isinstance(item, Record) else 0
            while held:
                is_full = len(held) > _MOST_HELD or held_bytes > _MOST_HELD_BYTES
                if isinstance(first := held[0], Record):
                    held_bytes -= len(first.data)
                    yield first
                elif not is_full:
                    break
                elif layout.surely_lacks_image(first):
                    yield empty(first)
                else:
                    layout.postpone(first)
                held.popleft()
        for item in held:
            if isinstance(item, Sample):
                layout.postpone(item)
        rest = (item for item in held if isinstance(item, Record))
        yield from heapq.merge(map(empty, layout.lacking()), rest, key=lambda r: r.offset or 0)
