"""Recognising the supported formats by a file's first bytes."""

import re

SIGNATURE_BYTES = 64

_TEXT = rb"[ -~\t\r\n]"
_BRANDS = rb"(?:....)*?"  # the major brand, a version and then the compatible brands
_SIGNATURES = {
    "JPEG": rb"\xff\xd8",
    "PNG": rb"\x89PNG",
    "WebP": rb"RIFF....WEBP",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0(?!.{4}CR\x02)|MM\0[*+]",  # Canon's raw files only look like it
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    # A sentence can start like these two.
    "GIF": rb"GIF8[79]a(?!%s{16}|%s{7,}(?:\Z|\0{16}))" % (_TEXT, _TEXT),
    "PNM": rb"P[1-6](?=[\s#])(?:\s+\d+\s+\d+\s|[\s\d]*(?:[#\0]|\Z))",
    "AVIF": rb"\0\0..ftyp(?!hei|hev|mif3)%savi[fs]" % _BRANDS,
    "HEIC": rb"\0\0..ftyp(?!crx |mif3)%s(?:hei[cxms]|hev[cxms]|mif[12]|msf1)" % _BRANDS,
}
FORMATS = list(_SIGNATURES)
_SIGNATURE = re.compile(b"|".join(b"(%s)" % pattern for pattern in _SIGNATURES.values()), re.S)
# The starts of files that may follow an image, which are too long to occur in coded data by chance.
ANOTHER_FILE = re.compile(
    rb"\0\0\0.ftyp|\x89PNG\r\n|GIF8[79]a|RIFF....(?:WEBP|AVI |WAVE)|PK\x03\x04.\0|%PDF-[12]\."
    rb"|\xff\xd8\xff(?:\xe0\0\x10JFIF|\xe1..Exif|\xdb\0[\x43\x84])",
    re.S,
)
# Each of those that has no JPEG marker holds one of these, at most 4 bytes from its start.
FILE_TAGS = b"ftyp", b"\x89PNG", b"GIF8", b"RIFF", b"PK\x03\x04", b"%PDF"


def sniff(data: bytes | memoryview) -> str | None:
    """Return the name of the format whose signature starts `data`, or None.

    Only the first `SIGNATURE_BYTES` are read.
    """
    match = _SIGNATURE.match(data, 0, SIGNATURE_BYTES)
    return FORMATS[match.lastindex - 1] if match and match.lastindex else None
