"""Where a server listens."""

from typing import NamedTuple


class Address(NamedTuple):
    """The host and ports of a Triton server. A port of 0 stands for any free one."""

    host: str = "127.0.0.1"
    http_port: int = 0
    grpc_port: int = 0
    metrics_port: int = 0

    def url(self, service: str) -> str:
        """Return the URL at which this machine reaches `service`: http, grpc or metrics."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        scheme, port = "grpc" if service == "grpc" else "http", getattr(self, f"{service}_port")
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
