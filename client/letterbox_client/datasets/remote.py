"""A file in an object store or on the web. fsspec is imported only when one is used."""

import io
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import unquote

if TYPE_CHECKING:
    from letterbox_client.datasets.stores.store import Store

_SCHEME = r"[a-z][a-z0-9+_.-]+://"
URL = re.compile(rf"(?:\w+::)*{_SCHEME}", re.I)
_WEB = re.compile(r"(?:\w+::)*https?://", re.I)
_QUERY, _CHAIN = re.compile(r"[?#]"), re.compile(rf"::(?:\w+::)*{_SCHEME}", re.I)
# A token can stand in place of a user's name, but Azure has its container there.
_LOGIN = re.compile(r"(https?://)[^/\s?]*@|(://[^/:@\s]*):[^/\s]*(?=@)", re.I)
# The time and the scope of a signature go with it, so a URL that is signed anew keeps its name.
_SECRET = re.compile(
    r"(?<=[?&])([\w.-]*(x-(amz|goog|oss)-|signature|token|secret|passw|credential|hmac)[\w.-]*"
    r"|[\w.-]*auth(?!or(?!i[sz]))[\w.-]*|[\w.-]+key(_?id)?|key(-pair-|_)?id"
    r"|sig|jwt|pass|pwd|policy|expires|googleaccessid|s[eprtv]|s[pd]r|sk(oid|tid|[estv])"
    # These two can also be all that tells one file from another, and a secret is long.
    r"|(key|code)(?==[^&\s.]{16,}(&|\s|$)))=[^&\s]*&?",
    re.I,
)


class StorageError(OSError):
    """A lasting failure of the network or the store. It is never a record's error."""


class Refused(StorageError):
    """The store refuses access. Some do that for a file that does not exist."""


def redacted(text: str) -> str:
    """Return `text` without the passwords, tokens and signatures of any URLs in it."""
    text = _LOGIN.sub(r"\1\2", text)
    return re.sub(r"[?&](?=\s|$)", "", _SECRET.sub("", text)) if _WEB.search(text) else text


@dataclass(frozen=True, slots=True, repr=False)
class RemoteFile:
    """A file or a folder at a URL. It has those methods of a `Path` that the readers use.

    Attributes:
        address: the URL up to the end of its path. A folder's ends in a slash.
        tail: the rest, which is a web URL's query, or the outer URLs of one that fsspec chains.
        size, version: what the store told of the file when it was found, if anything.
    """

    address: str
    tail: str = ""
    size: int | None = field(default=None, compare=False)
    version: str | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, url: str) -> "RemoteFile":
        end = (_QUERY if _WEB.match(url) else _CHAIN).search(url, url.index("://"))
        return cls(url[: end.start()], url[end.start() :]) if end else cls(url)

    def __str__(self) -> str:
        return redacted(self.url)

    def __repr__(self) -> str:
        return f"RemoteFile({str(self)!r})"

    @property
    def url(self) -> str:
        """The whole URL, with any secrets."""
        return self.address + self.tail

    @property
    def is_folder(self) -> bool:
        return self.address.endswith("/") and self.size is None

    @property
    def path(self) -> str:
        """The address without a last slash or percent-encoding, which sorts as a local one does."""
        path = self.address.removesuffix("/")
        return unquote(path, errors="surrogateescape") if _WEB.match(path) else path

    @property
    def name(self) -> str:
        """The last part of its path, or else its host without any login."""
        before, _, name = self.path.rpartition("/")
        return name.rpartition("@")[2] if before.endswith(":/") else name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def store(self) -> "Store":
        from letterbox_client.datasets.stores import store_of

        return store_of(self)

    def with_suffix(self, suffix: str) -> "RemoteFile":
        return RemoteFile(self.address.removesuffix(self.suffix) + suffix, self.tail)

    def found(self) -> "RemoteFile | None":
        """Return the file or folder as it is now, or None if there is none."""
        try:
            return self.store.retrying(self, self.store.describe, self)
        except FileNotFoundError:
            return None

    def is_file(self) -> bool:
        return (found := self.found()) is not None and not found.is_folder

    def children(self) -> list["RemoteFile"]:
        """Return what a folder holds, in order of name. Raises FileNotFoundError if it is gone."""
        return sorted(self.store.children(self), key=lambda child: child.name)

    def open(self, mode: str = "rb") -> io.BufferedReader:
        """Start to read the file's bytes. Raises FileNotFoundError if it is gone."""
        from letterbox_client.datasets.stores.download import Download

        return io.BufferedReader(Download(self))
