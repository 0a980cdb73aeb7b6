"""Where a server is, and how to talk to it."""

import math
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

File = str | os.PathLike[str]

IN_FLIGHT = 16
_PORTS = {"grpc": 8001, "http": 8000, "grpcs": 443, "https": 443}


class Url(NamedTuple):
    """A server's URL, as its scheme and HOST:PORT."""

    scheme: str
    address: str

    @classmethod
    def parse(cls, url: str) -> "Url":
        """Parse a URL, adding the scheme's usual port if it has none. Raises ValueError."""
        parts = urlsplit(url)
        if parts.username is not None:  # it would be shown in every error
            raise ValueError("the URL cannot hold a user or password: send a header instead")
        if parts.scheme not in _PORTS or not parts.hostname or parts.path.strip("/"):
            raise ValueError(
                "the URL must be grpc://HOST:PORT or http://HOST:PORT, or for TLS grpcs:// or "
                f"https://, not {url!r}"
            )
        address = parts.netloc if parts.port else f"{parts.netloc}:{_PORTS[parts.scheme]}"
        return cls(parts.scheme, address)

    @property
    def is_grpc(self) -> bool:
        return self.scheme.startswith("grpc")

    @property
    def has_tls(self) -> bool:
        return self.scheme.endswith("s")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}"


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `Client`, which explains them."""

    in_flight: int = IN_FLIGHT
    timeout_s: float | None = None
    retries: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_cert: File | None = None
    client_cert: File | None = None
    client_key: File | None = None
    shared_memory: str | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.in_flight <= 1024:
            raise ValueError(f"in_flight must be from 1 to 1024, not {self.in_flight}")
        if self.timeout_s is not None and not 0 < self.timeout_s < math.inf:
            raise ValueError(f"timeout_s must be over 0, not {self.timeout_s}")
        if self.retries is not None and self.retries < 0:
            raise ValueError(f"retries must be 0 or more, not {self.retries}")
        if self.shared_memory not in (None, "system", "cuda"):
            raise ValueError(f"shared_memory must be system or cuda, not {self.shared_memory!r}")
        if self.client_key and not self.client_cert:
            raise ValueError("client_key needs client_cert")
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w.-]+", name, re.A) or not re.fullmatch("[ -~]*", value):
                raise ValueError(f"the header {name!r} must be one line of plain ASCII")

    def tls_context(self, url: Url) -> ssl.SSLContext | None:
        """Return the TLS context for `url`, or None if the URL has no TLS.

        Raises ValueError for files that are not certificates, or that would have no effect.
        """
        if not url.has_tls:
            if self.ca_cert or self.client_cert:
                raise ValueError(f"certificates need a URL with TLS: {url.scheme}s://{url.address}")
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca_cert)
        except OSError as error:
            raise ValueError(f"cannot load ca_cert {str(self.ca_cert)!r}: {error}") from None
        try:
            if self.client_cert:
                context.load_cert_chain(self.client_cert, self.client_key, password="")
        except OSError as error:
            raise ValueError(f"cannot load client_cert and client_key: {error}") from None
        return context
