"""What follows an image in real files, and junk that is made to look like a part of one."""

import numpy as np

from tests.formats.heif_files import box
from tests.support import encode, jpeg, scene


def junk(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


FILE_TRAILERS = {
    "MP4": box(b"ftyp", b"mp42\0\0\0\0isommp42")
    + box(b"free", bytes(99))
    + box(b"mdat", junk(3000)),
    "JPEG": jpeg(96, 64, seed=9),
    "progressive JPEG": jpeg(96, 64, seed=9, progressive=True),
    "PNG": encode(scene(30, 20), "PNG", orientation=3),
}
TRAILERS = FILE_TRAILERS | {
    "random bytes": junk(3000, 1),
    "random bytes and an end marker": junk(3000, 2) + b"\xff\xd9",
    "false markers": b"\x91\xff\xfb\0\4ab\xff\xc4\0\4ab\xff\xda\0\x08\1\1\0\0?\0\xff\xd9",
    "a marker at once": b"\xff\xc4\0\4ab\xff\xd9",
    "a reserved marker": b"\x91\x92\xff\x02abc\xff\xd9",
    "a false restart marker": junk(9) + b"\xff\xd5" + junk(9) + b"\xff\xc0",
    "text": b"".join(b"<li>line %d of a page</li>\n" % (n * n) for n in range(200)),
    "one byte repeated": b"\xaa" * 5000,
    "zeros and then junk": bytes(5000) + junk(999),
}
