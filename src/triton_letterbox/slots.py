"""The count of nvImageCodec decoders on a GPU, shared by all processes of one server.

A slot is a name in Linux's abstract socket namespace, held by binding to it. Nothing listens or
connects. The kernel frees the name when its holder closes it or dies, and no file is left behind.
"""

import errno
import socket
import time
from pathlib import Path

from triton_letterbox.settings import MOST_DECODERS_PER_GPU

_LOCK_WAIT_S = 2.0


def _hold(name: str) -> socket.socket | None:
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
    """The slots of one GPU, among everyone who names the same owning process."""

    def __init__(self, owner_pid: int, gpu_uuid: str) -> None:
        # Containers on the host's network share socket names, and their pids repeat.
        pid_namespace = Path("/proc/self/ns/pid").stat().st_ino
        self._prefix = f"\0triton-letterbox/{pid_namespace}/{owner_pid}/{gpu_uuid}/"

    def take(self, cap: int) -> socket.socket | None:
        """A slot if fewer than `cap` are held. Closing it gives it back."""
        deadline = time.monotonic() + _LOCK_WAIT_S
        while (lock := _hold(self._prefix + "lock")) is None:
            if time.monotonic() > deadline:
                return None
            time.sleep(0.001)
        with lock:
            # Models may have different caps, so every slot is counted, not only the first `cap`.
            probes = [_hold(self._prefix + str(n)) for n in range(MOST_DECODERS_PER_GPU)]
            free = [probe for probe in probes if probe]
            slot = free.pop(0) if len(probes) - len(free) < cap else None
            for probe in free:
                probe.close()
            return slot
