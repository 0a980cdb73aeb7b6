"""The sessions that an ONNX file gets on a GPU, and the memory that they will take."""

import math

from triton_letterbox.core.settings import MB
from triton_letterbox.networks import batch_sizes, gpu_session, session, tensor_memory
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.role import SECOND
from triton_letterbox.networks.tensor_memory import TensorBytes

# The weights and one image's tensors, in a network so light that one session leaves the GPU idle.
_LIGHT_BYTES = 128 * MB
# These four were fitted to the exports that docs/checks.md lists under "Memory".
_LIBRARY_BYTES = 150 * MB  # the kernels of cuDNN, cuBLAS and ONNX Runtime
_SESSION_BYTES = 80 * MB  # a session's handles and graph
_ARENA_FACTOR = 3  # an arena over the tensors that are alive, with gaps and cuDNN's workspaces
HOST_BYTES = 1500 * MB  # what those libraries keep in an instance's host memory


def per_image(described: Described) -> TensorBytes:
    """Return about the memory that the tensors of one image take inside the network."""
    size = described.spec.size_for(1)
    whole = tensor_memory.measure(described.file.path, session.input_shapes(described, size))
    return TensorBytes(whole.peak // size, whole.outputs // size)


def gpu_sizes(described: Described, most: int) -> tuple[int, ...]:
    """Return the batch size of each session on a GPU, for batches of up to `most` images."""
    spec, each = described.spec, per_image(described).peak
    most = min(most, batch_sizes.MOST_CROPS) if spec.role is SECOND else most
    is_light = described.file.weight_bytes + each <= _LIGHT_BYTES
    runs_in_parts = is_light and gpu_session.may_be_a_graph(described)
    largest = min(-(-most // 2) if runs_in_parts else most, spec.batch or most)
    sizes = spec.sizes or described.settings.detector_batch_sizes
    sizes = sizes or batch_sizes.usual_sizes(largest, each)
    return batch_sizes.with_copies(sizes, most) if runs_in_parts else sizes


def gpu_bytes(described: Described, most: int, is_first: bool = True) -> int:
    """Estimate the GPU memory of one instance's network, for batches of up to `most`.

    Only the network that `is_first` in its process pays for the libraries.
    """
    file, each, sizes = described.file, per_image(described), gpu_sizes(described, most)
    shapes = session.input_shapes(described, 1).items()
    inputs = sum(math.prod(shape) * file.inputs[name].dtype.itemsize for name, shape in shapes)
    return (
        _LIBRARY_BYTES * is_first
        + len(sizes) * (_SESSION_BYTES + file.weight_bytes)
        + sum(sizes) * (inputs + _ARENA_FACTOR * each.peak + 2 * each.outputs)
        + most * each.outputs
    )


def cpu_bytes(described: Described, batch: int) -> int:
    """Estimate the host memory of one instance's network on the CPU, which has one session."""
    return 2 * described.file.weight_bytes + _ARENA_FACTOR * batch * per_image(described).peak
