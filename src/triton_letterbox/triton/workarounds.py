"""Guards against the ways in which Triton itself delivers wrong tensors as a success."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from triton_letterbox.core.errors import SetupError
from triton_letterbox.modelspec.flags import parent_arguments, values_of
from triton_letterbox.triton import regions

log = logging.getLogger(__name__)

_PINNED_POOL = "--pinned-memory-pool-byte-size"
SAFE_FLAG = f"{_PINNED_POOL}=0"
# The other model is loading, its server is stopping, or it has no room for the call just now.
_TRANSIENT = re.compile(
    "not ready|Server is stopping|Request for unknown model.*(available|ready)"
    f"|Exceeds maximum queue size|Request timeout expired|{regions.CANNOT_GROW}"
)


def is_transient(reason: str) -> bool:
    """Return whether a failed call to another model is worth a retry. Triton drops its code."""
    return bool(_TRANSIENT.search(reason))


def check_numpy(tensor_type: Any) -> None:
    """Refuse a Python backend that was built for numpy 1 and runs on numpy 2."""
    values = np.arange(4, dtype=np.uint8)
    # Only a trip through DLPack shows it: as_numpy() alone hands back the array that it was given.
    seen = tensor_type.from_dlpack("probe", tensor_type("probe", values)).as_numpy()
    if not np.array_equal(seen, values):
        raise SetupError(
            f"this Triton's Python backend silently corrupts tensors with numpy {np.__version__}: "
            "install 'numpy<2', or use Triton 24.11 or later"
        )


def pinned_pool_is_off(arguments: Sequence[str]) -> bool:
    """Return whether a server with this command line has no pool of pinned memory."""
    return values_of(_PINNED_POOL, arguments)[-1:] == ["0"]


def outputs_on_gpu(output_memory: str) -> bool:
    """Return whether an instance on a GPU should hand Triton its outputs as GPU tensors.

    Once Triton's CUDA pool is full, an ensemble's tensor is placed in pinned memory. The backend
    cannot copy a GPU tensor there, only logs that, and the next step reads stale bytes.
    """
    if output_memory == "host":
        return False
    if pinned_pool_is_off(parent_arguments()):
        return True
    if output_memory == "gpu":
        log.warning(
            "output_memory=gpu: unless the server runs with %s, an ensemble gets wrong pixels "
            "whenever the CUDA memory pool is full",
            SAFE_FLAG,
        )
        return True
    log.warning(
        "outputs go through host memory, which is slower. GPU outputs are safe only without "
        "Triton's pinned memory pool: start the server with %s",
        SAFE_FLAG,
    )
    return False
