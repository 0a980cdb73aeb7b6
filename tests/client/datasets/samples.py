"""A small data set with every kind of file, from writers that need no other package."""

import bz2
import gzip
import struct

import google_crc32c

from tests.client.datasets.writers import tar_bytes
from tests.support import jpeg

IMAGES = [jpeg(160, 120, seed=n) for n in range(24)]


def _tfrecord(images):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % (1 << 32))

    return b"".join(checked(struct.pack("<Q", len(image))) + checked(image) for image in images)


def _recordio(images):
    shard, idx = b"", ""
    for number, image in enumerate(images):
        idx += f"key-{number}\t{len(shard)}\n"
        shard += struct.pack("<II", 0xCED7230A, len(image)) + image + bytes(-len(image) % 4)
    return shard, idx.encode()


_TAR = tar_bytes([(f"{n:03}.jpg", image) for n, image in enumerate(IMAGES)])
_REC, _IDX = _recordio(IMAGES)
WHOLE_SHARDS = {
    "s.rec": _REC,
    "s.tfrecord": _tfrecord(IMAGES),
    "s.tar": _TAR,
    "s.mjpeg": b"".join(IMAGES),
    "s.tar.gz": gzip.compress(_TAR),
    "s.tar.bz2": bz2.compress(_TAR),
    "no suffix": gzip.compress(_TAR),
}
SHARDS = WHOLE_SHARDS | {
    f"damaged-{name}": shard[:9_000] + shard[9_700:-15_000] for name, shard in WHOLE_SHARDS.items()
}
TREE = {f"shards/{name}": shard for name, shard in SHARDS.items()} | {
    "shards/s.idx": _IDX,
    "a/1.jpg": IMAGES[0],
    "a/1.txt": b"0 0.5 0.5 1 1",
    "a/b/2.jpg": IMAGES[1],
    "a/b/empty.png": b"",
    "a/b/bare": IMAGES[2],
    "a/b/notes.gz": gzip.compress(b"text"),
    "a/.hidden.jpg": IMAGES[3],
    "a/.git/3.jpg": IMAGES[3],
    "a-b/4.jpg": IMAGES[4],
    "a.jpg": IMAGES[5],
    "é & 100% + #1.jpg": IMAGES[6],
    "z.jpg": IMAGES[7] + IMAGES[8],
}
PATTERNS = [
    "",
    "a",
    "a/",
    "a.jpg",
    "*",
    "*/",
    "**",
    "**/*.jpg",
    "a*/[0-9].jpg",
    "shards/s.*",
    "shards/s.{rec,idx,tar}",
    "{a,a-b}/*.jpg",
]


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def facts(records):
    """What must be the same wherever the records are read from."""
    return [(r.file.name, r.index, r.offset, r.name, r.data, str(r.error)) for r in records]
