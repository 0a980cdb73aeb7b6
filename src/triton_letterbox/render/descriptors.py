"""The structs that tell the render kernels what to read and where to write.

source.cu, canvas.cu, warp.cu and unpack.cu declare them, and explain each field.
"""

from collections.abc import Iterable, Mapping

from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.core.views import Frame, View, Warp
from triton_letterbox.gpu.pictures import NO_PICTURE, PICTURE
from triton_letterbox.gpu.structs import DOUBLE, INT, INT64, POINTER, CudaStruct

# The most in a launch on a workspace, so that their table and the levels fit in `TABLE_BYTES`.
MAX_VIEWS = 64

VIEW = CudaStruct(
    "View",
    scale_x=DOUBLE,
    scale_y=DOUBLE,
    source_left=INT,
    source_top=INT,
    source_width=INT,
    source_height=INT,
    left=INT,
    top=INT,
    width=INT,
    height=INT,
    row=INT,
)
FRAME = CudaStruct("Frame", width=INT, height=INT, start=INT64)
OUTPUTS = CudaStruct(
    "Outputs",
    descriptors=POINTER,
    frames=POINTER,
    levels=POINTER,
    images=POINTER,
    preview=POINTER,
    bgr=POINTER,
    width=INT,
    height=INT,
    fill=INT,
)
WARP = CudaStruct("Warp", a=DOUBLE, b=DOUBLE, c=DOUBLE, d=DOUBLE, e=DOUBLE, f=DOUBLE, row=INT)
RUN = CudaStruct("Run", target=POINTER, first=INT64, count=INT64)
COPIES = CudaStruct("Copies", table=POINTER)
MAX_ENTRY_BYTES = PICTURE.size + max(VIEW.size + FRAME.size, WARP.size)  # of a table, for one view
STRUCT_BYTES = {shared.name: shared.size for shared in (PICTURE, VIEW, FRAME, OUTPUTS)}
STRUCT_BYTES["Descriptor"] = PICTURE.size + VIEW.size


def table(pictures: Mapping[int, DevicePicture], views: Iterable[View]) -> list[bytes]:
    """Return the pieces of a `Descriptor` struct for each view of these pictures."""
    pieces: list[bytes] = []
    pack = VIEW.pack
    for view in views:
        at = view.placement
        pieces.append(pictures[view.image])
        pieces.append(
            pack(
                # Two divisions, as in OpenCV: source_width / width can differ in the last bit.
                scale_x=1 / at.scale_x,
                scale_y=1 / at.scale_y,
                source_left=view.source_left,
                source_top=view.source_top,
                source_width=at.source_width,
                source_height=at.source_height,
                left=at.left,
                top=at.top,
                width=at.width,
                height=at.height,
                row=view.row,
            )
        )
    return pieces


def warp_table(pictures: Mapping[int, DevicePicture], warps: Iterable[Warp]) -> list[bytes]:
    """Return the pieces of a `WarpDescriptor` struct for each warp of these pictures."""
    pieces: list[bytes] = []
    for warp in warps:
        a, b, c, d, e, f = warp.inverse or (0.0,) * 6
        pieces.append(pictures[warp.image] if warp.inverse else NO_PICTURE)
        pieces.append(WARP.pack(a=a, b=b, c=c, d=d, e=e, f=f, row=warp.row))
    return pieces


def frame(canvas: Frame) -> bytes:
    """Return the `Frame` struct for one output row."""
    return FRAME.pack(width=canvas.width, height=canvas.height, start=canvas.start)
