"""Images that were sent as base64."""

import base64
import re

_DATA_URL = re.compile(rb"\s*data:[^,]*;base64,", re.IGNORECASE)
_PLAIN_PNM = re.compile(rb"P[1-7]\s")  # the only image files that may be ASCII throughout
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_text(value: bytes) -> bool:
    """Return whether `value` is meant as base64, and is not an image file itself."""
    return value.isascii() and not _PLAIN_PNM.match(value)


def decoded(text: bytes) -> bytes:
    """Decode base64 of either alphabet, which may have line breaks or be a data: URL.

    Raises ValueError for any other text.
    """
    start = prefix.end() if (prefix := _DATA_URL.match(text)) else 0
    digits = text[start:].translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        shown = text[:40].decode() + "..." * (len(text) > 40)
        raise ValueError(
            f"the image {shown!r} is not base64: send the file's content, not its name or URL"
        ) from None
