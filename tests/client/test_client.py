import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from letterbox_client import Client, ServerError
from tests.support import assert_failed_row, assert_row, bad_files, jpeg, on_host
from triton_letterbox import Letterbox


def test_the_same_call_and_fields_as_letterbox(triton, scheme):
    files = [jpeg(), *(file for file, _ in bad_files().values()), jpeg(70, 900, orientation=8)]
    with Client(triton.address.url(scheme)) as client, Letterbox() as letterbox:
        served, local = client(files), letterbox(files)
    for name in ("images", "shift", "scale", "source_size"):
        np.testing.assert_array_equal(getattr(served, name), on_host(getattr(local, name)))
    assert list(map(str, served.errors)) == list(map(str, local.errors))
    assert served.boxes_to_source(0, [0, 120, 640, 320]).tolist() == [0, 0, 320, 100]
    assert served.points_to_source(0, [[64, 140]]).tolist() == [[32, 10]]


def test_calls_of_any_size_from_several_threads_keep_their_order(triton, scheme):
    calls = [[jpeg(40 + n, 30, seed=n) for n in range(count)] + [b""] for count in (0, 3, 70)]
    with (
        Client(triton.address.url(scheme), model="strings") as client,
        ThreadPoolExecutor() as pool,
    ):
        assert client([]).images.shape == (0, 3, 96, 160)
        batches = list(pool.map(client, calls))
    for files, batch in zip(calls, batches, strict=True):
        for row, file in enumerate(files[:-1]):
            assert_row(batch, row, file)
        assert_failed_row(batch, -1, "empty")


def test_a_missing_model(triton, scheme):
    with (
        Client(triton.address.url(scheme), model="absent") as client,
        pytest.raises(ServerError, match="absent"),
    ):
        client([jpeg()])


def test_a_missing_server(scheme):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{unanswered.getsockname()[1]}"
        with Client(url) as client, pytest.raises(ServerError, match=url):
            client([jpeg()])


def test_the_other_protocols_port(triton, scheme):
    other = "grpc" if scheme == "http" else "http"
    client = Client(triton.address.url(other).replace(other, scheme), retries=0)
    with client, pytest.raises(ServerError, match=f"is this the port for {other}://"):
        client([jpeg()])
    with pytest.raises(RuntimeError, match="the client is closed"):
        client([jpeg()])


@pytest.mark.parametrize("url", ["localhost:8001", "ftp://localhost", "grpc://", "http://a/b"])
def test_a_bad_url(url):
    with pytest.raises(ValueError, match="grpc://HOST:PORT"):
        Client(url)
