"""Web servers, through the session of fsspec's HTTP file system, with its headers and options.

Its own files need Range, do not notice a new version, and take any error for a missing file.
"""

import io
from collections.abc import Iterator
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from letterbox_client.datasets.remote import RemoteFile
from letterbox_client.datasets.stores.store import Body, Status, Store, start_and_size


class _Links(HTMLParser):
    """Collects the targets of a page's links."""

    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def _facts(response: Any) -> tuple[int, int | None, str | None]:
    """Return the byte at which a response starts, and its file's size and version."""
    headers = response.headers
    if headers.get("Content-Encoding", "identity") != "identity":  # They would be of other bytes.
        return 0, None, None
    tag = headers.get("ETag", "")
    version = tag.strip('"') if tag and not tag.startswith("W/") else headers.get("Last-Modified")
    part = headers.get("Content-Range") if response.status == 206 else None
    return *start_and_size(part, response.content_length), version


class Web(Store):
    """A web server, whose folders are pages of links."""

    async def _request(self, method: str, file: RemoteFile, start: int = 0) -> Any:
        import aiohttp
        import yarl

        options = self._system.kwargs | {
            "timeout": aiohttp.ClientTimeout(),
            "allow_redirects": True,
        }
        headers = {"Accept-Encoding": "identity", **options.pop("headers", {})}
        if start:
            headers["Range"] = f"bytes={start}-"
        # Quoting a URL anew would break its signature.
        url = yarl.URL(file.url, encoded=file.url.isascii() and " " not in file.url)
        session = await self._system.set_session()
        response = await session.request(method, url, headers=headers, **options)
        if response.status not in (200, 206):
            response.close()
            is_gone = response.status in (404, 410)
            raise FileNotFoundError if is_gone else Status(response.status, response.reason)
        return response

    async def _headers(self, file: RemoteFile) -> Any:
        try:
            response = await self._request("HEAD", file)
        except Exception:  # Some servers lack HEAD, and a signed URL allows only GET.
            response = await self._request("GET", file)
        response.close()
        return response

    def describe(self, file: RemoteFile) -> RemoteFile:
        response, folder = self._wait(self._headers, file), file.address.removesuffix("/") + "/"
        if response.content_type == "text/html" and response.url.path == _path_of(folder):
            return RemoteFile(folder, file.tail)
        _, size, version = _facts(response)
        # A size tells a camera's stream, at a URL that ends in a slash, from a folder.
        return RemoteFile(file.address, file.tail, size or (0 if file.is_folder else size), version)

    def children(self, folder: RemoteFile) -> Iterator[RemoteFile]:
        links, depth, names = _Links(), _path_of(folder.address).count("/"), {}
        with io.TextIOWrapper(folder.open(), "utf-8", "replace") as page:
            while text := page.read(1 << 16):
                links.feed(text)
        host = urlsplit(folder.address).hostname
        for target in links.targets:
            link = urlsplit(urljoin(folder.address, target))
            if link.hostname == host and unquote(link.path).startswith(_path_of(folder.address)):
                name = link.path.split("/", depth)[-1]
                if name and "/" not in name[:-1]:
                    names[unquote(name, errors="surrogateescape")] = name
        return (RemoteFile(folder.address + name, folder.tail) for name in names.values())

    def open(self, file: RemoteFile, start: int) -> Body:
        response = self._wait(self._request, "GET", file, start)
        return self._streamed(*_facts(response), response.content.read, response.close)


def _path_of(address: str) -> str:
    return unquote(urlsplit(address).path)
