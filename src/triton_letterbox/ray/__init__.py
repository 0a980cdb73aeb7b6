"""Letterboxing, detection and our shard readers for Ray Data.

The names in `__all__` are the public interface. The submodules are internal.
"""

try:
    import ray.data  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"triton_letterbox.ray needs Ray Data ({error}): install the extra `ray`, as in "
        "pip install '.[ray,onnx]' in the project's folder"
    ) from error

from triton_letterbox.ray.actors import Detect, Preprocess
from triton_letterbox.ray.records import read_records
from triton_letterbox.ray.shared_model import share_model

__all__ = ["Detect", "Preprocess", "read_records", "share_model"]
