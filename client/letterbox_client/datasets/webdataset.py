"""Reading WebDataset shards.

A sample is a run of tar members whose names agree up to the first dot.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from letterbox_client.datasets import tar
from letterbox_client.datasets.record import IMAGE_SUFFIX, Record, record_of
from letterbox_client.datasets.stream import Stream
from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats import sniff


def _split(name: str) -> tuple[str, str]:
    """Return a member's sample name and extension. The extension is empty outside any sample."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    is_metadata = name.startswith("__") and name.partition("/")[0].endswith("__")
    return folder + slash + stem, "" if is_metadata or not stem else extension.lower()


def _wants(key: str | None, name: str, head: bytes) -> bool:
    extension = _split(name)[1]
    if key is not None:
        return extension == key.lower().removeprefix(".")
    return bool(extension and (IMAGE_SUFFIX.search(name) or sniff(head)))


def records(path: Path, stream: Stream, key: str | None, max_bytes: int) -> Iterator[Record]:
    """Yield the images of a WebDataset shard, and an error for each sample that has none.

    `key` is the images' extension, or None to find them by name or content.
    """
    lacks = "no image" if key is None else f"no member that ends in {key!r}"
    index, sample, follows_damage = -1, None, False
    imageless: Record | None = None  # the open sample, until it shows an image or damage
    for offset, name, content in tar.members(stream, partial(_wants, key), max_bytes):
        if name is None:
            # It stands for the open sample's image, or else for the start of another sample.
            if not imageless:
                index, follows_damage = index + 1, True
        else:
            stem, extension = _split(name)
            if not extension and content is None:
                continue
            if stem != sample and not (follows_damage and content is None):
                if imageless:
                    yield imageless
                index += 1
                if content is None:
                    reason = f"the sample has {lacks}; its first member is {extension!r}"
                    imageless = record_of(path, index, offset, stem, ImageError("empty", reason))
            sample, follows_damage = stem, False
        if content is not None:
            imageless = None
            yield record_of(path, index, offset, name, content)
    if imageless:
        yield imageless
