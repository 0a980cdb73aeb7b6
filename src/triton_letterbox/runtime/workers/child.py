"""What runs in a worker process."""

import contextlib
import ctypes
import faulthandler
import os
import pkgutil
import signal
import socket
from pathlib import Path

from triton_letterbox.runtime.workers.channel import Channel

_PR_SET_PDEATHSIG = 1


def _bind_to_supervisor(pid: int) -> None:
    """Have the kernel kill us when the supervisor ends, even in the middle of a hung decoder."""
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != pid:
        os._exit(0)
    with contextlib.suppress(OSError):  # when the host runs out of memory, we go first
        Path("/proc/self/oom_score_adj").write_text("1000")


def main(descriptor: int, shared_file: int, supervisor_pid: int) -> None:
    """Build the service that the first message names, then answer each call of its methods.

    `descriptor` is the channel's socket, and `shared_file` is its file, or -1 if it has none.

    The first message is ("module:Class", arguments). Its reply is None, or the error's text if the
    class cannot be built. Each later message is (method, arguments), and its reply is the result.
    """
    _bind_to_supervisor(supervisor_pid)
    with contextlib.suppress(RuntimeError):  # there may be no stderr
        faulthandler.enable()
    channel = Channel(socket.socket(fileno=descriptor), None if shared_file < 0 else shared_file)
    with contextlib.suppress(EOFError, ConnectionError):
        name, arguments = channel.receive()
        try:
            service = pkgutil.resolve_name(name)(*arguments)
        except (RuntimeError, ImportError, MemoryError) as error:
            channel.send(str(error))
        else:
            channel.send(None)
            while True:
                method, arguments = channel.receive()
                answer = getattr(service, method)(*arguments)
                del arguments  # an idle worker holds no file
                channel.send(answer)
                del answer
    os._exit(0)
