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
    """Return the pids of the server's Python model processes that have died, the newest last.

    Triton neither restarts nor reaps such a process, so it stays as a zombie.
    """
    started = {}
    for child in server.children():
        with contextlib.suppress(psutil.Error):
            if child.status() == psutil.STATUS_ZOMBIE:
                started[child.pid] = child.create_time()
    return sorted(started, key=started.__getitem__)


def arguments_of_instances(server: psutil.Process) -> list[str]:
    """Return the arguments of the server's live Python model processes, which name each one."""
    arguments = []
    for child in server.children():
        with contextlib.suppress(psutil.Error):
            arguments += child.cmdline()
    return arguments
