"""Every struct that Python fills has the layout that its C++ declaration has."""

import subprocess

import numpy as np
import pytest

from tests.support import ROOT, emulation
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cuda_jpeg import kernels as jpeg_kernels
from triton_letterbox.decode.cuda_jpeg.layout import BATCH, FILE
from triton_letterbox.decode.cuda_jpeg.progressive import kernels as progressive_kernels
from triton_letterbox.decode.cuda_jpeg.progressive import structs as indexed
from triton_letterbox.decode.cuda_jpeg.statuses import STATUS
from triton_letterbox.decode.cuda_png import kernels as png_kernels
from triton_letterbox.decode.cuda_png import layout as png
from triton_letterbox.decode.cuda_png.statuses import STATUS as PNG_STATUS
from triton_letterbox.gpu.pictures import PICTURE
from triton_letterbox.gpu.structs import INT, UINT, CudaStruct
from triton_letterbox.postprocess import kernels as postprocess
from triton_letterbox.render import kernels as render_kernels
from triton_letterbox.render.descriptors import COPIES, FRAME, OUTPUTS, RUN, VIEW, WARP

# Each source, and the structs that it shares with Python.
SHARED = {
    "render": (
        lambda: render_kernels.source(Settings()),
        [PICTURE, VIEW, FRAME, OUTPUTS],
    ),
    "warp": (lambda: render_kernels.warp_source(Settings()), [WARP]),
    "unpack": (render_kernels.unpack_source, [RUN, COPIES]),
    "cuda_jpeg": (jpeg_kernels.source, [FILE, STATUS, BATCH]),
    "progressive": (progressive_kernels.source, [indexed.FRAME, indexed.SCAN, indexed.BATCH]),
    "cuda_png": (png_kernels.source, [png.FILE, PNG_STATUS, png.BATCH]),
    "postprocess": (postprocess.source, [postprocess.SIFT, postprocess.COMBINE]),
    "masks": (postprocess.trace_source, [postprocess.SPAN, postprocess.TRACE]),
}
ALL = [struct for _, structs in SHARED.values() for struct in structs]


def facts(struct):
    """C++ conditions that hold if each field has the same offset, size and kind of number."""
    yield f"sizeof({struct.name}) == {struct.size}"
    for name, (dtype, offset) in struct.dtype.fields.items():
        field = f"decltype({struct.name}::{name})"
        yield f"offsetof({struct.name}, {name}) == {offset} && sizeof({field}) == {dtype.itemsize}"
        yield f"std::is_floating_point_v<{field}> == {int(dtype.kind == 'f')}"
        yield f"std::is_signed_v<{field}> == {int(dtype.kind != 'u')}"


def complaints(source, conditions):
    lines = ["#include <type_traits>", emulation.HOST_HEADER.read_text(), source]
    lines += [f'static_assert({condition}, "{condition}");' for condition in conditions]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-w", "-x", "c++", "-"]
    done = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    return done.stderr if done.returncode else ""


@emulation.needs_compiler
@pytest.mark.parametrize("name", SHARED)
def test_the_offsets_equal_those_of_the_cpp_structs(name):
    source, structs = SHARED[name]
    conditions = [fact for struct in structs for fact in facts(struct)]
    for struct, entry in (VIEW, "Descriptor"), (WARP, "WarpDescriptor"), (RUN, "Copy"):
        if struct in structs:  # an entry of a table is made by joining a picture and this
            conditions.append(f"offsetof({entry}, {struct.name.lower()}) == {PICTURE.size}")
            conditions.append(f"sizeof({entry}) == {PICTURE.size + struct.size}")
    assert complaints(source(), conditions) == ""


@emulation.needs_compiler
def test_swapped_fields_and_a_wrong_type_are_noticed():
    source = "struct Pair { int width, height; };"
    assert not complaints(source, facts(CudaStruct("Pair", width=INT, height=INT)))
    assert "offsetof" in complaints(source, facts(CudaStruct("Pair", height=INT, width=INT)))
    assert "is_signed" in complaints(source, facts(CudaStruct("Pair", width=INT, height=UINT)))


@pytest.mark.parametrize("struct", ALL, ids=lambda struct: struct.name)
def test_packing_puts_each_field_at_its_offset(struct):
    values = {name: number for number, name in enumerate(sorted(struct.dtype.names), start=1)}
    (record,) = np.frombuffer(struct.pack(**values), struct.dtype)
    assert {name: record[name] for name in values} == values


def test_no_struct_is_left_out():
    sources = (path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert sum(text.count("= CudaStruct(") for text in sources) == len(ALL)
