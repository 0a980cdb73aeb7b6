"""Ending an instance whose server has died."""

import os
import subprocess

EXIT_S = 3  # for an instance to exit: they end in turn, and a stopping server has 30 s for all

# $1 is the server's pid, and $2 the instance's. `read` gives a status over 128 when it times out,
# and 1 when the instance has closed the pipe or ended.
_SCRIPT = """
while read -t 1; (( $? > 128 )); do
    kill -0 "$1" || { kill -KILL "$2"; exit; }
done
"""


class Watchdog:
    """A process that kills this one, and so its workers, within a second of its server's end.

    Triton's stub means to exit by itself. But if it sends a log line or a metric to the dead
    server, it waits for the reply for ever, and keeps its GPU memory. It can hold the GIL
    meanwhile, so a thread could not do this job. Nor could PR_SET_PDEATHSIG, which fires when the
    server's thread that loaded the model ends.
    """

    def __init__(self) -> None:
        # Triton starts every Python model through bash, so it is installed.
        self._process = subprocess.Popen(
            ["bash", "-c", _SCRIPT, "letterbox-watchdog", str(os.getppid()), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def stop(self) -> None:
        """End the watchdog's process, and wait for it."""
        with self._process:
            self._process.kill()
