"""Shards under each compression are read, or the compression is named."""

import bz2
import gzip
import lzma
import os
import sys
import threading
import zlib
from functools import partial

import pytest

from letterbox_client import read_records
from tests.client.datasets.writers import SETS, needs_writers, tar_bytes
from tests.support import jpeg

IMAGES = [jpeg(200, 160, seed=n, quality=98) for n in range(20)]
TAR = tar_bytes([(f"{n}.jpg", image) for n, image in enumerate(IMAGES)])
PACKERS = {
    "xz": partial(lzma.compress, preset=0),
    "lzma": partial(lzma.compress, format=lzma.FORMAT_ALONE, preset=0),
    "bz2": partial(bz2.compress, compresslevel=1),
    "gz": gzip.compress,
    "zz": zlib.compress,
}
each_packer = pytest.mark.parametrize("suffix", PACKERS)


def seen(path):
    return [record.error.code if record.error else record.data for record in read_records(path)]


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        *((name, "xz") for name in ("a.tar.xz", "a.txz", "A.TAR.XZ", "a.tar", "nameless")),
        *((name, "bz2") for name in ("a.tar.bz2", "a.tbz2", "a.tbz", "a.tb2", "a.tar.bz", "a.tgz")),
        *((name, "lzma") for name in ("a.tar.lzma", "a.tlz")),
    ],
)
def test_a_compressed_tar_is_read_by_name_and_in_a_folder(tmp_path, name, suffix):
    (tmp_path / name).write_bytes(PACKERS[suffix](TAR))
    assert seen(tmp_path / name) == seen(tmp_path) == IMAGES
    (tmp_path / name).write_bytes(PACKERS[suffix](TAR)[:20])
    if name != "nameless":
        assert seen(tmp_path) == ["truncated"]


@each_packer
def test_a_pipe_whose_first_read_is_one_byte(tmp_path, suffix):
    os.mkfifo(pipe := tmp_path / "pipe")
    packed = PACKERS[suffix](TAR)

    def write():
        with pipe.open("wb", buffering=0) as file:
            for at in range(600):
                file.write(packed[at : at + 1])
            file.write(packed[600:])

    threading.Thread(target=write, daemon=True).start()
    assert seen(pipe) == IMAGES


@each_packer
def test_a_cut_or_a_changed_byte_keeps_what_came_before(tmp_path, suffix):
    path, packed = tmp_path / f"a.tar.{suffix}", bytearray(PACKERS[suffix](TAR))
    for length in len(packed) // 2, len(packed) - 1:
        path.write_bytes(packed[:length])
        *good, last = seen(path)
        assert (good, last, len(good) > 3) == (IMAGES[: len(good)], "truncated", True)
    packed[len(packed) * 3 // 4] ^= 0x55
    path.write_bytes(packed)
    found = seen(path)
    assert (found[:8], found[-1]) == (IMAGES[:8], "corrupt")


@needs_writers
@each_packer
@pytest.mark.parametrize("kind", [".tfrecord", ".tar"])
def test_streams_that_follow_one_another(tmp_path, suffix, kind):
    plain, path = tmp_path / f"a{kind}", tmp_path / f"a{kind}.{suffix}"
    ((_, _, at, _),) = SETS[kind]({plain: IMAGES[:4]})
    first, second = map(PACKERS[suffix], (plain.read_bytes()[:at], plain.read_bytes()[at:]))
    path.write_bytes(first + bytes(8) + second + bytes(8))
    assert seen(path) == IMAGES[:4]
    path.write_bytes(first + b"?" + second[1:])
    assert seen(path) == [*IMAGES[:2], "corrupt"]


@pytest.mark.parametrize(
    ("name", "start", "fix"),
    [
        ("a.tar.zst", b"\x28\xb5\x2f\xfd", "Zstandard: unpack it with `zstd -d`"),
        ("a.tzst", b"\x50\x2a\x4d\x18", "Zstandard"),
        ("a.tfrecord.lz4", b"\x04\x22\x4d\x18", "LZ4"),
        ("a.tar.lz", b"LZIP\1", "lzip"),
        ("a.tar.lzo", b"\x89LZO\0", "LZO"),
        ("a.tar.Z", b"\x1f\x9d\x90", "compress"),
        ("a.tar.br", b"\x1b\xff\x27", "Brotli"),
    ],
)
def test_another_compression_is_named(tmp_path, name, start, fix):
    (tmp_path / name).write_bytes(start + b"?" * 1000)
    (record,) = read_records(tmp_path)
    assert (record.error.code, fix in record.error.message) == ("unsupported", True)


def test_a_python_without_lzma_names_it(tmp_path, monkeypatch):
    (tmp_path / "a.txz").write_bytes(PACKERS["xz"](TAR))
    monkeypatch.setitem(sys.modules, "lzma", None)
    assert seen(tmp_path) == ["unsupported"]


@each_packer
def test_other_compressed_files_in_a_folder_are_skipped(tmp_path, suffix):
    (tmp_path / f"labels.csv.{suffix}").write_bytes(PACKERS[suffix](b"a,b\n" * 999))
    (tmp_path / "z.jpg").write_bytes(IMAGES[0])
    assert seen(tmp_path) == IMAGES[:1]
