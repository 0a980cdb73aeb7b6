"""`confidence`, `iou`, `max_detections` and `classes` as request parameters."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from letterbox_client import Client, ServerError
from tests.support.served.detectors import add_detect, add_detector, take_calls, with_rectangle
from tests.support.served.harness import add_model, command, serving
from tests.triton.test_faults import make_faulty

FILE, _ = with_rectangle((160, 120), [30, 20, 90, 100])
CANVAS = {"width": 96, "height": 64}
WAITS = "dynamic_batching { preferred_batch_size: 7 max_queue_delay_microseconds: 20000000 }"
# The first release knew only two values of `on_error`.
AS_RELEASED = """
from triton_letterbox.triton import parameters
parameters.MARK_AND_SELECT, parameters.PER_REQUEST = None, ()
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The finder sees class 2 twice in the same place, with scores of 0.9 and 0.8."""
    models = tmp_path_factory.mktemp("parameters") / "models"
    add_detector(models)
    add_detect(models, **CANVAS, max_detections=5)
    add_detect(models, "sevens", [("dynamic_batching { }", WAITS)], device="cpu", **CANVAS)
    make_faulty(models, None, "sevens", detects=True, patience_s=60)  # however slow the host is
    add_detect(models, "released", **CANVAS)
    with (models / "released/1/model.py").open("a") as program:
        program.write(AS_RELEASED)
    add_detector(models, "final_finder", "end_to_end")
    add_detect(models, "final", detector="final_finder", **CANVAS)
    add_model(models, "alone", **CANVAS)
    options = "--detector=finder", "--ensemble", "--width=96", "--height=64"
    assert command("init", models, *options).returncode == 0
    with serving(models) as triton:
        yield triton, models


def scores_in(result):
    return result.as_numpy("scores")[0, : result.as_numpy("count")[0, 0]].astype(float).round(3)


def test_requests_with_other_values_share_a_call_and_a_bad_one_fails_alone(served):
    triton, models = served
    cases = [
        ({}, [0.9]),
        ({"iou": 1}, [0.9, 0.8]),
        ({"iou": "1", "confidence": 0.85}, [0.9]),
        ({"iou": 1.0, "max_detections": 1}, [0.9]),
        ({"classes": "0,1"}, []),
        ({"classes": 2, "iou": 1}, [0.9, 0.8]),
    ]
    take_calls(models)
    with ThreadPoolExecutor(7) as pool:
        bad, *calls = (
            pool.submit(triton.call, [FILE], model="sevens", **parameters)
            for parameters, _ in [({"confidence": 25}, None), *cases]
        )
    assert [scores_in(call.result()).tolist() for call in calls] == [each for _, each in cases]
    assert "confidence must be a number from 0 to 1, not 25" in str(bad.exception())
    assert [call["shape"][0] for call in take_calls(models)] == [6]


@pytest.mark.parametrize(
    ("model", "parameters", "reason"),
    [
        ("detect", {"max_detections": 6}, "at most the model's own, 5, not 6"),
        ("detect", {"max_detections": 1.5}, "max_detections must be a whole number"),
        ("detect", {"iou": True}, "iou must be a number from 0 to 1, not True"),
        ("detect", {"classes": "dog"}, "the classes have no names"),
        ("final", {"iou": 0.5}, "iou cannot apply: this detector's results are final"),
        ("alone", {"confidence": 0.5}, "confidence cannot apply: the model 'alone' returns no"),
    ],
)
def test_a_refusal_is_the_clients_fault(served, scheme, model, parameters, reason):
    with pytest.raises(InferenceServerException, match=reason) as caught:
        served[0].call([FILE], scheme, model, **parameters)
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_an_ensemble_may_mean_them_for_a_later_step(served):
    result = served[0].call([FILE], model="ensemble", confidence=0.5)
    assert result.as_numpy("source_size").tolist() == [[160, 120]]


def test_the_clients_keywords(served, scheme):
    with Client(served[0].address.url(scheme)) as client:
        both = client.detect([FILE, b""], iou=1, classes=np.array([2]))
        ((_, none),) = client.detect_stream([FILE], confidence=0.95)
        assert both.labels == [["2", "2"], []]
        assert [error and error.code for error in both.errors] == [None, "empty"]
        assert (none.labels, client.detect([FILE]).labels) == ([[]], [["2"]])
        with pytest.raises(ValueError, match="confidence must be"):
            client.detect_stream([FILE], confidence=2)


def test_a_released_server_cannot_ignore_the_clients_keywords(served, scheme):
    with Client(served[0].address.url(scheme), model="released") as client:
        assert client.detect([FILE]).labels == [["2"]]
        with pytest.raises(ServerError, match="too old for confidence"):
            client.detect([FILE], confidence=0.95)


@pytest.mark.parametrize(("classes", "labels"), [("dog, big", ["dog, big"] * 2), ("cat", [])])
def test_run_sends_them_to_a_url_with_the_names_of_its_own_file(served, tmp_path, classes, labels):
    (tmp_path / "a.jpg").write_bytes(FILE)
    (tmp_path / "names.json").write_text('["cat", "cow", "dog, big"]')
    options = "--labels=names.json", "--classes", classes, "--iou=1", "--model=detect"
    url = served[0].address.url("grpc")
    done = command("run", "a.jpg", "--out=out", "--url", url, *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "out/results.jsonl").read_text())["labels"] == labels
