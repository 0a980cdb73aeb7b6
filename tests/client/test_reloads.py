"""The client while its server or its model comes and goes."""

import time
from concurrent.futures import ThreadPoolExecutor

from letterbox_client import Client
from letterbox_client.connection import Connection
from letterbox_client.transport import Http
from tests.support import assert_failed_row, assert_row, jpeg
from tests.support.served.detectors import add_detect, add_detector, with_rectangle
from tests.support.served.harness import EXPLICIT_LOADING, add_model, serving, wait_for
from triton_letterbox import Letterbox

LOADED = EXPLICIT_LOADING, "--load-model=letterbox"


def test_detecting_outlasts_a_restart_in_the_middle_of_its_calls(models, scheme):
    add_detector(models)
    add_detect(models)
    file = with_rectangle((90, 60), (10, 20, 40, 50), format="PNG")[0]
    answered, is_over = [], False

    def files():
        while not is_over:
            yield file

    def detect_all(client):
        with client:
            for _, found in client.detect_stream(files(), 1):
                answered.append(len(found.boxes[0]))

    with ThreadPoolExecutor(1) as pool:
        try:
            with serving(models, "--exit-timeout-secs=2") as triton:
                call = pool.submit(detect_all, Client(triton.address.url(scheme), retries=12))
                wait_for(lambda: len(answered) > 20)
            before = len(answered)
            with serving(models, "--exit-timeout-secs=2", address=triton.address):
                wait_for(lambda: call.done() or len(answered) > before + 40)
                is_over = True
                call.result()
        finally:
            is_over = True
    assert set(answered) == {1}


def test_a_first_call_between_an_unload_and_a_load(models, scheme):
    add_model(models, width=64, height=64)
    with serving(models, *LOADED) as triton, ThreadPoolExecutor(1) as pool:
        triton.unload("letterbox")
        with Client(triton.address.url(scheme)) as client:
            call = pool.submit(client, [jpeg()])
            time.sleep(1.5)  # longer than it would wait for a server that has never answered
            triton.load("letterbox")
            assert_row(call.result(), 0, jpeg())


def test_a_reloaded_models_settings_apply_at_once(models):
    add_model(models, max_bytes=20_000, stride=32, width=128, height=128)
    config = models / "letterbox" / "config.pbtxt"
    files = [jpeg(90, 30), jpeg(60, 60) + b"x" * 30_000]

    def reload(old, new):
        config.write_text(config.read_text().replace(old, new))
        triton.load("letterbox")

    with serving(models, *LOADED) as triton, Client(triton.address.url("grpc")) as client:
        stream = client.stream([files[1]] * 200, batch_size=1)
        assert_failed_row(next(stream)[1], 0, "too_large")
        reload('"20000"', '"90000"')
        assert [*stream][-1][1].errors == [None]
        assert client(files).errors == [None, None]
        # Under `stride`, the client adds padding of its own, in the model's colour.
        reload('"ultralytics"', '"scrfd"')
        time.sleep(1)
        with Letterbox(preset="scrfd", stride=32, width=128, height=128, device="cpu") as local:
            assert (client(files).images == local(files).images).all()


def test_no_request_has_an_empty_batch(triton, monkeypatch):
    """Triton never answers one of the shape [0, 0]."""
    shapes, infer = [], Http.infer

    def spy(self, request):
        shapes.append(request.rows.shape)
        return infer(self, request)

    monkeypatch.setattr(Http, "infer", spy)
    url = triton.address.url("http")
    with Client(url, timeout_s=30) as client:
        assert len(client([]).errors) == len(client.detect([])) == 0
        assert [*client.stream([]), *client.detect_stream(iter([]))] == []
        assert client([b""]).errors[0].code == "empty"
    connection = Connection(url)
    assert [*connection.ask(connection.model("letterbox"), [], ["shift"], together=True)] == []
    connection.close()
    assert shapes == [(1, 0)]


def test_answers_that_have_arrived_outlast_their_model(models):
    add_model(models, width=64, height=64)
    with (
        serving(models, *LOADED) as triton,
        Client(triton.address.url("grpc"), retries=0) as client,
    ):
        stream = client.stream([jpeg()] * 4, batch_size=2)
        next(stream)
        wait_for(lambda: triton.metric("images_total") == 4)
        triton.unload("letterbox")
        time.sleep(1.1)  # so that the client would fetch the configuration again
        assert [batch.errors for _, batch in stream] == [[None, None]]
