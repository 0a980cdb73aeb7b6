"""How much memory the tensors inside a network take, from its graph alone."""

import math
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from triton_letterbox.networks.onnx_file import require

_LARGEST_CONSTANT = 64  # values in a tensor that may be a shape, and that inference needs


class TensorBytes(NamedTuple):
    """The most bytes of a network's tensors that are alive at once, and those of its outputs."""

    peak: int
    outputs: int


def _sort_nodes(graph: Any) -> None:
    """Put each node after those that it reads. Converters to FP16 leave their casts at the end."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {n: {makers[x] for x in node.input if x in makers} for n, node in enumerate(nodes)}
    del graph.node[:]
    graph.node.extend(nodes[index] for index in TopologicalSorter(needs).static_order())


def _with_shapes(path: Path, shapes: Mapping[str, Sequence[int]]) -> Any:
    """Return a file's graph, with the shapes that follow from these of its inputs."""
    onnx = require("onnx")
    model = onnx.load(path, "protobuf", load_external_data=False)
    graph = model.graph
    for weight in graph.initializer:
        if math.prod(weight.dims) > _LARGEST_CONSTANT:
            weight.ClearField("raw_data")
    for tensor in graph.input:
        declared = tensor.type.tensor_type.shape.dim
        for dim, size in zip(declared, shapes.get(tensor.name, ()), strict=False):
            dim.dim_value = size
    del graph.value_info[:]
    _sort_nodes(graph)
    return onnx.shape_inference.infer_shapes(model, data_prop=True).graph


def measure(path: Path, shapes: Mapping[str, Sequence[int]]) -> TensorBytes:
    """Return the memory of a network's tensors, for inputs of these shapes.

    It leaves out the weights, and any tensor whose shape ONNX's own inference cannot tell.
    """
    graph, sizes = _with_shapes(path, shapes), {}
    for tensor in (*graph.value_info, *graph.output):
        if (kind := tensor.type.tensor_type).elem_type:
            dtype = require("onnx").helper.tensor_dtype_to_np_dtype(kind.elem_type)
            values = math.prod(max(dim.dim_value, 0) for dim in kind.shape.dim)
            sizes[tensor.name] = values * dtype.itemsize
    last_use = {name: index for index, node in enumerate(graph.node) for name in node.input}
    # What does not come from the images is a constant, which no batch size multiplies.
    varying, alive, peak = set(shapes), 0, 0
    for index, node in enumerate(graph.node):
        if varying.intersection(node.input):
            varying.update(node.output)
            alive += sum(sizes.get(name, 0) for name in node.output)
            peak = max(peak, alive)
            ended = (name for name in varying.intersection(node.input) if last_use[name] == index)
            alive -= sum(sizes.get(name, 0) for name in ended)
    return TensorBytes(peak, sum(sizes.get(tensor.name, 0) for tensor in graph.output))
