"""Checking that a GPU can be used, without keeping a CUDA context in this process."""

import time

from triton_letterbox.core.errors import SetupError
from triton_letterbox.runtime.workers.process import Process

_GPU_CLASS = "triton_letterbox.gpu.cuda:Gpu"
_TIMEOUT_S = 120
_TICK_S = 0.1
_ADVICE = "check nvidia-smi"


def require_usable(index: int) -> None:
    """Open GPU `index` in a child process, and raise that process's SetupError if it cannot.

    Opening a GPU makes a CUDA context, which holds GPU memory until its process ends. The child
    has ended when this function returns, so a launcher takes no memory from its server.
    """
    deadline = time.monotonic() + _TIMEOUT_S

    def check_deadline() -> None:
        if time.monotonic() > deadline:
            raise SetupError(f"GPU {index} did not open in {_TIMEOUT_S} s: {_ADVICE}")

    child = Process(descriptors=())
    try:
        child.channel.tick_every(_TICK_S)
        # A worker builds the class that its first message names, and replies with any error.
        child.channel.send((_GPU_CLASS, (index,)), check_deadline)
        reason = child.channel.receive(check_deadline)
    except (EOFError, OSError):
        reason = f"the process that opens GPU {index} ended with {child.stop()}: {_ADVICE}"
    finally:
        child.stop()
    if reason is not None:
        raise SetupError(reason)
