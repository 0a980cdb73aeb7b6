"""Any batch is cut into calls of the sizes that a network has sessions for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import onnx_models
from triton_letterbox.networks import batch_sizes, footprint
from triton_letterbox.networks.inference import describe

MB = 1 << 20


@given(st.integers(1, 70), st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(1, 40))
def test_every_image_is_in_one_call_of_a_known_size(count, sizes, most):
    calls = batch_sizes.cut(count, tuple(sorted(sizes)), most)
    assert sum(taken for taken, _ in calls) == count
    assert all(size in sizes and 1 <= taken <= min(size, most) for taken, size in calls)


@pytest.mark.parametrize(
    ("count", "sizes"),
    [
        (1, [1]),
        (3, [4]),
        (17, [16, 1]),
        (19, [16, 4]),
        (29, [16, 16]),
        (50, [16, 16, 8, 4, 1, 4, 1]),
    ],
)
def test_little_of_a_call_is_padding(count, sizes):
    assert [size for _, size in batch_sizes.cut(count, (1, 4, 8, 16, 16), 32)] == sizes


@pytest.mark.parametrize(
    ("most", "tensor_bytes", "sizes"),
    [
        (32, 10 * MB, (1, 4, 8, 16, 32)),
        (6, 10 * MB, (1, 4, 6)),
        (1, 10 * MB, (1,)),
        (32, 100 * MB, (1, 4, 8)),
        (32, 5000 * MB, (1,)),
    ],
)
def test_a_heavy_network_gets_smaller_batches(most, tensor_bytes, sizes):
    assert batch_sizes.usual_sizes(most, tensor_bytes) == sizes


@pytest.mark.parametrize(
    ("export", "settings", "sizes"),
    [
        ({}, {}, (1, 4, 8, 16, 16)),
        ({}, {"detector_batch_sizes": "12,2"}, (2, 12, 12)),
        ({}, {"detector_batch_sizes": "32"}, (32,)),
        ({}, {"detector_batch_size": 8}, (1, 4, 8, 8, 8, 8)),
        ({}, {"stride": 32}, (1, 4, 8, 16, 32)),
        ({}, {"width": 4096, "height": 4096}, (1, 4)),
        ({"dynamic": False, "batch": 20}, {}, (20,)),
        ({"dynamic": False}, {}, (1, 1, 1, 1)),
    ],
)
def test_the_sizes_follow_the_file_and_the_settings(tmp_path, export, settings, sizes):
    described = describe(onnx_models.yolo(tmp_path / "model.onnx", **export), settings)
    assert footprint.gpu_sizes(described, 32) == sizes


def test_tensor_memory_is_the_most_that_is_alive_at_once(tmp_path):
    graph = onnx_models.Graph(("width", "height"))
    doubled = graph.node("Concat", "images", "images", axis=1)
    squared = graph.node("Mul", doubled, doubled)  # these two are the peak
    means = graph.node("ReduceMean", graph.node("Relu", squared), axes=[2, 3], keepdims=0)
    graph.output("logits", means, [6])
    chosen = {"preset": "ultralytics", "width": 100, "height": 50, "detector_format": "raw"}
    described = describe(graph.save(tmp_path / "model.onnx"), chosen)
    assert footprint.per_image(described) == (pytest.approx(2 * 6 * 100 * 50 * 4, abs=100), 6 * 4)
