"""Encoded images in, detector-ready tensors out.

The names in `__all__` are the public interface. The submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from triton_letterbox.core.batch import Batch
from triton_letterbox.core.errors import ImageError

if TYPE_CHECKING:
    from triton_letterbox.pipeline.detector import Detector
    from triton_letterbox.pipeline.letterbox import Letterbox
    from triton_letterbox.pipeline.pictures import Pictures

__all__ = ["Batch", "Detector", "ImageError", "Letterbox", "Pictures"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the client can share Batch without loading any codec.
    if name in ("Detector", "Letterbox", "Pictures"):
        return getattr(importlib.import_module(f"{__name__}.pipeline.{name.lower()}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
