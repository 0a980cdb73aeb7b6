"""How much memory the tensors inside a network take, from its graph alone."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

_LARGEST_CONSTANT = 64  # values in a tensor that may be a shape, and that inference needs


def peak_bytes(path: Path, shapes: Mapping[str, Sequence[int]]) -> int:
    """Return the most bytes of tensors that are alive at once, for inputs of these shapes.

    It leaves out the weights, and any tensor whose shape ONNX's own inference cannot tell.
    """
    import onnx

    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    for weight in graph.initializer:
        if math.prod(weight.dims) > _LARGEST_CONSTANT:
            weight.ClearField("raw_data")
    for tensor in graph.input:
        for dim, size in zip(tensor.type.tensor_type.shape.dim, shapes.get(tensor.name, ())):  # noqa: B905
            dim.dim_value = size
    del graph.value_info[:]
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    sizes = {}
    for tensor in (*graph.value_info, *graph.output):
        if (kind := tensor.type.tensor_type).elem_type:
            values = math.prod(max(dim.dim_value, 0) for dim in kind.shape.dim)
            sizes[tensor.name] = (
                values * onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).itemsize
            )
    last_use = {name: index for index, node in enumerate(graph.node) for name in node.input}
    alive = peak = 0
    for index, node in enumerate(graph.node):
        alive += sum(sizes.get(name, 0) for name in node.output)
        peak = max(peak, alive)
        alive -= sum(sizes.get(name, 0) for name in {*node.input} if last_use[name] == index)
    return peak
