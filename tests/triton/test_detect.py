"""From a file to boxes, through the model `detect` and a detector of our own."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
from PIL import Image
from tritonclient.utils import InferenceServerException

from letterbox_client import Client, ServerError
from tests.support import HAS_GPU, emulation, encode, half, jpeg
from tests.support.served.detectors import (
    FP32,
    INT64,
    add_detect,
    add_detector,
    take_calls,
    with_rectangle,
)
from tests.support.served.harness import command, rows, serving
from tests.triton.test_faults import (
    KINDS,
    end_the_hang,
    make_faulty,
    placed,
    send_in_order,
    slow_file,
)
from triton_letterbox import Letterbox
from triton_letterbox.core.presets import PRESETS

WAITS_FOR_NINE = (
    "dynamic_batching { }",
    "dynamic_batching { preferred_batch_size: 9 max_queue_delay_microseconds: 20000000 }",
)
CANVAS = {"width": 320, "height": 256}
BOX = [350, 180, 601, 423]
FILE, _ = with_rectangle((1001, 603), BOX)
CUT = half(jpeg()) + b"\xff\xd9"  # its header is good, so it fails only in a decoder
BY_CANVAS = [[2, 3, 512, 256], [3, 3, 256, 640], [2, 3, 448, 640]]
IMAGES = {"images": (FP32, [3, 256, 320])}
# Name: the detector's settings, and the format.
FAMILIES = {
    "end_to_end": ({"form": "end_to_end", "batch": 3}, "yolo"),
    "static": ({"batch": 0, "inputs": {"data": ("TYPE_FP16", [3, 256, 320])}}, "yolo"),
    "detr": (
        {
            "form": "detr",
            "inputs": {"pixel_values": IMAGES["images"], "pixel_mask": (INT64, [-1, -1])},
        },
        "detr",
    ),
    "rtdetr": (
        {"form": "rtdetr", "inputs": IMAGES | {"orig_target_sizes": (INT64, [2])}},
        "rtdetr",
    ),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    models = tmp_path_factory.mktemp("detect") / "models"
    add_detector(models)
    add_detect(models, **CANVAS, max_detections=5)
    add_detect(models, "raw", **CANVAS, detector_format="raw")
    add_detect(models, "misread", **CANVAS, detector_format="detr")
    add_detect(models, "orphan", detector="absent")
    assert (
        command("init", models, "--detector=finder", "--ensemble", "--height=256").returncode == 0
    )
    with serving(models) as triton:
        yield triton, models


def infer(triton, model, files, outputs=(), **parameters):
    array = rows(files)
    tensor = tritonclient.grpc.InferInput("image_bytes", array.shape, "UINT8")
    tensor.set_data_from_numpy(array)
    requested = [tritonclient.grpc.InferRequestedOutput(name) for name in outputs] or None
    with triton.client() as client:
        result = client.infer(model, [tensor], outputs=requested, parameters=parameters or None)
    return {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}


def assert_box(box, expected, scale):
    """Within one canvas pixel."""
    assert (np.abs(np.subtract(box, expected)) * np.resize(scale, 4)).max() <= 1, (box, expected)


def test_a_rectangle_comes_back_for_every_preset_and_orientation(models):
    add_detector(models)
    for preset in PRESETS:
        add_detect(models, preset, preset=preset, **CANVAS)
    cases = [((1001, 603), BOX), ((203, 270), [61, 90, 140, 171])]
    with serving(models) as triton:
        for preset, rules in PRESETS.items():
            files, expected = [], []
            for size, box in cases:
                for orientation in range(1, 9):
                    for format in "JPEG", "PNG":
                        file, stored = with_rectangle(size, box, orientation, format)
                        files.append(file)
                        expected.append(box if rules.exif else stored)
            with Client(triton.address.url("grpc"), model=preset) as client:
                found = client.detect(files)
            with Letterbox(device="cpu", preset=preset, **CANVAS) as letterbox:
                scales = letterbox(files).scale
            for (box,), wanted, scale in zip(found.boxes, expected, scales, strict=True):
                assert_box(box, wanted, scale)


def test_the_client_returns_each_images_own_boxes(served, scheme):
    with Client(served[0].address.url(scheme)) as client:
        found, nothing = client.detect([FILE, b"", CUT]), client.detect([])
    assert [error and error.code for error in found.errors] == [None, "empty", "truncated"]
    assert [boxes.shape for boxes in found.boxes] == [(1, 4), (0, 4), (0, 4)]
    assert_box(found.boxes[0][0], BOX, 0.32)
    assert (found.scores[0].tolist(), found.classes[0].tolist()) == ([np.float32(0.9)], [2])
    assert len(nothing) == 0


@pytest.mark.parametrize("kind", [pytest.param(None, id="cpu"), *emulation.EMULATED_AND_REAL])
@pytest.mark.parametrize(
    ("settings", "shapes"),
    [
        ({}, [[7, 3, 512, 640]]),
        ({"stride": 64}, BY_CANVAS),
        ({"stride": 64, "gpu_memory_mb": 42}, BY_CANVAS),
    ],
    ids=["one canvas", "stride", "in slices"],
)
def test_one_call_for_each_canvas_and_no_bad_image_in_it(models, kind, settings, shapes):
    add_detector(models)
    add_detect(models, edits=[WAITS_FOR_NINE], height=512, **placed(kind), **settings)
    make_faulty(models, kind, "detect", detects=True, patience_s=60)  # however slow the host is
    sizes = [(900, 300), (300, 700), (900, 310), (640, 400), (300, 690), (900, 320), (640, 410)]
    boxes = [[40 + 20 * n, 50, 250, 150 + 20 * n] for n in range(7)]
    good = [with_rectangle(size, box)[0] for size, box in zip(sizes, boxes, strict=True)]
    requests = [[b"", good[0]], [good[1]], [good[2]], [CUT, good[3], good[6]], [good[4]], [good[5]]]
    with serving(models) as triton, ThreadPoolExecutor(8) as pool:
        answers = [
            *pool.map(lambda files: infer(triton, "detect", files, on_error="mark"), requests)
        ]
    for files, answer in zip(requests, answers, strict=True):
        assert answer["count"][:, 0].tolist() == [file in good for file in files]
        assert (answer["status"][:, 0] == 0).tolist() == [file in good for file in files]
        for file, found in zip(files, answer["boxes"], strict=True):
            if file in good:
                assert_box(found[0], boxes[good.index(file)], 1)
            assert not found[file in good :].any()
    calls = take_calls(models)
    assert sorted(call["shape"] for call in calls) == sorted(shapes)
    assert {call["on_gpu"] for call in calls} == {kind == "real" and len(settings) < 2}


@KINDS
@pytest.mark.parametrize("gpu_memory_mb", [2048, 32], ids=["whole", "in slices"])
def test_a_slow_image_does_not_hold_up_the_boxes_of_other_requests(models, kind, gpu_memory_mb):
    add_detector(models)
    waits = WAITS_FOR_NINE[0], WAITS_FOR_NINE[1].replace("size: 9", "size: 6")
    add_detect(models, edits=[waits], gpu_memory_mb=gpu_memory_mb, **placed(kind))
    make_faulty(models, kind, "detect", detects=True)
    boxes = [[40 + 20 * n, 50, 250, 150 + 20 * n] for n in range(4)]
    good = [with_rectangle((640, 480), box)[0] for box in boxes]
    # The third request's good image is rendered early, and must outlast the others' calls.
    requests = [[CUT, good[0]], [good[1]], [good[2], slow_file(kind)], [good[3]]]
    with serving(models) as triton, ThreadPoolExecutor(4) as pool:
        send = functools.partial(infer, triton, "detect", on_error="mark")
        calls = send_in_order(
            triton, pool, "detect", (functools.partial(send, r) for r in requests)
        )
        for index in (0, 1, 3):
            assert_box(calls[index].result()["boxes"][-1, 0], boxes[index], 1)
        end_the_hang(triton, calls[2])
        answer = calls[2].result()
    assert (answer["count"].tolist(), answer["status"].tolist()) == ([[1], [0]], [[0], [8]])
    assert_box(answer["boxes"][0, 0], boxes[2], 1)
    assert sum(call["shape"][0] for call in take_calls(models)) == len(good)


def test_a_batch_larger_than_the_cuda_pool_needs_no_server_flag(models):
    add_detector(models)
    add_detect(models)
    boxes = [[10 + 9 * n, 50, 400, 100 + 9 * n] for n in range(32)]
    with serving(models, safe=False) as triton:
        answer = infer(triton, "detect", [with_rectangle((640, 480), box)[0] for box in boxes])
    for found, box in zip(answer["boxes"], boxes, strict=True):
        assert_box(found[0], box, 1)
    assert [call["on_gpu"] for call in take_calls(models)] == [HAS_GPU]


def test_the_other_families_and_their_inputs(models):
    for name, (detector, format) in FAMILIES.items():
        add_detector(models, f"{name}_finder", **detector)
        canvas = CANVAS if name == "end_to_end" else {}  # the others' inputs give it
        canvas = {"anchor": "top_left"} if name == "detr" else canvas
        add_detect(models, name, detector=f"{name}_finder", detector_format=format, **canvas)
    with serving(models) as triton:
        for name in FAMILIES:
            answer = infer(triton, name, [FILE] * 4)
            assert answer["count"].tolist() == [[1]] * 4
            assert answer["classes"][:, 0].tolist() == [2] * 4
            np.testing.assert_allclose(answer["scores"][:, 0], 0.9, 1e-5)
            assert_box(answer["boxes"][3, 0], BOX, 0.32)
    calls = {name: take_calls(models, f"{name}_finder") for name in FAMILIES}
    counts = {name: [call["shape"][0] for call in each] for name, each in calls.items()}
    assert counts == {"end_to_end": [3, 1], "static": [1] * 4, "detr": [4], "rtdetr": [4]}
    assert calls["detr"][0]["mask"] == [[0, 0, 320, 193]] * 4


def test_raw_and_the_ensemble_return_the_detectors_own_outputs(served):
    triton, _ = served
    raw = infer(triton, "raw", [b"", FILE], on_error="mark")
    assert raw.keys() == {"output0", "shift", "scale", "source_size", "status", "info"}
    assert not raw["output0"][0].any()
    assert infer(triton, "raw", [b""], on_error="mark")["output0"].shape == (1, 8, 0)
    ensemble = infer(triton, "ensemble", [FILE])
    assert ensemble.keys() == {"output0", "shift", "scale", "source_size"}
    for answer in raw, ensemble:
        output, shift, scale = (answer[name][-1] for name in ("output0", "shift", "scale"))
        centre, size = output[:4, 5].reshape(2, 2)
        corners = (np.stack([centre - size / 2, centre + size / 2]) - shift) / scale
        assert_box(corners.ravel(), BOX, scale)


def test_raw_adds_the_batch_dimension_that_an_output_lacks(models):
    add_detector(models, form="unbatched", batch=0, inputs=IMAGES)
    add_detect(models, preset="scrfd", detector_format="raw")
    with serving(models) as triton:
        answer = infer(triton, "detect", [FILE, b"", FILE], on_error="mark")
    assert answer["corners"].shape == (3, 2, 2)
    assert not answer["corners"][1].any()
    assert_box((answer["corners"][2] / answer["scale"][2]).ravel(), BOX, 0.32)


def test_a_batch_too_large_for_an_undeclared_detector_names_the_setting(models):
    add_detector(models, batch=0, inputs=IMAGES)
    add_detect(models)
    with serving(models, "--model-control-mode=explicit", "--load-model=*") as triton:
        (models / "finder/config.pbtxt").unlink()
        with triton.client() as client:
            client.unload_model("detect")
            client.load_model("detect")
        assert infer(triton, "detect", [FILE])["count"].tolist() == [[1]]
        with pytest.raises(InferenceServerException, match="2 images at once, set detector_batch"):
            infer(triton, "detect", [FILE, FILE])


def test_the_detector_is_not_called_without_need(served):
    triton, models = served
    take_calls(models)
    assert infer(triton, "detect", [FILE], ["status"])["status"].tolist() == [[0]]
    assert infer(triton, "detect", [CUT], on_error="mark")["count"].tolist() == [[0]]
    with pytest.raises(InferenceServerException, match="image 0: empty"):
        infer(triton, "detect", [b"\0"])
    assert take_calls(models) == []
    assert infer(triton, "detect", [FILE])["boxes"].shape == (1, 5, 4)
    assert [call["on_gpu"] for call in take_calls(models)] == [HAS_GPU]


@pytest.mark.parametrize(
    ("model", "file", "reason"),
    [
        (
            "detect",
            encode(np.full((256, 320), 9, np.uint8)),
            "'finder' failed: .*without a picture",
        ),
        ("misread", FILE, "'finder': format detr expects .* this looks like yolo"),
        ("orphan", FILE, "the detector 'absent' failed"),
    ],
    ids=["detector's error", "wrong format", "no detector"],
)
def test_a_failing_detector_is_named_and_the_next_request_works(served, model, file, reason):
    url = served[0].address.url("grpc")
    with Client(url, model=model, retries=0) as client, pytest.raises(ServerError, match=reason):
        client.detect([file])
    with Client(url) as client:
        assert len(client.detect([FILE]).boxes[0]) == 1


def test_a_failing_detector_leaves_the_results_of_an_earlier_run(served, tmp_path):
    (tmp_path / "a.jpg").write_bytes(FILE)
    (tmp_path / "results.jsonl").write_text("earlier")
    url = served[0].address.url("grpc")
    done = command("run", "a.jpg", "--out=.", "--model=orphan", "--url", url, cwd=tmp_path)
    assert "the detector 'absent' failed" in done.stderr
    assert (tmp_path / "results.jsonl").read_text() == "earlier"


def test_run_draws_the_boxes_on_the_upright_picture(tmp_path, models):
    add_detector(models)
    assert command("init", models, "--detector=finder", "--confidence=0.95").returncode == 0
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jpg").write_bytes(with_rectangle((1001, 603), BOX, 6)[0])
    (tmp_path / "in/b.jpg").write_bytes(CUT)
    (tmp_path / "names.txt").write_bytes("\ufeffcat\r\ndog\r\nlawn é\r\n".encode())
    options = ["--model=detect", "--model-repository", models, "--labels=names.txt"]
    done = command("run", "in", "--out=out", *options, "--confidence=0.5", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    good, bad = map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines())
    assert (good["classes"], good["labels"], bad["error"]["code"]) == ([2], ["lawn é"], "truncated")
    assert_box(good["boxes"][0], BOX, 0.64)
    drawn = np.asarray(Image.open(tmp_path / "out" / good["preview"]))
    assert drawn.shape == (603, 1001, 3)
    rows, columns = np.nonzero(drawn[BOX[1] + 10 :, :, 2] > 40)  # only the outline has any blue
    assert abs(columns.min() - BOX[0]) < 9 > abs(columns.max() - BOX[2])
    assert abs(rows.max() + BOX[1] + 10 - BOX[3]) < 9
