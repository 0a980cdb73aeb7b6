"""Giving a JPEG file the endings that phones, editors and cameras leave."""

import io
import struct
import zlib
from collections.abc import Callable

import numpy as np
from PIL import Image

_START, _END = b"\xff\xd8", b"\xff\xd9"
_APP0, _APP1, _APP2 = 0xE0, 0xE1, 0xE2
_VIDEO_BYTES = 3_000_000
_XMP_IDENTIFIER = b"http://ns.adobe.com/xap/1.0/\0"
_MOTION_PHOTO_XMP = """\
<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <rdf:Description rdf:about=""
    xmlns:GCamera="http://ns.google.com/photos/1.0/camera/"
    xmlns:Container="http://ns.google.com/photos/1.0/container/"
    xmlns:Item="http://ns.google.com/photos/1.0/container/item/"
    GCamera:MotionPhoto="1" GCamera:MotionPhotoVersion="1"
    GCamera:MotionPhotoPresentationTimestampUs="1500000">
   <Container:Directory><rdf:Seq>
    <rdf:li rdf:parseType="Resource">
     <Container:Item Item:Mime="image/jpeg" Item:Semantic="Primary" Item:Length="0"/>
    </rdf:li>
    <rdf:li rdf:parseType="Resource">
     <Container:Item Item:Mime="video/mp4" Item:Semantic="MotionPhoto" Item:Length="{length}"/>
    </rdf:li>
   </rdf:Seq></Container:Directory>
  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>"""


def _segment_position(jpeg: bytes) -> int:
    """Return where another application segment belongs, which is after JFIF's if there is one."""
    has_jfif = jpeg[3] == _APP0
    return 4 + int.from_bytes(jpeg[4:6], "big") if has_jfif else len(_START)


def _with_segment(jpeg: bytes, marker: int, payload: bytes) -> bytes:
    at = _segment_position(jpeg)
    return jpeg[:at] + struct.pack(">BBH", 0xFF, marker, 2 + len(payload)) + payload + jpeg[at:]


def _mpf_index(first_bytes: int, second_bytes: int, second_offset: int) -> bytes:
    """Return the payload of a Multi-Picture Format segment, which is a small TIFF directory."""
    undefined, long, primary_image = 7, 4, 0x030000
    entries = struct.pack(">3L4x", primary_image, first_bytes, 0)
    entries += struct.pack(">3L4x", 0, second_bytes, second_offset)
    entries_offset = 8 + 2 + 3 * 12 + 4  # the header, the count, three tags and the last link
    version = struct.pack(">2HL4s", 0xB000, undefined, 4, b"0100")
    count = struct.pack(">2H2L", 0xB001, long, 1, 2)
    index = struct.pack(">2H2L", 0xB002, undefined, len(entries), entries_offset)
    return b"MPF\0MM\0*" + struct.pack(">LH", 8, 3) + version + count + index + bytes(4) + entries


def with_four_bytes(jpeg: bytes) -> bytes:
    """Append bytes that are not zeros, which could be taken for a request's padding."""
    return jpeg + b"SEFT"


def with_second_picture(jpeg: bytes) -> bytes:
    """Append a grey picture of a quarter of the width, as a gain map is, and an MPF index to it."""
    second = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).convert("L").reduce(4).save(second, "JPEG", quality=90)
    first_bytes = len(_with_segment(jpeg, _APP2, _mpf_index(0, 0, 0)))
    tiff_header = _segment_position(jpeg) + 8  # offsets count from here
    index = _mpf_index(first_bytes, second.tell(), first_bytes - tiff_header)
    return _with_segment(jpeg, _APP2, index) + second.getvalue()


def with_video(jpeg: bytes) -> bytes:
    """Make a motion photo. Its video is random bytes in MP4's boxes, so it holds false markers."""
    frames = np.random.default_rng(zlib.crc32(jpeg)).bytes(_VIDEO_BYTES)
    boxes = {b"ftyp": b"mp42\0\0\0\0isommp42", b"mdat": frames}
    video = b"".join(struct.pack(">L", 8 + len(data)) + kind + data for kind, data in boxes.items())
    xmp = _MOTION_PHOTO_XMP.format(length=len(video)).encode()
    return _with_segment(jpeg, _APP1, _XMP_IDENTIFIER + xmp) + video


def without_end_marker(jpeg: bytes) -> bytes:
    return jpeg.removesuffix(_END)


ENDINGS: dict[str, Callable[[bytes], bytes]] = {
    "trailer": with_four_bytes,
    "mpo": with_second_picture,
    "motion": with_video,
    "unended": without_end_marker,
}
