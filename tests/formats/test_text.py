import base64
import gzip
import io
import json
import tarfile
import textwrap
import urllib.parse

import numpy as np
import pytest

from tests.formats.header_files import FILES, PIXELS, code_of, error_of
from tests.support import encode
from triton_letterbox import ImageError, formats

JPEG = FILES["jpeg"]
TEXT = base64.b64encode(JPEG)
PDF = b"%PDF-1.7\n1 0 obj\n<< /Type /Catalog >>\n"
SVG = b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>'


def uri(file, kind=b"image/jpeg"):
    return b"data:%s;base64,%s" % (kind, base64.b64encode(file))


SPELLINGS = {
    "standard": base64.b64encode,
    "URL-safe": base64.urlsafe_b64encode,
    "no padding": lambda file: base64.b64encode(file).rstrip(b"="),
    "lines": base64.encodebytes,
    "CR LF": lambda file: base64.encodebytes(file).replace(b"\n", b"\r\n"),
    "indented": lambda file: textwrap.indent(base64.encodebytes(file).decode(), "  ").encode(),
    "BOM and quotes": lambda file: b'\xef\xbb\xbf "%s"\r\n' % base64.b64encode(file),
    "repr": lambda file: repr(base64.b64encode(file)).encode(),
    "repr of lines": lambda file: repr(base64.encodebytes(file)).encode(),
    "JSON string": lambda file: json.dumps(uri(file).decode()).replace("/", "\\/").encode(),
    "URL-encoded": lambda file: urllib.parse.quote(base64.b64encode(file), safe="").encode(),
    "data URI": uri,
    "data URI without a type": lambda file: uri(file, b""),
    "data URI with a wrong type": lambda file: uri(file, b"text/plain;charset=utf-8"),
    "data URI in capitals": lambda file: b"DATA:IMAGE/PNG;BASE64, " + base64.b64encode(file),
    "data URI without base64": lambda file: b"data:," + urllib.parse.quote(file, "=").encode(),
}


def unwrap(text):
    return formats.unwrap(memoryview(text))


def refusal(text):
    with pytest.raises(ImageError) as raised:
        formats.peek(unwrap(text), 10**8, 10**8)
    return raised.value


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_file(spelling, padding):
    for file in *FILES.values(), JPEG + b"\0", JPEG + b"\0\0":
        text = SPELLINGS[spelling](file) + bytes(padding)
        assert code_of(text) == "unknown_format"
        assert unwrap(text) == file


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize("spelling", ["standard", "lines", "repr of lines", "URL-encoded"])
@pytest.mark.parametrize("kind", ["png", "gif", "avif"])
def test_text_cut_short_is_truncated(kind, spelling, padding):
    text = SPELLINGS[spelling](FILES[kind])
    cuts = [*range(24, 200), *range(200, len(text) - 24, 101)]
    assert {refusal(text[:cut] + bytes(padding)).code for cut in cuts} == {"truncated"}


def test_a_data_uri_cut_near_its_start_is_truncated():
    text = uri(FILES["bmp"], b"image/bmp")
    start = text.index(b",") + 1
    cuts = *range(5, start), *range(start + 2, 99)
    assert {refusal(text[:cut]).code for cut in cuts} == {"truncated"}
    assert refusal(text[:start]).code == "empty"


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(TEXT[:900] + b"*" + TEXT[901:], id="stray character"),
        pytest.param(TEXT[:900] + bytes(4) + TEXT[904:], id="zeros inside"),
        pytest.param(TEXT.replace(b"+", b" "), id="+ became a space"),
        pytest.param(base64.b64encode(JPEG[:100]) + TEXT[136:], id="padding inside"),
        pytest.param(TEXT[:900] + TEXT[901:1002] + b"==", id="a character lost"),
        pytest.param(TEXT[:900] + b"A" + TEXT[900:1003] + b"=", id="a character gained"),
        pytest.param(b"data:image/png;base64,<not an image at all>", id="no base64"),
    ],
)
def test_damaged_text_is_corrupt(text):
    assert refusal(text).code == "corrupt"


@pytest.mark.parametrize("wrap", [base64.b64encode, uri])
@pytest.mark.parametrize(
    ("file", "code", "name"),
    [
        (PDF, "unknown_format", "a PDF"),
        (SVG, "unknown_format", "SVG"),
        (b"\xff\x0a" + b"\x99" * 30, "unsupported", "JPEG XL"),
    ],
)
def test_wrapped_content_is_named(wrap, file, code, name):
    error = refusal(wrap(file))
    assert (error.code, name in error.message) == (code, True)


def test_only_one_level_is_unwrapped():
    assert unwrap(base64.b64encode(TEXT)) is None
    assert refusal(uri(TEXT)).code == "unknown_format"


def saved(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.jpg"))


MISTAKES = [
    (b"/data/images/cat.jpg\n", "a file path"),
    (b"/9home/images/cat", "a file path"),
    (b"b'../cat'", "a file path"),
    (b"C:\\Users\\Ann\\My Pictures\\cat", "a file path"),
    (b"\\\\server\\share\\cat", "a file path"),
    ("images/猫 1.JPEG".encode(), "a file path"),
    (b"https://example.com/cat.jpg", "a URL"),
    (b'"s3://bucket/cat.jpg"', "a URL"),
    (b"file:///data/cat.jpg", "a URL"),
    (b"\xef\xbb\xbf\n<!DOCTYPE html><title>404</title>", "an HTML page"),
    (b'<?xml version="1.0"?><!-- c --><html><svg/>', "an HTML page"),
    (SVG, "SVG"),
    (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "XML"),
    (b'{"image": "%s"}' % TEXT, "JSON"),
    (b"[255, 216, 255]", "JSON"),
    (b"--x1\r\nContent-Disposition: form-data\r\n\r\n" + JPEG, "a multipart form"),
    (PDF, "a PDF"),
    (b"\0\0\0\x18ftypisom\0\0\2\0isommp41", "MP4 or MOV video"),
    (b"\0\0\0\x14ftypqt  \0\0\0\0qt  ", "MP4 or MOV video"),
    (b"\x1a\x45\xdf\xa3\x9f\x42\x86", "WebM video"),
    (b"RIFF\0\1\0\0AVI LIST", "AVI video"),
    ((b"G\x40\0\x10" + b"\xff" * 184) * 4, "MPEG-TS video"),
    (b"PK\3\4\x14\0", "ZIP archive"),
    (saved(tar), "tar archive"),
    (gzip.compress(JPEG), "archive"),
    (saved(lambda file: np.save(file, PIXELS)), "a NumPy file"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n", "a Git LFS pointer"),
    (TEXT.decode().encode("utf-16"), "UTF-16 text"),
    (b"P1 is the highest priority", "starts with b'P1 is the hi'"),
    (b"P3 12 monkeys", "starts with"),
    (b"BMW,3,series\n" * 9, "starts with"),
    (b"GIF89a is a format", "starts with"),
    (b"GIF89a is a format from 1989, and still in use", "starts with"),
    (b"G" * 999, "starts with"),
    (b"\x1b[2J\n\xff", r"starts with b'\x1b[2J\n\xff'"),
]


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize(("file", "name"), MISTAKES, ids=[name for _, name in MISTAKES])
def test_a_mistake_is_named(file, name, padding):
    error = error_of(file + bytes(padding))
    assert error.code == "unknown_format"
    assert name in error.message
    assert unwrap(file + bytes(padding)) is None


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL"),
        (b"8BPS\0\1\0\0", "PSD"),
        (encode(PIXELS, "ICO"), "ICO"),
        (encode(PIXELS, "QOI"), "QOI"),
        (encode(PIXELS, "DDS"), "DDS"),
        (encode(np.float32(PIXELS[..., 0]), "PPM"), "PFM"),
        (b"P7\nWIDTH 1\n", "PAM"),
        (b"v/1\1\2\0\0\0", "OpenEXR"),
        (b"II*\0\x10\0\0\0CR\2\0", "camera raw"),
        (b"\0\0\0\x18ftypcrx \0\0\0\1crx isom", "camera raw"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_image_format_is_unsupported_by_name(file, name):
    error = error_of(file)
    assert (error.code, name in error.message) == ("unsupported", True)


@pytest.mark.parametrize(
    "text", [b"https://u:secret@h/a.jpg", b"u:secret@h/a", b"h?k=secret", b"a.jpg?secret"]
)
def test_secrets_are_not_echoed(text):
    assert "secret" not in error_of(text).message
