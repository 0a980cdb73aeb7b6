"""The sessions that an ONNX file gets on a GPU, and the memory that they will take."""

import math

from triton_letterbox.core.settings import MB
from triton_letterbox.networks import batch_sizes, gpu_session, session, tensor_memory
from triton_letterbox.networks.inference import Described

# One image leaves most of a GPU idle, so copies of a network that takes only one run side by side.
_COPIES_FOR_ONE_IMAGE = 4
_LIGHT_BYTES = 256 * MB  # the weights and tensors of a network that is worth those copies
# These three were fitted to what NVML showed for the exports in docs/checks.md.
_LIBRARY_BYTES = 150 * MB  # the kernels of cuDNN, cuBLAS and ONNX Runtime
_SESSION_BYTES = 80 * MB  # a session's handles and graph
_ARENA_FACTOR = 3.5  # an arena over the tensors that are alive, with outputs and cuDNN's workspaces
HOST_BYTES = 1000 * MB  # what those libraries keep in an instance's host memory


def tensor_bytes(described: Described) -> int:
    """Return about the most memory that the tensors of one image take inside the network."""
    size = described.spec.size_for(1)
    shapes = session.input_shapes(described, size)
    return tensor_memory.peak_bytes(described.file.path, shapes) // size


def gpu_sizes(described: Described, most: int) -> list[tuple[int, ...]]:
    """Return the batch sizes of each copy of the network on a GPU, for batches of up to `most`."""
    file, spec, each = described.file, described.spec, tensor_bytes(described)
    sizes = spec.sizes or described.settings.detector_batch_sizes
    sizes = sizes or batch_sizes.usual_sizes(min(most, spec.batch or most), each)
    is_light = file.weight_bytes + each <= _LIGHT_BYTES and gpu_session.may_be_a_graph(file)
    return [sizes] * (_COPIES_FOR_ONE_IMAGE if is_light and sizes == (1,) and most > 1 else 1)


def gpu_bytes(described: Described, most: int) -> int:
    """Estimate the GPU memory of one instance's network, for batches of up to `most`."""
    file, each, total = described.file, tensor_bytes(described), _LIBRARY_BYTES
    for sizes in gpu_sizes(described, most):
        shapes = session.input_shapes(described, sizes[-1]).items()
        total += sum(math.prod(shape) * file.inputs[name].dtype.itemsize for name, shape in shapes)
        total += len(sizes) * (_SESSION_BYTES + file.weight_bytes)
        total += round(_ARENA_FACTOR * sum(sizes) * each)
    return total


def cpu_bytes(described: Described, batch: int) -> int:
    """Estimate the host memory of one instance's network on the CPU, which has one session."""
    return 2 * described.file.weight_bytes + round(_ARENA_FACTOR * batch * tensor_bytes(described))
