"""Recognising a shard's compression, and undoing it as the shard is read."""

import gzip
import importlib
import io
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from letterbox_client.datasets.stream import CHUNK, Stream, damaged_compression
from triton_letterbox.core.errors import ImageError


class _Compression(NamedTuple):
    """A compression's name, regexes for its first bytes and its suffix, and its command."""

    name: str
    signature: bytes
    suffix: str
    command: str
    decompressor: str | None = None  # a name in the standard library, if it has one


_COMPRESSIONS = (
    _Compression("gzip", rb"\x1f\x8b", "gz|gzip", "gzip"),
    _Compression("zlib", rb"x[\x01\x5e\x9c\xda]", "zlib|zz", "pigz", "zlib.decompressobj"),
    _Compression("bzip2", rb"BZh[1-9]", "bz2?|bzip2", "bzip2", "bz2.BZ2Decompressor"),
    _Compression("xz", rb"\xfd7zXZ\0", "xz", "xz", "lzma.LZMADecompressor"),
    _Compression("LZMA", rb"\x5d\0\0", "lzma", "xz", "lzma.LZMADecompressor"),
    _Compression("Zstandard", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", "zstd?", "zstd"),
    _Compression("LZ4", rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18", "lz4", "lz4"),
    _Compression("lzip", rb"LZIP", "lz", "lzip"),
    _Compression("LZO", rb"\x89LZO", "lzo", "lzop"),
    _Compression("compress", rb"\x1f\x9d", "z", "gzip"),
    _Compression("Brotli", rb"(?!)", "br", "brotli"),  # It has no signature.
)
SUFFIX = rf"\.(?:{'|'.join(each.suffix for each in _COMPRESSIONS)})"


class _Decompressed(io.BufferedIOBase):
    """A file that decompresses streams which follow one another, as `cat` and `pbzip2` write them.

    BZ2File and LZMAFile would end without an error at a later stream whose start is damaged.
    """

    def __init__(self, source: Stream, new_decompressor: Callable[[], Any]) -> None:
        self._source, self._new_decompressor = source, new_decompressor
        self._decompressor = new_decompressor()

    def _more(self) -> bytes:
        return self._source.read(io.DEFAULT_BUFFER_SIZE)

    def read1(self, size: int = CHUNK, /) -> bytes:
        while True:
            if self._decompressor.eof:
                packed = self._decompressor.unused_data
                while not (packed := packed.lstrip(b"\0")):  # Zeros may pad a stream.
                    if not (packed := self._more()):
                        return b""
                self._decompressor = self._new_decompressor()
            elif getattr(self._decompressor, "needs_input", True):
                # zlib hands back the input that it has not used, and the others keep it.
                packed = getattr(self._decompressor, "unconsumed_tail", b"") or self._more()
            else:
                packed = None
            try:
                data: bytes = self._decompressor.decompress(packed or b"", size)
            except Exception as error:  # Each of the three modules raises a class of its own.
                raise damaged_compression(error) from None
            if data:
                return data
            if packed == b"" and not self._decompressor.eof:
                raise EOFError


class _Unsupported(io.BufferedIOBase):
    """A file whose first read fails with the name of its compression."""

    def __init__(self, compression: _Compression) -> None:
        self._compression = compression

    def read1(self, size: int = CHUNK, /) -> bytes:
        name, command = self._compression.name, self._compression.command
        fix = f"unpack it with `{command} -d`, or pipe `{command} -dc` into the input /dev/stdin"
        raise ImageError("unsupported", f"the file is compressed with {name}: {fix}")


def _content(compression: _Compression, source: Stream) -> io.BufferedIOBase:
    if compression.name == "gzip":
        return gzip.GzipFile(fileobj=source, mode="rb")  # type: ignore[call-overload,no-any-return]
    if compression.decompressor is None:
        return _Unsupported(compression)
    module, _, name = compression.decompressor.partition(".")
    try:
        return _Decompressed(source, getattr(importlib.import_module(module), name))
    except ImportError:  # Python can be built without bz2 and lzma.
        return _Unsupported(compression)


def decompressed(source: Stream, file_name: str) -> Stream | None:
    """Return a stream of what `source` holds, or None if it is not compressed.

    If the compression is one that cannot be read, the stream is empty and its failure names it.
    """
    head = source.peek(8)
    for compression in _COMPRESSIONS:
        is_named = compression.name == "Brotli" and file_name.lower().endswith(".br")
        if is_named or re.match(compression.signature, head):
            return Stream(_content(compression, source))
    return None
