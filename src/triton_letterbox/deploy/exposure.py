"""Warning before a Triton with known ways in for an attacker listens to other machines."""

import ipaddress
import os
import socket

from triton_letterbox.deploy import install
from triton_letterbox.deploy.address import Address
from triton_letterbox.modelspec.flags import ServerFlags

_FIRST_WITH_THE_FIXES = "25.07"
_FLAWS = "CVE-2025-23310, -23311, -23319, -23320 and -23334"


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError):
        return host.startswith("unix:")  # which gRPC takes for a socket in the file system
    addresses = (ipaddress.ip_address(entry[4][0]) for entry in found)
    return all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses)


def _hosts(address: Address, flags: ServerFlags) -> set[str]:
    """Return every host that the server listens on."""
    hosts = {each.host for each in address.by_service(flags).values()}
    # No flag gives these two services an address.
    on_vertex_ai = os.environ.get("AIP_MODE") == "PREDICTION"
    if flags.is_on("--allow-sagemaker", False) or flags.is_on("--allow-vertex-ai", on_vertex_ai):
        hosts.add("0.0.0.0")
    return hosts


def warning(address: Address, flags: ServerFlags) -> str | None:
    """Return a warning if a Triton from before 25.07 is to listen on anything but loopback."""
    release = install.release()
    if release and release >= _FIRST_WITH_THE_FIXES:
        return None
    exposed = ", ".join(sorted(repr(h) for h in _hosts(address, flags) if not _is_loopback(h)))
    if not exposed:
        return None
    return (
        f"this Triton ({release or 'of an unknown release'}) will listen on {exposed}. Before "
        f"{_FIRST_WITH_THE_FIXES}, Triton lets anyone who can reach it run code on this machine "
        f"({_FLAWS}): keep it on 127.0.0.1, or use NVIDIA's current Triton image"
    )
