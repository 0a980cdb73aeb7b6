"""A real Triton that gets more than it can take: its queue, cancelled requests and /dev/shm."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import tritonclient.grpc

from letterbox_client import Client, transport
from tests.deploy.test_lifecycle import health
from tests.support import assert_row, encode, faulty, scene
from tests.support.served.harness import (
    add_model,
    paused,
    rows,
    serving,
    wait_for,
)
from tests.triton.test_faults import WAITS_FOR_THREE
from triton_letterbox.deploy import probe
from triton_letterbox.modelspec import repository, templates

BMP = encode(scene(50, 40), "BMP")  # it takes a CPU worker on any machine
SMALL = {"width": 64, "height": 64}
QUEUE = templates.queue_size(templates.MAX_BATCH_SIZE)


def start(client, file, answers):
    """Send a request without waiting. Its result or its error is added to `answers`."""
    tensor = tritonclient.grpc.InferInput("image_bytes", [1, len(file)], "UINT8")
    tensor.set_data_from_numpy(rows([file]))
    return client.async_infer(
        "letterbox", [tensor], lambda result, error: answers.append(error or result)
    )


def pending(triton):
    return triton.metric("nv_inference_pending_request_count", model="letterbox")


@pytest.fixture
def refusals(monkeypatch):
    """A spy on the errors that our client gets from the server."""
    monkeypatch.setattr(transport, "_refusal", spy := Mock(wraps=transport._refusal))
    return spy


def test_a_full_queue_refuses_at_once_and_counts_as_alive_while_it_moves(models, refusals):
    repository.write(models, SMALL | {"decoder_threads": 1})
    answers, calls = [], []
    with serving(models) as triton, triton.client() as client, ThreadPoolExecutor(1) as pool:
        wait_for(
            lambda: triton.infer([BMP]) and triton.metric("decoders_alive", decoder="cpu") == 2
        )
        with paused(*faulty.workers(triton.pid)):
            for _ in range(3):  # each instance takes a batch, which leaves room for more
                calls += [start(client, BMP, answers) for _ in range(QUEUE + 1)]
                time.sleep(0.6)
            wait_for(lambda: len(answers) >= len(calls) - QUEUE - 2 * templates.MAX_BATCH_SIZE)
            wait_for(lambda: calls.append(start(client, BMP, answers)) or pending(triton) == QUEUE)
            assert {each.status() for each in answers} == {"StatusCode.UNAVAILABLE"}
            said = "unhealthy: the model 'letterbox' is full, and has finished nothing in 1 s\n"
            assert health(triton.address, "--timeout-s=1") == (1, said)
            check = pool.submit(probe.check, triton.address, 60)
            wait_for(lambda: refusals.called)
        assert check.result() == ["letterbox"]
        wait_for(lambda: len(answers) == len(calls))


def test_a_client_with_more_in_flight_than_the_queue_holds_backs_off(models, scheme, refusals):
    short = f"max_queue_size: {QUEUE}", "max_queue_size: 4"
    add_model(models, edits=[short], instances=2, **SMALL)
    files = [encode(scene(40 + n, 300, n), "BMP") for n in range(10)] * 60
    with serving(models) as triton, Client(triton.address.url(scheme), in_flight=300) as client:
        batch = client(files)
    for row in range(0, len(files), 37):
        assert_row(batch, row, files[row])
    assert 0 < refusals.call_count < len(files)


def test_the_images_of_a_cancelled_request_are_skipped(models):
    waits = WAITS_FOR_THREE[0], WAITS_FOR_THREE[1].replace("size: 3", "size: 12")
    add_model(models, edits=[waits], decoder_threads=1, **SMALL)
    answers = []
    with serving(models, "--exit-timeout-secs=2") as triton, triton.client() as client:
        triton.infer([BMP] * 12)  # starts the worker
        start(client, b"no image", answers)
        with paused(*faulty.workers(triton.pid)):
            wait_for(lambda: pending(triton) == 1)
            calls = [start(client, BMP, answers) for _ in range(11)]
            wait_for(lambda: answers)  # the bad one's early answer, so the batch is under way
            for call in calls[:-1]:
                call.cancel()
            wait_for(lambda: len(answers) == 11)
            time.sleep(1)
        wait_for(lambda: triton.metric("errors_total", code="unknown_format") == 1)
        wait_for(lambda: len(answers) == 12)
        assert answers[-1].as_numpy("source_size").tolist() == [[50, 40]]
        # The worker had one image already, and the last request was not cancelled.
        assert triton.metric("errors_total", code="cancelled") in (9, 10)
