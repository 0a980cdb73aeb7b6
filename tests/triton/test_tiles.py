"""The model `detect` with tiles, beside other requests, in a real server."""

import queue

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from letterbox_client import Client
from tests.support import encode, half, jpeg, noise, onnx_models
from tests.support.scenes import BOXES, SIZE, stored_as, with_objects
from tests.support.served.detectors import add_detect, add_detector, take_calls
from tests.support.served.harness import rows, serving, wait_for
from triton_letterbox.modelspec import repository, templates
from triton_letterbox.networks.inference import describe

SMALL, LARGE = jpeg(30, 30), encode(noise(1024, 1024))  # of 1 and 1,024 tiles
IN_PAIRS = "dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 20000000 }"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """`detect` has ONNX files, and `pairs` calls another model for two requests at a time."""
    models = tmp_path_factory.mktemp("tiles") / "models"
    chosen = {"tile_size": 64, "tile_overlap": 0.4, "tile_whole": False, "max_tiles": 40}
    chosen["second_model"] = onnx_models.yolo(models.parent / "second.onnx", "classify", (32, 32))
    described = describe(onnx_models.finder(models.parent / "finder.onnx"), chosen)
    config = repository.write_onnx(models, described, "detect") / "config.pbtxt"
    text = templates.without_queue_limit(config.read_text())
    config.write_text(text.replace(f"count: {templates.ONNX_INSTANCES}", "count: 1"))
    add_detector(models, batch=2)
    small = {"width": 32, "height": 32, "tile_size": 32, "tile_overlap": 0, "tile_whole": False}
    add_detect(models, "pairs", [("dynamic_batching { }", IN_PAIRS)], **small)
    with serving(models, "--exit-timeout-secs=2") as triton:
        yield triton, models


def start(triton, answers, name, file):
    tensor = tritonclient.grpc.InferInput("image_bytes", [1, len(file)], "UINT8")
    tensor.set_data_from_numpy(rows([file]))
    with triton.client() as client:
        return client.async_infer(
            "pairs", [tensor], lambda result, error: answers.put((name, error or result))
        )


def test_each_object_comes_back_once_with_its_second_label(served, scheme):
    triton, _ = served
    files = [encode(stored_as(with_objects(), n), "PNG", n) for n in range(1, 9)]
    before = [triton.metric("views_total", model="detect", kind=kind) for kind in ("tile", "crop")]
    with Client(triton.address.url(scheme)) as client:
        found = client.detect([*files, half(jpeg(900, 900)), b""])
    assert [error and error.code for error in found.errors] == [None] * 8 + ["too_large", "empty"]
    for index in range(8):
        np.testing.assert_array_equal(found.boxes[index][found.classes[index].argsort()], BOXES)
        assert found.second_labels[index] == found.labels[index]
    for kind, count, earlier in zip(("tile", "crop"), (8 * 20, 8 * 3), before, strict=True):
        wait_for(lambda: triton.metric("views_total", model="detect", kind=kind) == earlier + count)  # noqa: B023
    assert triton.metric("held_pictures_total", model="detect") >= 8
    for stage in "detector", "merge", "second_model":
        assert triton.metric("stage_seconds_total", model="detect", stage=stage) > 0


def test_too_many_tiles_fail_a_request_that_does_not_mark_errors(served):
    triton, _ = served
    with pytest.raises(InferenceServerException, match=r"too_large: 900 x 900 needs 529 tiles"):
        triton.call([jpeg(900, 900)], model="detect")
    answer = triton.call([encode(noise(*SIZE) // 2)], model="detect", confidence="0.9")
    assert answer.as_numpy("count").tolist() == [[0]]


def test_a_small_request_is_answered_before_the_large_one_of_its_batch(served):
    (triton, models), answers = served, queue.SimpleQueue()
    take_calls(models)
    start(triton, answers, "large", LARGE)
    start(triton, answers, "small", SMALL)
    (first, small), (last, large) = answers.get(timeout=120), answers.get(timeout=120)
    assert (first, last) == ("small", "large")
    assert (small.as_numpy("count").item(), large.as_numpy("count").item()) == (1, 300)
    sizes = [call["shape"][0] for call in take_calls(models)]
    assert (sum(sizes), max(sizes)) == (1025, 2)


def test_the_tiles_of_a_cancelled_request_are_skipped(served):
    (triton, models), answers = served, queue.SimpleQueue()
    take_calls(models)
    call = start(triton, answers, "large", LARGE)
    start(triton, answers, "small", SMALL)
    assert answers.get(timeout=120)[0] == "small"
    call.cancel()
    wait_for(lambda: triton.metric("errors_total", model="pairs", code="cancelled") == 1)
    assert sum(call["shape"][0] for call in take_calls(models)) < 1025


def test_a_detector_that_fails_on_a_tile_fails_its_request_and_the_next_is_served(served):
    (triton, _), flat = served, encode(np.zeros((64, 64, 3), np.uint8))
    cancelled = triton.metric("errors_total", model="pairs", code="cancelled")
    with pytest.raises(InferenceServerException, match="'finder' failed: an image without"):
        triton.call([SMALL, flat], model="pairs")
    assert triton.call([SMALL] * 2, model="pairs").as_numpy("count").tolist() == [[1], [1]]
    assert triton.metric("errors_total", model="pairs", code="cancelled") == cancelled
