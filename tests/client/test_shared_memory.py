"""`images` through shared memory."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from letterbox_client import Client, ServerError
from tests.support import assert_failed_row, assert_row, encode, faulty, jpeg, on_host, scene
from tests.support.served.harness import EXPLICIT_LOADING, add_model, paused, serving, wait_for

kinds = pytest.mark.parametrize("kind", ["system", pytest.param("cuda", marks=pytest.mark.gpu)])
FILES = [jpeg(300 + 5 * n, 400 - n, seed=n) for n in range(50)]


@pytest.fixture(scope="module", params=[True, False], ids=["flags of serve", "defaults of Triton"])
def server(request, tmp_path_factory):
    models = tmp_path_factory.mktemp("shared") / "models"
    add_model(models, instances=2)
    add_model(models, "strided", stride=32, dtype="fp16")
    with serving(models, safe=request.param, shares_memory=True) as triton:
        yield triton


@kinds
def test_every_pixel_from_several_threads(server, scheme, kind):
    calls = [[*FILES[n:], b""] for n in range(4)]
    with (
        Client(server.address.url(scheme), shared_memory=kind, in_flight=32) as client,
        ThreadPoolExecutor() as pool,
    ):
        batches = list(pool.map(client, calls))
        assert type(client([]).images) is type(batches[0].images)
        with server.client("http") as http:
            assert 1 <= len(getattr(http, f"get_{kind}_shared_memory_status")()) <= 32
        # Another test's client has such a file for a moment, while it registers a region.
        wait_for(lambda: not list(Path("/dev/shm").glob("letterbox_client_*")))
    with server.client("http") as http:
        assert getattr(http, f"get_{kind}_shared_memory_status")() == []
    for files, batch in zip(calls, batches, strict=True):
        assert isinstance(batch.images, np.ndarray) == (kind == "system")
        for row, file in enumerate(files[:-1]):
            assert_row(batch, row, file)
        assert_failed_row(batch, -1, "empty")


@kinds
def test_canvases_that_differ(server, scheme, kind):
    url, files = server.address.url(scheme), [jpeg(600, 100), b"", jpeg(600, 300)]
    with (
        Client(url, model="strided", shared_memory=kind) as ours,
        Client(url, model="strided") as plain,
    ):
        shared, sent = ours(files), plain(files)
    assert sent.images.shape == (3, 3, 320, 640)
    np.testing.assert_array_equal(on_host(shared.images), sent.images)


def test_a_model_that_is_reloaded_with_another_type(models, scheme):
    add_model(models)
    with (
        serving(models, EXPLICIT_LOADING, "--load-model=letterbox", shares_memory=True) as triton,
        Client(triton.address.url(scheme), shared_memory="system") as client,
    ):
        client(FILES[:1])
        shutil.rmtree(models / "letterbox")
        add_model(models, dtype="uint8")
        triton.load("letterbox")
        batch = client(FILES[1:2])
    assert batch.images.dtype == np.uint8
    assert_row(batch, 0, FILES[1])


def test_closing_waits_to_take_back_the_memory_of_a_late_answer(server):
    for _ in range(2):  # so that each instance has a worker
        server.infer([encode(scene(50, 50), "BMP")])
    client = Client(server.address.url("http"), shared_memory="system", timeout_s=2)
    with ThreadPoolExecutor(1) as pool:
        with paused(*faulty.workers(server.pid)):
            with pytest.raises(ServerError, match="no answer"):
                client([encode(scene(50, 50), "BMP")])
            closed = pool.submit(client.close)
            time.sleep(0.5)
        closed.result()
    with server.client("http") as http:
        assert http.get_system_shared_memory_status() == []
