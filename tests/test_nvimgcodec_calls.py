"""Our declarations against nvImageCodec's own header, and our calls on its CPU backend."""

import ctypes
import re
import shutil
import subprocess
from contextlib import nullcontext

import numpy as np
import pytest

from tests.support import encode, jpeg, lossless, opencv_decode, scene
from triton_letterbox import headers
from triton_letterbox.decoders import nvimgcodec_abi as abi
from triton_letterbox.decoders.nvimgcodec_calls import NativeDecoder, Task

pytestmark = pytest.mark.skipif(not abi.package_folder(), reason="needs the extra cu12 or cu13")

UNWRITTEN = 7


def declared_facts():
    """C expressions, and the values that our declarations give them."""
    for name, value in vars(abi).items():
        if name.isupper() and isinstance(value, int):
            yield f"NVIMGCODEC_{name}", value
    for struct in abi.Struct.__subclasses__():
        c_type = f"nvimgcodec{struct.__name__}_t"
        words = re.sub(r"([A-Z])", r"_\1", struct.__name__).upper()
        yield f"NVIMGCODEC_STRUCTURE_TYPE{words}", struct.TYPE
        yield f"sizeof({c_type})", ctypes.sizeof(struct)
        for field, _ in abi.Struct._fields_ + struct._fields_:
            yield f"offsetof({c_type}, {field})", getattr(struct, field).offset
            yield f"sizeof((({c_type}*)0)->{field})", getattr(struct, field).size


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
    return headers.peek(memoryview(file), 10**8, 10**8)._replace(**{"chroma": None, **changes})


def decode(decoder, files, given_headers):
    rooms = [np.full((h.height, h.width, 3), UNWRITTEN, np.uint8) for h in given_headers]
    parts = zip(files, given_headers, rooms, strict=True)
    tasks = [Task(memoryview(file), header, room.ctypes.data) for file, header, room in parts]
    return decoder.submit(tasks, nullcontext()), rooms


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
