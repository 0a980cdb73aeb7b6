"""One worker process, from its start to its end."""

import contextlib
import functools
import mmap
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from triton_letterbox.runtime.workers.channel import SHARED_BYTES, Channel
from triton_letterbox.runtime.workers.shared_memory import unnamed_file

# The worker imports from where we do, and not from the current folder.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from triton_letterbox.runtime.workers.child import main; main(*map(int, sys.argv[1:4]))"
)
_KEPT_FREE = str(32 << 20)  # reusing freed memory spares the page faults of a usual picture
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": _KEPT_FREE,
    "MALLOC_TRIM_THRESHOLD_": _KEPT_FREE,
    "MALLOC_TOP_PAD_": str(1 << 20),
}
_REAP_WAIT_S = 10


@functools.cache
def _python() -> str:
    """Return the path of an interpreter of this Python version.

    Under Triton, `sys.executable` is any python3 on the PATH.
    """
    name = "python{}.{}".format(*sys.version_info)
    if Path(sys.executable).resolve().name == name:
        return sys.executable
    folders = [f"{sys.prefix}/bin", f"{sys.base_prefix}/bin", *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join(folders)) or sys.executable


@contextlib.contextmanager
def _shared_file() -> Iterator[int | None]:
    """Open a file for a channel to map, or give None if the system has or allows no such files."""
    try:
        descriptor = unnamed_file(SHARED_BYTES)
    except (OSError, AttributeError):
        yield None
        return
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _parent_thread(
    parent_end: socket.socket,
    child_end: socket.socket,
    shared_file: int | None,
    descriptors: Sequence[int],
    started: "Future[subprocess.Popen[bytes]]",
) -> None:
    """Start the worker, and wait until it ends.

    This thread must live that long, because the kernel kills a worker when the thread that made it
    ends.
    """
    try:
        with child_end:
            if shared_file is not None:
                descriptors = [*descriptors, shared_file]
            numbers = child_end.fileno(), -1 if shared_file is None else shared_file, os.getpid()
            popen = subprocess.Popen(
                [_python(), "-c", _BOOTSTRAP, *map(str, [*numbers, *sys.path])],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT,
                pass_fds=[child_end.fileno(), *descriptors],
                start_new_session=True,  # so that Ctrl-C does not count as a crash
            )
    except Exception as error:
        started.set_exception(error)
        return
    started.set_result(popen)
    popen.wait()
    with contextlib.suppress(OSError):
        parent_end.shutdown(
            socket.SHUT_RDWR
        )  # a fork of this process may hold the worker's end open


def _kill(popen: "subprocess.Popen[bytes]", end: socket.socket, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a fork must leave its parent's workers alone
        popen.kill()
    end.close()


class Process:
    """A child process that runs `child.main`, with the `channel` to it.

    It ends on `stop`, when this object is collected, or when the parent process ends in any way.
    """

    def __init__(self, descriptors: Sequence[int]) -> None:
        """The worker inherits `descriptors`. Raises OSError if it cannot be started."""
        parent_end, child_end = socket.socketpair()
        with _shared_file() as shared_file:
            self.channel = Channel(parent_end, shared_file)
            started: Future[subprocess.Popen[bytes]] = Future()
            arguments = parent_end, child_end, shared_file, descriptors, started
            self._thread = threading.Thread(
                target=_parent_thread, args=arguments, name="letterbox-worker", daemon=True
            )
            self._thread.start()
            self._popen = started.result()
        self._kill = weakref.finalize(self, _kill, self._popen, parent_end, os.getpid())
        self.pid = self._popen.pid

    @property
    def alive(self) -> bool:
        """Whether the process is running and has not been told to stop."""
        return self._popen.returncode is None and self._kill.alive

    def own_bytes(self) -> int:
        """Return the worker's resident bytes without mapped files, or 0 if they are unknown."""
        try:
            _, resident, shared, *_ = Path(f"/proc/{self.pid}/statm").read_bytes().split()
        except (OSError, ValueError):
            return 0
        return (int(resident) - int(shared)) * mmap.PAGESIZE

    def stop(self) -> str:
        """Kill the worker if it still runs, wait for it, and return its signal or exit status."""
        self._kill()
        self.channel.unmap()  # an exception that someone keeps may keep this object
        self._thread.join(_REAP_WAIT_S)
        status = self._popen.returncode or 0
        if -status in signal.Signals.__members__.values():
            return signal.Signals(-status).name
        return f"exit status {status}"
