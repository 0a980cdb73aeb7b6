"""Decoding images that were sent as base64 text or as a data URI."""

import binascii
import re
import string

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats import mistakes
from triton_letterbox.formats.header import unpadded_length
from triton_letterbox.formats.signatures import sniff

_HEAD_BYTES = 4096
_LONGEST_SIGNATURE = 18  # BMP's
_SHORTEST_GUESS = 16  # fewer characters that are no image are more likely a word than base64
_ALPHABET = (string.ascii_letters + string.digits + "+/").encode()
_SPACE = string.whitespace.encode()
_DATA_URI = re.compile(rb"data:[\w.+*\\/-]*(;[^,]*)?(,|\Z)", re.I)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_DIGITS_AS_A = bytes.maketrans(_ALPHABET + b"-_", b"A" * 66)
_CUT_ESCAPE = re.compile(rb"(?:%\w?|\\(?:u\w{0,3})?)\Z")
_ESCAPES = {rb"\n": b"\n", rb"\r": b"\r", rb"\/": b"/", rb"\u003d": b"=", rb"\u002B": b"+"}


def unwrap(data: memoryview) -> memoryview | None:
    """Return the image file inside base64 text or a data URI, or None if `data` is neither.

    Raises ImageError if the text is damaged, or holds something else than a listed format.
    """
    head = bytes(data[:_HEAD_BYTES]).rstrip(b"\0")
    start = mistakes.opening_length(head)
    quote = head[:start].strip()[-1:]
    uri = _DATA_URI.match(head, start)
    if uri:
        if not uri[2]:
            raise ImageError("truncated", "the data URI ends before its comma")
        start = uri.end()
    is_base64 = not uri or (uri[1] or b"").rstrip().lower().endswith(b"base64")
    if is_base64:
        digits = _digits(_unescape(head[start:]))
        valid = len(digits) - len(digits.lstrip(_ALPHABET))
        content = _decode(digits[: valid - (valid % 4 == 1)])
        is_all_base64 = not digits[valid:].rstrip(b"=\"'")
    else:
        content, is_all_base64 = _unquote(head[start:]), False

    name = sniff(content)
    if name is None or (name == "JPEG" and not uri and content[2:3] != b"\xff"):
        content = content[: mistakes.HEAD_BYTES]
        if uri:
            raise _uri_refusal(content, is_damaged=is_base64 and not is_all_base64)
        could_be_wrapped = is_all_base64 and valid >= _SHORTEST_GUESS
        if could_be_wrapped and (known := mistakes.recognise(content, "the base64 text holds")):
            raise known
        return None

    text = bytes(data[start : unpadded_length(data)]).rstrip()
    if quote in (b'"', b"'"):
        text = text.removesuffix(quote)
    return memoryview(_decode_whole(_unescape(text)) if is_base64 else _unquote(text))


def _uri_refusal(content: bytes, is_damaged: bool) -> ImageError:
    if known := mistakes.recognise(content, "the data URI holds"):
        return known
    if is_damaged:
        return ImageError("corrupt", "the data URI's content is not base64")
    if not content:
        return ImageError("empty", "the data URI has no content")
    if len(content) < _LONGEST_SIGNATURE:
        return ImageError("truncated", f"the data URI's content ends at byte {len(content)}")
    return mistakes.refusal(content, "the data URI's content is")


def _unquote(text: bytes) -> bytes:
    """Undo %XX. Quoted-printable is the same with =, and unlike urllib's its decoder is in C."""
    return binascii.a2b_qp(text.replace(b"=", b"=3D").replace(b"%", b"="))


def _unescape(text: bytes) -> bytes:
    """Undo the escapes that a Python string, a JSON string or a URL adds to base64."""
    if cut := _CUT_ESCAPE.search(text, max(len(text) - 5, 0)):
        text = text[: cut.start()]
    if b"\\" in text:
        for escape, character in _ESCAPES.items():
            text = text.replace(escape, character)
    return _unquote(text) if b"%" in text else text


def _digits(text: bytes) -> bytes:
    return text.translate(_FROM_URL_SAFE, _SPACE)


def _decode(digits: bytes) -> bytes:
    return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4))


def _decode_whole(text: bytes) -> bytes:
    """Decode base64 strictly.

    One skipped character shifts every later bit, and a JPEG may still decode after that.
    """
    if b" " in text and b"A A" in text.translate(_DIGITS_AS_A):
        raise ImageError("corrupt", "the base64 text has a space inside a line, perhaps once a +")
    digits = _digits(text)
    others = digits.translate(None, _ALPHABET)
    if stray := others.lstrip(b"=")[:1] or (not digits.endswith(others) and b"="):
        raise ImageError("corrupt", f"the base64 text has a stray {stray!r}")
    padding, needed = len(others), (len(others) - len(digits)) % 4
    if padding > needed or (padding and needed == 3):
        raise ImageError("corrupt", "the base64 text has lost or gained characters")
    if needed == 3 or 0 < padding < needed:
        raise ImageError("truncated", "the base64 text ends inside a group of four characters")
    return _decode(digits)
