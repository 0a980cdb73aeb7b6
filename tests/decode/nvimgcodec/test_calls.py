"""Our declarations against nvImageCodec's own header, and our calls into the library."""

import ctypes
import dataclasses
import os
import re
import shutil
import struct
import subprocess

import numpy as np
import pytest

from tests import support
from tests.support import encode, jpeg, lossless, opencv_decode, scene
from triton_letterbox.decode.nvimgcodec import abi, needs
from triton_letterbox.decode.nvimgcodec.calls import NativeDecoder, Task
from triton_letterbox.gpu import cuda

# In CI, a missing library is a failure.
pytestmark = pytest.mark.skipif(
    not (abi.package_folder() or os.environ.get("CI")),
    reason="needs the nvImageCodec that `make test` installs",
)

UNWRITTEN = 7


def declared_facts():
    """C expressions, and the values that our declarations give them."""
    for name, value in vars(abi).items():
        if name.isupper() and isinstance(value, int):
            yield f"NVIMGCODEC_{name}", value
    for kind in abi.Struct.__subclasses__():
        c_type = f"nvimgcodec{kind.__name__}_t"
        words = re.sub(r"([A-Z])", r"_\1", kind.__name__).upper()
        yield f"NVIMGCODEC_STRUCTURE_TYPE{words}", kind.TYPE
        yield f"sizeof({c_type})", ctypes.sizeof(kind)
        for field, _ in abi.Struct._fields_ + kind._fields_:
            yield f"offsetof({c_type}, {field})", getattr(kind, field).offset
            yield f"sizeof((({c_type}*)0)->{field})", getattr(kind, field).size


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_declarations_equal_the_header(tmp_path):
    (tmp_path / "cuda_runtime_api.h").write_text("typedef struct CUstream_st* cudaStream_t;\n")
    lines = ["#include <stddef.h>", "#include <nvimgcodec.h>"]
    lines += [f"static_assert({fact} == {value});" for fact, value in declared_facts()]
    includes = [f"-I{tmp_path}", f"-I{abi.package_folder() / 'include'}"]
    command = ["c++", "-std=c++17", "-fsyntax-only", *includes, "-x", "c++", "-"]
    result = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def decoder():
    decoder = NativeDecoder(abi.DEVICE_CPU_ONLY, 0, 2, [abi.BACKEND_KIND_CPU_ONLY])
    yield decoder
    decoder.close()


def peek(file, **changes):
    """The header, asking for packed RGB unless `changes` say otherwise."""
    return dataclasses.replace(support.peek(file), **{"chroma": None, **changes})


def task(file, header, address):
    return Task(memoryview(file), header.width, header.height, header.chroma, address)


def decode(decoder, files, given_headers):
    rooms = [np.full((h.height, h.width, 3), UNWRITTEN, np.uint8) for h in given_headers]
    parts = zip(files, given_headers, rooms, strict=True)
    tasks = [task(file, header, room.ctypes.data) for file, header, room in parts]
    return decoder.submit(tasks), rooms


def test_each_call_decodes_its_own_files(decoder):
    files = [jpeg(40 + n, 30, seed=n, subsampling=0) for n in range(5)]
    files += [lossless("tiff", scene(31, 17)), lossless("png", scene(9, 50))]
    for batch in (files[:2], files, files[::-1], files[5:6]):
        good, rooms = decode(decoder, batch, [peek(file) for file in batch])
        assert all(good)
        for file, room in zip(batch, rooms, strict=True):
            np.testing.assert_array_equal(room, opencv_decode(file))


@pytest.mark.parametrize(
    ("file", "header"),
    [
        pytest.param(b"no image at all", peek(jpeg(64, 48)), id="unreadable"),
        pytest.param(jpeg(65, 48), peek(jpeg(64, 48)), id="wider"),
        pytest.param(jpeg(64, 47), peek(jpeg(64, 48)), id="shorter"),
        pytest.param(jpeg(64, 48), peek(jpeg(64, 48), chroma=(0, 0)), id="not grey"),
        pytest.param(encode(scene(64, 48)[..., 0]), peek(jpeg(64, 48), chroma=(2, 2)), id="grey"),
    ],
)
def test_a_file_that_the_library_reads_otherwise_is_not_decoded(decoder, file, header):
    mate = jpeg(50, 20, subsampling=0)
    good, rooms = decode(decoder, [mate, file, mate], [peek(mate), header, peek(mate)])
    assert good == [True, False, True]
    assert (rooms[1] == UNWRITTEN).all()
    np.testing.assert_array_equal(rooms[2], opencv_decode(mate))
    assert decode(decoder, [file], [header])[0] == [False]


def tiled_tiff(pixels):
    """Uncompressed RGB in tiles of 16 x 16, which overhang the right and bottom edges."""
    height, width, _ = pixels.shape
    padded = np.pad(pixels, [(0, -height % 16), (0, -width % 16), (0, 0)])
    tiles = padded.reshape(len(padded) // 16, 16, -1, 16, 3).swapaxes(1, 2).reshape(-1, 768)
    count, lists = len(tiles), 8 + tiles.size
    pieces = np.array([8 + 768 * np.arange(count), [768] * count], "<u4")
    values = {256: width, 257: height, 258: 8, 259: 1, 262: 2, 277: 3, 322: 16, 323: 16}
    entries = [struct.pack("<HHII", tag, 3, 1, value) for tag, value in values.items()]
    entries[2] = struct.pack("<HHII", 258, 3, 3, lists + pieces.nbytes)
    entries += [struct.pack("<HHII", 324 + n, 4, count, lists + 4 * count * n) for n in (0, 1)]
    body = tiles.tobytes() + pieces.tobytes() + struct.pack("<3H", 8, 8, 8)
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory


def test_a_tiled_tiff(decoder):
    file = tiled_tiff(scene(45, 33))
    assert peek(file).ordinary
    np.testing.assert_array_equal(decode(decoder, [file], [peek(file)])[1][0], scene(45, 33))


@pytest.mark.gpu
@support.with_and_without_engines
@pytest.mark.parametrize("size", [(45, 33), (641, 479)])
def test_nothing_is_written_beyond_a_picture(first, size):
    pixels, gpu = scene(*size), cuda.Gpu(None)
    files = [tiled_tiff(pixels), *(lossless(kind, pixels) for kind in ("tiff", "jp2", "j2k-tiled"))]
    files += [encode(pixels[..., 0]), *(encode(pixels, subsampling=n) for n in range(3))]
    rooms = gpu.cupy.asarray(np.full((len(files), 3, *pixels.shape), UNWRITTEN, np.uint8))
    tasks = [
        task(file, support.peek(file), room[1].data.ptr)
        for file, room in zip(files, rooms, strict=True)
    ]
    backends = [first, abi.BACKEND_KIND_HYBRID_CPU_GPU, abi.BACKEND_KIND_GPU_ONLY]
    stream = gpu.cupy.cuda.Stream(non_blocking=True)
    gpu.cupy.cuda.Device().synchronize()
    decoder = NativeDecoder(gpu.index, stream.ptr, 2, backends)
    good = decoder.submit(tasks)
    stream.synchronize()
    decoder.close()
    before, pictures, after = rooms.get().swapaxes(0, 1)
    assert good == [True] * len(files)
    assert (before == UNWRITTEN).all() and (after == UNWRITTEN).all()
    assert (pictures[:4] == pixels).all()
    for file, picture in zip(files, pictures, strict=True):
        assert (picture.ravel()[needs.samples(support.peek(file)) :] == UNWRITTEN).all()
