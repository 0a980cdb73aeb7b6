"""Tiny ONNX files whose outputs depend on each image's pixels.

The detectors find three objects in every image. Object N has class N and the box `BOXES[N]`, and
its score is the mean of channel N over the canvas. So a red picture that fills the canvas has one
detection, of the class "red", with a score of 1.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

NAMES = {0: "red", 1: "green", 2: "blue"}
# x1, y1, x2, y2, as fractions of the canvas.
BOXES = np.array([[1, 2, 3, 5], [4, 2, 7, 4], [3, 5, 6, 6]], np.float32) / 8
KEYPOINTS = 2  # the box's top left and bottom right corners, with a confidence of 0.75
ANGLE = 0.5
ROWS = 300  # of an export whose rows are final


class Graph:
    """A graph with an image input. `means` names its channels' means, as float32 [B, 3]."""

    def __init__(
        self, size=(64, 64), batch="batch", dtype=np.float32, layout="nchw", input="images"
    ):
        """`size` is the width and height, each a number or the name of a free dimension."""
        self.nodes, self.weights, self.inputs, self.outputs = [], [], [], []
        self.batch, self.dtype = batch, np.dtype(np.float32 if dtype == np.uint8 else dtype)
        sides = list(size[::-1])
        self.input(input, dtype, [batch, 3, *sides] if layout == "nchw" else [batch, *sides, 3])
        pixels = self.node("Cast", input, to=onnx.TensorProto.FLOAT)
        axes = [2, 3] if layout == "nchw" else [1, 2]
        self.means = self.node("ReduceMean", pixels, axes=axes, keepdims=0)
        if dtype == np.uint8:
            self.means = self.node("Div", self.means, np.float32(255))

    def node(self, operator, *inputs, **attributes):
        """Add a node, whose inputs are names or arrays, and return the name of its output."""
        names = [each if isinstance(each, str) else self.weight(each) for each in inputs]
        output = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def weight(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def linear(self, base, slopes=None):
        """Return the name of `base + means @ slopes`, which is [B, *base.shape]."""
        base = np.asarray(base, np.float32)
        slopes = np.zeros((3, *base.shape)) if slopes is None else slopes
        flat = self.node("MatMul", self.means, np.asarray(slopes, np.float32).reshape(3, -1))
        return self.node("Add", self.node("Reshape", flat, np.array([-1, *base.shape])), base)

    def input(self, name, dtype, shape):
        self.inputs.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))

    def output(self, name, value, dims, dtype=None):
        """Declare `value` as the output `name`, with `dims` after the batch."""
        kind = _element_type(dtype or self.dtype)
        self.nodes.append(helper.make_node("Cast", [value], [name], to=kind))
        self.outputs.append(helper.make_tensor_value_info(name, kind, [self.batch, *dims]))

    def save(self, path, metadata=None, external_data=None):
        """Write the file, with any weights in the file named `external_data`. Return `path`."""
        graph = helper.make_graph(self.nodes, "tiny", self.inputs, self.outputs, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        helper.set_model_props(model, {key: str(value) for key, value in (metadata or {}).items()})
        path.parent.mkdir(parents=True, exist_ok=True)
        external = {"save_as_external_data": True, "location": external_data, "size_threshold": 128}
        onnx.save(model, path, "protobuf", **(external if external_data else {}))
        return path


def _element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def boxes(size=(64, 64)):
    """Return the three objects' corners on a canvas of this width and height."""
    return BOXES * np.tile(size, 2).astype(np.float32)


def _centred(corners):
    return np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])


def ultralytics_metadata(task="detect", size=(64, 64), batch=1, nms=False, dynamic=True, **more):
    """Return metadata with the keys that Ultralytics 8.4 writes."""
    return {
        "author": "Ultralytics",
        "version": "8.4.190",
        "task": task,
        "head": "OBB" if task == "obb" else task.title(),
        "stride": 1 if task == "classify" else 32,
        "batch": batch,
        "imgsz": list(size[::-1]),
        "names": NAMES,
        "args": {"batch": batch, "dynamic": dynamic, "nms": nms},
        "channels": 3,
        "end2end": False,
        **({"kpt_shape": [KEYPOINTS, 3]} if task == "pose" else {}),
        **more,
    }


def _extra_columns(task, corners):
    """Return what follows the scores of each object, as [3, N]."""
    if task == "pose":
        return np.insert(corners, [2, 4], 0.75, axis=1)
    return {"segment": np.eye(1, 32).repeat(3, 0), "obb": np.full((3, 1), ANGLE)}.get(
        task, np.empty((3, 0))
    )


def _zero_beyond(graph, rows, batch):
    """Return `rows` with zeros for every image after the first `batch`, as `nms=True` does."""
    count = graph.node("Gather", graph.node("Shape", rows), np.int64(0))
    is_seen = graph.node("Less", graph.node("Range", np.int64(0), count, np.int64(1)), batch)
    is_seen = graph.node("Reshape", is_seen, np.array([-1, 1, 1]))
    return graph.node("Mul", rows, graph.node("Cast", is_seen, to=onnx.TensorProto.FLOAT))


def yolo(
    path,
    task="detect",
    size=(64, 64),
    batch=1,
    dynamic=True,
    nms=False,
    end2end=False,
    metadata=None,
    external_data=None,
    **input_options,
):
    """Write a file like an Ultralytics export with these arguments, and return `path`.

    A mask fills its box. `metadata` replaces the export's own, so {} gives a file with none.
    """
    sides = ("width", "height") if dynamic else size
    graph = Graph(sides, "batch" if dynamic else batch, **input_options)
    corners, objects = boxes(size), np.arange(3)
    extra = _extra_columns(task, corners)
    if task == "classify":
        graph.output("output0", graph.node("Softmax", graph.linear([0] * 3, 8 * np.eye(3))), [3])
    elif nms or end2end:
        base = np.zeros((ROWS, 6 + extra.shape[1]))
        places = _centred(corners) if task == "obb" else corners
        base[:3] = np.hstack([places, np.zeros((3, 1)), objects[:, None], extra])
        slopes = np.zeros((3, *base.shape))
        slopes[objects, objects, 4] = 1
        rows = graph.linear(base, slopes)
        graph.output("output0", _zero_beyond(graph, rows, batch) if nms else rows, base.shape)
    else:
        anchors = sum((size[0] // stride) * (size[1] // stride) for stride in (8, 16, 32))
        base = np.zeros((7 + extra.shape[1], anchors))
        base[:, :3] = np.hstack([_centred(corners), np.zeros((3, 3)), extra]).T
        slopes = np.zeros((3, *base.shape))
        slopes[objects, 4 + objects, objects] = 1
        dims = [len(base), "anchors" if dynamic else anchors]
        graph.output("output0", graph.linear(base, slopes), dims)
    if task == "segment":
        shape = 32, size[1] // 4, size[0] // 4
        ones = graph.node("Expand", graph.linear(np.ones((1, 1, 1))), np.array([1, *shape]))
        graph.output("output1", ones, shape)
    if metadata is None:
        metadata = ultralytics_metadata(task, size, batch, nms, dynamic, end2end=end2end)
    return graph.save(path, metadata, external_data)


# Where `finder` puts five key points in a box, as fractions of its sides: a tilted face.
FACE = np.array([[0.3, 0.3], [0.7, 0.4], [0.5, 0.55], [0.3, 0.7], [0.6, 0.8]], np.float32)


def finder(path, task="detect", size=(64, 64), face=FACE):
    """Write a detector that really finds things: the box around each channel's bright pixels.

    Channel N gives class N, with a score from 0.5 up that grows with the area on the canvas. A mask
    fills its box, an oriented box is upright, and the key points are those of `face`.
    """
    graph, (width, height) = Graph(size), size
    node = graph.node
    bright = node("Cast", node("Greater", "images", np.float32(0.6)), to=onnx.TensorProto.FLOAT)

    def reach(axis, steps):
        line = node("ReduceMax", bright, axes=[axis], keepdims=0)
        return node("ReduceMax", node("Mul", line, steps.astype(np.float32)), axes=[2])

    across, down = np.arange(1, width + 1), np.arange(1, height + 1)
    left = node("Sub", np.float32(width), reach(2, across[::-1]))
    top = node("Sub", np.float32(height), reach(3, down[::-1]))
    area = node("ReduceMean", node("ReduceMean", bright, axes=[3], keepdims=0), axes=[2])
    score = node("Mul", node("Add", area, node("Sign", area)), np.float32(0.5))
    values = node("Concat", left, top, reach(2, across), reach(3, down), score, axis=2)
    # Every column of a row is linear in those five values.
    eye = np.eye(4, dtype=np.float32)
    points = [(1 - f) * eye[axis] + f * eye[2 + axis] for xy in face for axis, f in enumerate(xy)]
    extra = {"pose": np.transpose(points), "obb": np.zeros((4, 1)), "segment": np.zeros((4, 32))}
    slopes = np.hstack(
        [_centred(eye) if task == "obb" else eye, np.zeros((4, 2)), extra.get(task, eye[:, :0])]
    )
    slopes = np.vstack([slopes, np.eye(1, slopes.shape[1], 4)]).astype(np.float32)
    base = np.zeros((3, slopes.shape[1]), np.float32)
    base[:, 5], base[:, 6:7] = np.arange(3), task == "segment"
    rows = node("Add", node("MatMul", values, slopes), base)
    graph.output(
        "output0", node("Pad", rows, np.array([0, 0, 0, 0, ROWS - 3, 0])), [ROWS, base.shape[1]]
    )
    if task == "segment":
        shape = 32, height // 4, width // 4
        ones = node("Expand", graph.linear(np.ones((1, 1, 1))), np.array([1, *shape]))
        graph.output("output1", ones, shape)
    more = {"kpt_shape": [5, 2]} if task == "pose" else {}
    return graph.save(path, ultralytics_metadata(task, size, end2end=True, **more))


def echo(path, size=(32, 32), **options):
    """Write a file with no metadata, whose outputs are its input and its channels' means."""
    graph = Graph(size, **options)
    graph.output("pixels", "images", [3, *size[::-1]])
    graph.output("means", graph.means, [3])
    return graph.save(path)


def classifier(path, size=(64, 64), output="logits", metadata=None, **options):
    """Write a file with no metadata, whose output [B, 3] is the channels' means."""
    graph = Graph(size, **options)
    graph.output(output, graph.means, [3])
    return graph.save(path, metadata)


def detr(path, size=(64, 64), names=("logits", "pred_boxes"), mask=False, metadata=None, **options):
    """Write a file like a Hugging Face DETR's, with 10 queries and a last class for no object.

    Object N's logit is 20 times the mean of channel N, less 10.
    """
    graph = Graph(size, **{"input": "pixel_values", **options})
    if mask:
        graph.input("pixel_mask", np.int64, [graph.batch, *size[::-1]])
    base, slopes, places = np.full((10, 4), -10.0), np.zeros((3, 10, 4)), np.zeros((10, 4))
    base[:, 3], places[:3] = -3, _centred(BOXES)
    slopes[[0, 1, 2], [0, 1, 2], [0, 1, 2]] = 20
    graph.output(names[0], graph.linear(base, slopes), base.shape)
    graph.output(names[1], graph.linear(places), places.shape)
    return graph.save(path, metadata)
