"""Where a server listens."""

from typing import NamedTuple

from triton_letterbox.modelspec.flags import ServerFlags

SERVICES = ("http", "grpc", "metrics")


class Address(NamedTuple):
    """The host and ports of a Triton server. A port of 0 stands for any free one."""

    host: str = "127.0.0.1"
    http_port: int = 0
    grpc_port: int = 0
    metrics_port: int = 0

    @property
    def local_host(self) -> str:
        """The host at which this machine reaches the server."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    def by_service(self, flags: ServerFlags) -> dict[str, "Address"]:
        """Return where each service listens if `flags` follow those for this address.

        A service that they turn off is left out.
        """
        ports = []
        for service, port in zip(SERVICES, self[1:], strict=True):
            given = flags.value(f"--{service}-port")
            ports.append(int(given) if given.isdecimal() else port)
        hosts = {s: flags.value(f"--{s}-address", self.host).strip("[]") for s in SERVICES}
        hosts["metrics"] = hosts["metrics"] or hosts["http"]  # as Triton takes an empty one
        return {s: Address(hosts[s], *ports) for s in SERVICES if flags.is_on(f"--allow-{s}", True)}

    def url(self, service: str) -> str:
        """Return the URL at which this machine reaches `service`: http, grpc or metrics."""
        host = self.local_host
        scheme, port = "grpc" if service == "grpc" else "http", getattr(self, f"{service}_port")
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
