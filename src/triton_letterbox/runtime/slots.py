"""Limiting the number of nvImageCodec decoders on a GPU, across all processes of one server.

A slot is a name in Linux's abstract socket namespace, held by binding to it. Nothing listens or
connects. The kernel frees the name when its holder closes it or dies, and no file is left behind.
"""

import errno
import socket
import time
from pathlib import Path

from triton_letterbox.core.settings import MOST_DECODERS_PER_GPU

_LOCK_WAIT_S = 2.0


def prefix(owner_pid: int, topic: str) -> str:
    """Return the prefix of the socket names for `topic`, shared by all who name `owner_pid`."""
    # Containers on the host's network share socket names, and their pids repeat.
    pid_namespace = Path("/proc/self/ns/pid").stat().st_ino
    return f"\0triton-letterbox/{pid_namespace}/{owner_pid}/{topic}/"


def hold(name: str) -> socket.socket | None:
    """Bind a socket to `name` and return it, or return None if the name is already held."""
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(name)
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return holder


class DecoderSlots:
    """The decoder slots of one GPU, shared by all processes that name the same `owner_pid`."""

    def __init__(self, owner_pid: int, gpu_uuid: str) -> None:
        self._prefix = prefix(owner_pid, gpu_uuid)

    def take(self, cap: int) -> socket.socket | None:
        """Take a slot and return its socket, which gives the slot back when it is closed.

        Returns None if `cap` slots are already held, or if the lock on the slots stays busy.
        """
        deadline = time.monotonic() + _LOCK_WAIT_S
        while (lock := hold(self._prefix + "lock")) is None:
            if time.monotonic() > deadline:
                return None
            time.sleep(0.001)
        with lock:
            # Models may have different caps, so every slot is counted, not only the first `cap`.
            probes = [hold(self._prefix + str(n)) for n in range(MOST_DECODERS_PER_GPU)]
            free = [probe for probe in probes if probe]
            slot = free.pop(0) if len(probes) - len(free) < cap else None
            for probe in free:
                probe.close()
            return slot
