"""A server with Docker's default /dev/shm of 64 MB, which full batches do not fit in."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from letterbox_client import Client
from tests.cli.test_serve import ANY_PORTS
from tests.deploy.test_lifecycle import health
from tests.support import assert_row, encode, jpeg, scene
from tests.support.served import small_shm
from tests.support.served.detectors import add_detect, add_detector, with_rectangle
from tests.support.served.harness import COMMAND, Triton, add_model
from triton_letterbox.modelspec import repository

pytestmark = small_shm.needs_a_mount

NO_ROOM = re.compile("/dev/shm has no room|Failed to increase the shared memory pool")


@contextmanager
def serve(models):
    """Yields the server, with the start of its log as `first_lines`."""
    arguments = ["serve", *ANY_PORTS, f"--model-repository={models}", "--", "--exit-timeout-secs=0"]
    log = models.with_suffix(".log")
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [*small_shm.PREFIX, *COMMAND, *arguments],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process,
    ):
        try:
            next(line for line in process.stdout if line.startswith("Ready at"))
            triton = Triton.of(psutil.Process(process.pid).children()[0])
            triton.first_lines = log.read_text(errors="replace")[:2000]
            yield triton
            triton.close()
        finally:
            process.terminate()
            process.communicate()
            print(log.read_text(errors="replace")[-3000:])


def attempt(triton, file, scheme):
    try:
        return triton.infer([file], scheme)
    except InferenceServerException as error:
        assert NO_ROOM.search(str(error))
        return None


@pytest.mark.parametrize("padding", [0, 3_000_000])
def test_many_requests_at_once_get_right_answers_or_errors(models, padding):
    repository.write(models, {})
    # The WebPs are slow enough for the JPEGs of their batch to be answered early.
    slow = {"format": "WEBP", "lossless": True, "method": 0}
    pictures = [jpeg(seed=n) if n % 4 else encode(scene(1500, 1000, n), **slow) for n in range(12)]
    files = [picture + b"\0" * padding for picture in pictures] * 8
    with serve(models) as triton, ThreadPoolExecutor(48) as pool:
        assert re.search(r"/dev/shm has 64 MB free.*--shm-size=\d+m", triton.first_lines)
        for scheme in "grpc", "http":
            answers = list(pool.map(attempt, [triton] * len(files), files, [scheme] * len(files)))
            assert any(answers) and (padding or all(answers))
            first = {}
            for number, batch in enumerate(answers):
                if batch and first.setdefault(number % 12, batch) is batch:
                    assert_row(batch, 0, pictures[number % 12])
                elif batch:
                    assert np.array_equal(batch.images, first[number % 12].images)
        with Client(triton.address.url("grpc"), in_flight=48) as client:
            assert client(files[:48]).errors == [None] * 48
        assert health(triton.address)[0] == 0


@pytest.mark.parametrize("is_stored_first", [True, False])
def test_a_response_larger_than_dev_shm_fails_alone(models, is_stored_first):
    waits = "dynamic_batching { preferred_batch_size: 22 max_queue_delay_microseconds: 20000000 }"
    add_model(models, edits=[("dynamic_batching { }", waits)])
    if not is_stored_first:  # as when the little that a sender adds is what finds no room
        with (models / "letterbox/1/model.py").open("a") as program:
            program.write("from triton_letterbox.triton import response_batch\n")
            program.write("response_batch._store = bool\n")
    with serve(models) as triton, ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            requests = [[jpeg(seed=1)], [jpeg()] * 20, [jpeg(seed=2)]]
            calls = [pool.submit(triton.infer, files) for files in requests]
            assert isinstance(calls[1].exception(60), InferenceServerException)
            assert NO_ROOM.search(str(calls[1].exception())) or not is_stored_first
            for number in 0, 2:
                assert_row(calls[number].result(60), 0, requests[number][0])


def test_a_client_gets_all_its_boxes(models):
    add_detector(models)
    add_detect(models, output_memory="host")
    file, _ = with_rectangle((320, 200), (10, 20, 90, 80))
    with serve(models) as triton, Client(triton.address.url("grpc"), in_flight=48) as client:
        found = client.detect([file] * 60)
    np.testing.assert_allclose(np.concatenate(found.boxes), [[10, 20, 90, 80]] * 60, atol=1.5)


def test_health_fails_if_no_image_ever_finds_room(models):
    add_detector(models)
    add_detect(models, output_memory="host", width=2560, height=2560, gpu_memory_mb=4096)
    with serve(models) as triton:
        status, said = health(triton.address, "--timeout-s=3")
    assert status == 1 and NO_ROOM.search(said)
