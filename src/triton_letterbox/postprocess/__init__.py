"""Turning a detector's output tensors into results in source pixels.

`read` is the entry point. In shapes, N is the batch size, Q the number of queries and K a number of
boxes.
"""

from triton_letterbox.postprocess.formats import (
    FORMATS,
    require_settings,
    wants_gpu_outputs,
    warm_up,
)
from triton_letterbox.postprocess.merge import merged
from triton_letterbox.postprocess.reading import Sources
from triton_letterbox.postprocess.results import nothing_found, read

__all__ = [
    "FORMATS",
    "Sources",
    "merged",
    "nothing_found",
    "read",
    "require_settings",
    "wants_gpu_outputs",
    "warm_up",
]
