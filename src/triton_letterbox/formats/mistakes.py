"""Naming what was sent in place of an image. Only the bytes are examined: nothing is opened."""

import re

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.signatures import FORMATS

HEAD_BYTES = 1024
# What surrounds a string that was saved, printed or pasted: a byte order mark, space and quotes.
_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:b?[\"']\s*)?")

_OTHER_IMAGES = {
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG XR": rb"II\xbc[\0\x01]",
    "PSD": rb"8BPS\0[\x01\x02]",
    "XCF": rb"gimp xcf ",
    "ICO": rb"\0\0[\x01\x02]\0[^\0]\0...[\0\xff]",
    "ICNS": rb"icns\0",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "Radiance HDR": rb"#\?(?:RADIANCE|RGBE)",
    "PAM": rb"P7\s+(?:#|332|WIDTH|HEIGHT|DEPTH|MAXVAL|TUPLTYPE)",
    "PFM": rb"P[Ff]\s+\d+\s+\d+\s",
    "QOI": rb"qoif\0",
    "DDS": rb"DDS \x7c\0",
    "KTX": rb"\xabKTX ",
    "FITS": rb"SIMPLE  = ",
    "DICOM": rb".{128}DICM",
    "HEIF with a mini box": rb"....ftypmif3",
    "camera raw": (
        rb"II\*\0....CR\x02|II\x1a\0\0\0HEAP|....ftypcrx |FUJIFILMCCD|IIR[OS]\x08|MMOR\0|IIU\0|FOVb"
    ),
}
_OTHER_FILES = {
    "a PDF": rb"%PDF-",
    "PostScript": rb"%!PS",
    "audio": rb"RIFF....WAVE|ID3[\x02-\x04]|fLaC|....ftypM4A ",
    "an MP4 or MOV video": rb"\0...(?:ftyp|moov|mdat|wide|styp|moof)",
    "a Matroska or WebM video": rb"\x1a\x45\xdf\xa3",
    "an AVI video": rb"RIFF....AVI ",
    "an MPEG-TS video": rb"(?:....)?G(?=.{0,187}[\0\xff])(?:.{187}G.{187}G|.{191}G.{191}G)",
    "an MPEG, H.264 or H.265 video": rb"\0\0\x01[\xb3\xba]|\0\0\0\x01[\x09\x27\x40\x46\x67]",
    "a video": rb"FLV\x01|OggS\0|\x30\x26\xb2\x75|DKIF\0|YUV4MPEG2",
    "a ZIP archive": rb"PK(?:\x03\x04|\x05\x06)",
    "a tar archive": rb".{257}ustar",
    "a compressed archive": (
        rb"\x1f\x8b\x08|BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18"
    ),
    "a NumPy file": rb"\x93NUMPY",
    "a Python pickle": rb"\x80[\x04\x05]\x95",
    "a macOS resource file (._name)": rb"\0\x05\x16\x07",
    "UTF-16 text": rb"\xff\xfe[ -~]\0|\xfe\xff\0[ -~]",
}
_TEXTS = {
    "a Git LFS pointer": rb"version https://git-lfs",
    "an HTML page": rb"(?:<[?!].*)?<(?:!doctype html|html|head|body|script|title|div|img|h1)\b",
    "an SVG drawing": rb"(?:<[?!].*)?<(?:!doctype )?svg\b",
    "XML": rb"<[?!a-z]",
    "JSON": rb"\{\s*[\"'}]|\[\s*[\"'{\[\]\d]",
    "a multipart form": rb"--[ -~]+\r?\ncontent-",
    "a data URI": rb"data:[^,\s]*,",
    "a URL": rb"(?:blob:)?[a-z][a-z\d+.-]+:\\?/\\?/|www\.",
    "a file path": (
        rb"(?!/9j/)(?:[a-z]:[\\/]|\\\\|(?:~|\.\.?)?[\\/])[^\0-\x1f]+\Z"  # not a JPEG in base64
        rb"|[^\0-\x1f]+\.(?:jpe?g|png|webp|bmp|tiff?|gif|p[bgpn]m|jp2|j2k|avif|hei[cf])[\"']?\Z"
    ),
}
_ADVICE = {
    "a Git LFS pointer": ": run `git lfs pull`",
    "a URL": ": send the file's bytes, since nothing is fetched",
    "a file path": ": send the file's bytes, since nothing is opened",
}
_MAY_HOLD_A_SECRET = re.compile(rb"[ -~\s]*?(?:[@?]|://)").match


def _first_match(patterns: dict[str, bytes], head: bytes, flags: int = 0) -> str | None:
    return next((name for name, p in patterns.items() if re.match(p, head, re.S | flags)), None)


def recognise(head: bytes, subject: str) -> ImageError | None:
    """Return an error that names the kind of data, or None if the kind is unknown.

    `head` is the data's first `HEAD_BYTES`. `subject` starts the message, as in "this is".
    """
    if name := _first_match(_OTHER_IMAGES, head):
        return ImageError("unsupported", f"{subject} {name}, not one of {', '.join(FORMATS)}")
    text = head.rstrip(b"\0")[opening_length(head) :].rstrip()
    if name := _first_match(_OTHER_FILES, head) or _first_match(_TEXTS, text, re.I):
        advice = _ADVICE.get(name, "")
        return ImageError("unknown_format", f"{subject} {name}, not an image file{advice}")
    return None


def opening_length(head: bytes) -> int:
    """Return how many bytes of byte order mark, space and quotes precede the text in `head`."""
    opening = _OPENING.match(head)
    return opening.end() if opening else 0


def refusal(head: bytes, subject: str) -> ImageError:
    """Return the error for data in no supported format. The arguments are as for `recognise`."""
    if known := recognise(head, subject):
        return known
    if _MAY_HOLD_A_SECRET(head, opening_length(head)):
        return ImageError("unknown_format", f"{subject} text, not an image file")
    start = head.rstrip(b"\0")[:12]
    return ImageError("unknown_format", f"{subject} not an image file: it starts with {start!r}")
