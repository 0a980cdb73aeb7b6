"""The kernel gives exactly what NumPy does."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.postprocess.outputs import GRID, read_images, same_sources
from triton_letterbox.gpu import cuda
from triton_letterbox.postprocess import sifting

EACH = [{}, {"confidence": 0}, {"confidence": 0.5, "classes": [1, 4]}, {"iou": 0.1}]
EXTRAS = {"yolo": 0, "yolov5": 0, "yolox": 0, "yolo_segment": 3, "yolo_pose": 6, "yolo_obb": 1}


def crowded(format, dtype, seed=0):
    """Random outputs for the images of EACH, with many ties and values that are not finite."""
    random, shape = np.random.default_rng(seed), (len(EACH), len(GRID))
    boxes = random.uniform(-1, 2, (*shape, 4)) * (1 if format == "yolox" else 40)
    scores = random.integers(0, 9, (*shape, 6)) / 8 * random.choice([1, 1, 0.3, 1e-6], (*shape, 1))
    tensor = np.dstack([boxes, scores, random.uniform(0, 1, (*shape, EXTRAS[format]))])
    for odd in np.nan, -np.nan, np.inf, -np.inf, -0.0, -0.004:
        tensor[random.random(tensor.shape) < 0.004] = odd
    if format not in ("yolov5", "yolox"):
        tensor = tensor.transpose(0, 2, 1)
    outputs = {"output0": tensor.astype(dtype, order="C")}
    if format == "yolo_segment":
        outputs["output1"] = random.normal(size=(len(EACH), 3, 32, 64)).astype(dtype)
    return outputs


def plain(results):
    """Results in a form that `==` compares."""
    return [
        [field.rle if name == "masks" else np.asarray(field).tolist() for name, field in fields]
        for fields in ([(n, v) for n, v in r._asdict().items() if v is not None] for r in results)
    ]


def results(xp, format, outputs):
    return plain(read_images(xp, format, outputs, each=EACH, max_detections=700))


@pytest.mark.parametrize("format", EXTRAS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_gpu_gives_what_numpy_does_after_few_waits(cupy, waits, format, dtype):
    outputs = crowded(format, dtype)
    expected = results(np, format, outputs)
    assert all(len(scores) > 10 for _, scores, *_ in expected)
    assert results(cupy, format, outputs) == expected
    assert len(waits) == 1 + 2 * (format == "yolo_segment")


def test_a_list_that_overflows_is_made_again(cupy, waits, monkeypatch):
    monkeypatch.setattr(sifting, "_ROWS_PER_IMAGE", 1)
    monkeypatch.setattr(sifting, "_FEWEST_ROWS", 1)
    outputs = crowded("yolo_pose", np.float16)
    assert results(cupy, "yolo_pose", outputs) == results(np, "yolo_pose", outputs)
    assert len(waits) == 2


def test_every_half_is_widened_exactly(cupy):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = halves[np.isfinite(halves)]
    tensor = np.zeros((1, 5 + len(finite), 21), np.float16)  # the anchors of 32 x 32
    tensor[0, :4], tensor[0, 4, 0], tensor[0, 5:, 0] = 16, 0.5, finite
    shape = len(finite) // 2, 2
    outputs, options = {"output0": tensor}, {"canvas": (32, 32), "keypoint_shape": shape}
    for sign in 1, -1:  # key points are clipped at 0, so each sign is looked at in turn
        sources = same_sources(1, (0, 0), (sign, sign), (70_000, 70_000))
        (found,) = read_images(cupy, "yolo_pose", outputs, sources=sources, **options)
        assert np.array_equal(found.keypoints.ravel(), np.maximum(sign * np.float32(finite), 0))


def test_a_tensor_of_doubles_is_read_too(cupy):
    outputs = crowded("yolo", np.float64)
    assert results(cupy, "yolo", outputs) == results(np, "yolo", outputs)


@pytest.mark.parametrize("format", ["yolo", "yolo_segment"])
def test_threads_read_at_once_on_their_own_streams(cupy, format):
    gpu, batches = cuda.Gpu(0), [crowded(format, np.float16, seed) for seed in range(8)]

    def on_the_gpu(outputs):
        with gpu.selected():
            stream = cupy.cuda.Stream(non_blocking=True)
            with stream if stream.ptr else contextlib.nullcontext():  # the emulation has only one
                return results(cupy, format, outputs)

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(on_the_gpu, batches)] == [results(np, format, each) for each in batches]
