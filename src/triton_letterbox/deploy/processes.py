"""The Triton servers that run on this machine, as far as this user may see them."""

import contextlib

import psutil


def servers() -> list[psutil.Process]:
    """Return the tritonserver processes that are running."""
    found = psutil.process_iter(["name", "status"])
    return [p for p in found if p.info["name"] == "tritonserver" and p.info["status"] != "zombie"]


def listening_on(port: int) -> psutil.Process | None:
    """Return the tritonserver process that listens on `port`, or None if none is visible."""
    for server in servers():
        with contextlib.suppress(psutil.Error):
            if any(c.status == "LISTEN" and c.laddr.port == port for c in server.net_connections()):
                return server
    return None


def dead_instances(server: psutil.Process) -> list[int]:
    """Return the pids of the server's Python model processes that have died.

    Triton neither restarts nor reaps such a process, so it stays as a zombie.
    """
    dead = []
    for child in server.children():
        with contextlib.suppress(psutil.Error):
            if child.status() == psutil.STATUS_ZOMBIE:
                dead.append(child.pid)
    return dead
