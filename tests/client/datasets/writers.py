"""Shards from writers that are not ours. Each returns its records' offsets."""

import gzip
import importlib.util
import io
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

needs_writers = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("mxnet", "tfrecord", "webdataset"))),
    reason="needs tests/client/datasets/requirements.txt",
)


def recordios(shards):
    """Path: a (key, label, image) for each record. A label of None leaves out the header."""
    job = pickle.dumps([(str(path), records) for path, records in shards.items()])
    command = [sys.executable, Path(__file__).with_name("mxnet_writer.py")]
    return pickle.loads(subprocess.check_output(command, input=job))


def tfrecord(path, examples):
    """Each is a dict of bytes, lists of bytes and ints."""
    from tfrecord import TFRecordWriter

    writer, offsets = TFRecordWriter(str(path)), []
    for features in examples:
        offsets.append(writer.file.tell())
        writer.write({k: (v, "int" if isinstance(v, int) else "byte") for k, v in features.items()})
    writer.close()
    return offsets


def webdataset(path, samples, **options):
    """The offsets are of every member, by name."""
    from webdataset import TarWriter

    with path.open("wb") as file, TarWriter(file, encoder=False, **options) as writer:
        for sample in samples:
            writer.write(sample)
    with tarfile.open(path) as tar:
        return {member.name: member.offset for member in tar}


def tar_bytes(members, format=tarfile.GNU_FORMAT):
    """A tar of (name, content) pairs. Under pax, each has an extended header for its time."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 1.5 if format == tarfile.PAX_FORMAT else 1
            tar.addfile(info, io.BytesIO(content))
    return file.getvalue()


def _recordio_set(shards):
    numbered = {
        path: [(n, [n, 0.5, 2], x) for n, x in enumerate(xs)] for path, xs in shards.items()
    }
    return recordios(numbered)


def _tfrecord_set(shards):
    return [
        tfrecord(path, ({"label": 3, "image/format": b"jpeg", "image/encoded": x} for x in images))
        for path, images in shards.items()
    ]


def _webdataset_set(shards):
    offsets = []
    for path, images in shards.items():
        samples = ({"__key__": f"{n:06}", "cls": b"3", "jpg": x} for n, x in enumerate(images))
        offsets.append([at for name, at in webdataset(path, samples).items() if "jpg" in name])
    return offsets


# Suffix: what writes shards of images, given as {path: images}.
SETS = {".rec": _recordio_set, ".tfrecord": _tfrecord_set, ".tar": _webdataset_set}


def packed(path):
    """The same shard under gzip, in place of it."""
    target = path.with_name(f"{path.name}.gz")
    target.write_bytes(gzip.compress(path.read_bytes(), 1))
    path.unlink()
    return target
