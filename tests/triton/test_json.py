"""Calling `detect` with curl, through the model `detect_json`."""

import base64
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.served.detectors import add_detect, add_detector, take_calls, with_rectangle
from tests.support.served.harness import command, serving, wait_for
from tests.triton.test_faults import end_the_hang, make_faulty, slow_file
from triton_letterbox.modelspec import stored

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")

BOX = [30, 20, 90, 50]
FILE, _ = with_rectangle((96, 64), BOX, format="PNG")
TEXT = base64.b64encode(FILE).decode()
CANVAS = {"width": 96, "height": 64}
DOG = {"label": 'dög "x"', "class": 2, "score": 0.9, "box": BOX}
RAW = "-H", "Inference-Header-Content-Length: 0"
WAITS = "dynamic_batching { preferred_batch_size: 5 max_queue_delay_microseconds: 20000000 }"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    models = tmp_path_factory.mktemp("json") / "models"
    add_detector(models)
    names = models.with_name("names.json")
    names.write_text(json.dumps(["a", "b", DOG["label"]]))
    add_detect(models, with_json=True, labels=str(names), on_error="mark", **CANVAS)
    add_detect(models, "fives", [("dynamic_batching { }", WAITS)], True, device="cpu", **CANVAS)
    make_faulty(models, None, "fives", detects=True, patience_s=60)  # however slow the host is
    add_detect(models, "raw", with_json=True, detector_format="raw", **CANVAS)
    with serving(models) as triton:
        yield triton, models


def curl(triton, body, path="detect_json/generate", *options):
    """Return the HTTP status and the answer's text."""
    url = f"{triton.address.url('http')}/v2/models/{path}"
    line = ["curl", "-sS", "--noproxy", "*", "-w", "%{http_code}", "--data-binary", "@-", *options]
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    text = subprocess.run([*line, url], input=body, capture_output=True, check=True).stdout.decode()
    return int(text[-3:]), text[:-3]


def result(answer):
    status, text = answer
    assert status == 200, text
    return json.loads(json.loads(text)["result"])


@pytest.mark.parametrize(
    "image",
    [
        TEXT,
        base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        f"data:image/png;base64,{TEXT}",
        base64.urlsafe_b64encode(FILE).decode().rstrip("="),
    ],
    ids=["plain", "lines", "data URL", "URL-safe"],
)
def test_base64_in_any_usual_form(served, image):
    assert result(curl(served[0], {"image": image})) == {"detections": [DOG]}


def test_the_file_itself_is_answered_with_two_lines_of_json(served):
    status, text = curl(served[0], FILE, "detect_json/infer", *RAW)
    first, second = map(json.loads, text.splitlines())
    assert (status, first["model_name"], second) == (200, "detect_json", {"detections": [DOG]})


def test_a_large_file_that_curl_calls_a_form_does_not_crash_the_server(served):
    large, _ = with_rectangle((2400, 1600), [25 * side for side in BOX], format="BMP")
    status, text = curl(served[0], large, "detect_json/infer", *RAW)
    assert (status, len(large) >> 20) == (200, 10)
    assert json.loads(text.splitlines()[1])["detections"][0]["label"] == DOG["label"]


def test_tritons_own_form_of_json(served):
    image = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [TEXT]}
    _, text = curl(served[0], {"inputs": [image], "parameters": {"iou": 1}}, "detect_json/infer")
    (output,) = json.loads(text)["outputs"]
    assert json.loads(output["data"][0]) == {"detections": [DOG, DOG | {"score": 0.8}]}


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({"confidence": 0.95}, 0),
        ({"iou": 1.0, "id": "mine"}, 2),
        ({"iou": 1, "max_detections": 1}, 1),
        ({"classes": "a,b"}, 0),
        ({"parameters": {"classes": DOG["label"], "iou": 1}}, 2),
    ],
)
def test_parameters_are_passed_on(served, keys, count):
    assert len(result(curl(served[0], {"image": TEXT, **keys}))["detections"]) == count


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        ({"image": "photo.jpg"}, "unknown_format: "),
        ({"image": ""}, "empty: "),
        ({"image": TEXT[:120]}, "truncated: "),
        ({"confidence": 50}, "confidence must be a number from 0 to 1"),
        ({"classes": "cat"}, "classes has 'cat'"),
        ({"conf": 0.5}, "unknown key 'conf'"),
        ({"maxDetections": 1}, "unknown key 'maxDetections'"),
    ],
)
def test_a_mistake_gets_400_and_a_reason(served, keys, start):
    status, text = curl(served[0], {"image": TEXT, **keys})
    assert (status, json.loads(text)["error"][: len(start)]) == (400, start)


def test_callers_share_a_call_of_the_detector_but_not_an_error(served):
    triton, models = served
    take_calls(models)
    bodies = [{"image": image} for image in (TEXT, TEXT, "AAAA", TEXT, TEXT)]
    with ThreadPoolExecutor(5) as pool:
        answers = [*pool.map(lambda body: curl(triton, body, "fives_json/generate"), bodies)]
    assert [status for status, _ in answers] == [200, 200, 400, 200, 200]
    assert [call["shape"][0] for call in take_calls(models)] == [4]


def test_a_slow_image_holds_up_no_other_caller(models):
    add_detector(models)
    add_detect(models, edits=[("count: 1", "count: 2")], with_json=True, device="cpu", **CANVAS)
    make_faulty(models, None, "detect", detects=True)
    with serving(models) as triton, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(curl, triton, slow_file(None), "detect_json/infer", *RAW)
        wait_for(lambda: triton.metric("nv_inference_exec_count", model="detect_json"))
        assert len(result(curl(triton, {"image": TEXT}))["detections"]) == 1
        end_the_hang(triton, slow)
    assert slow.result()[0] == 503


def test_raw_outputs_come_with_what_maps_them_back(served):
    answer = result(curl(served[0], {"image": TEXT}, "raw_json/generate"))
    assert np.array(answer.pop("outputs")["output0"])[:4, 5].tolist() == [60, 35, 60, 30]
    assert answer == {"scale": [1, 1], "shift": [0, 0], "source_size": [96, 64]}


def test_the_tools_do_not_take_it_for_a_detect_model(served):
    assert stored.our_models(served[1]) == ["detect", "fives", "raw"]


def test_init_writes_it_and_the_server_is_healthy_and_stops(models):
    add_detector(models)
    assert command("init", models, "--detector=finder", "--width=96", "--height=64").returncode == 0
    with serving(models) as triton:
        assert result(curl(triton, {"image": TEXT})) == {"detections": [DOG | {"label": "2"}]}
        ports = triton.address.http_port, triton.address.metrics_port
        health = command("health", "--http-port", ports[0], "--metrics-port", ports[1])
        assert health.stdout == "healthy: detect\n"
    assert "successfully unloaded 'detect_json'" in triton.log
