"""The client under load and trouble: its window, the server's limits, retries and time-outs."""

import itertools
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from letterbox_client import Client, ServerError, read_records
from tests.cli.test_run import write
from tests.support import assert_failed_row, assert_row, encode, faulty, jpeg, scene
from tests.support.served.detectors import with_rectangle
from tests.support.served.harness import add_model, paused, serving
from tests.support.served.proxy import proxy
from triton_letterbox import Letterbox

FILES = [jpeg(40 + n, 30, seed=n) for n in range(40)]


def test_a_stream_is_in_order_and_reads_only_a_little_ahead(triton):
    taken = []
    endless = (taken.append(file) or file for file in itertools.cycle(FILES))
    with proxy(triton) as between, Client(between.url, model="strings", in_flight=3) as client:
        between.delay_s = 0.05
        for start, (files, batch) in zip((0, 7, 14), client.stream(endless, 7), strict=False):
            assert files == FILES[start : start + 7]
            assert len(taken) <= start + 7 + 2 * 3
            for row, file in enumerate(files):
                assert_row(batch, row, file)
    assert between.most == 3


def test_a_source_may_reuse_its_buffer(triton):
    def refilled(buffer):
        for file in FILES:
            buffer[:] = file.ljust(len(buffer), b"\0")
            yield buffer

    with Client(triton.address.url("grpc"), model="strings") as client, Letterbox() as local:
        for call in client, local, lambda files: next(client.stream(files, len(FILES)))[1]:
            batch = call(refilled(bytearray(4000)))
            for row, file in enumerate(FILES):
                assert_row(batch, row, file)


def test_streams_of_records(triton, scheme, tmp_path):
    write(tmp_path, {"a.jpg": with_rectangle((90, 60), (10, 20, 40, 50))[0], "b.rec": b"junk" * 9})
    with Client(triton.address.url(scheme)) as client:
        ((records, batch),) = client.stream(read_records(tmp_path))
        found = [each for _, each in client.detect_stream(records, batch_size=1)]
        assert list(client.stream([])) == []
    assert_row(batch, 0, records[0].data)
    assert_failed_row(batch, 1, "corrupt")
    assert [(len(each.boxes[0]), each.errors[0]) for each in found] == [
        (1, None),
        (0, records[1].error),
    ]


def test_a_file_over_a_limit_costs_only_itself(models):
    add_model(models, max_bytes=20_000, width=64, height=64)
    files = [FILES[0], FILES[1] + b"x" * 30_000, FILES[2] + b"x" * 9_000, FILES[3]]
    with serving(models) as triton, proxy(triton) as between, Client(between.url) as client:
        between.refuse = lambda body: 413 if len(body) > 5_000 else None
        batch = client(files)
    assert max(len(call.body) for call in between.calls) < 20_000
    for row, reason in (1, "max_bytes is 20,000"), (2, "HTTP status 413"):
        assert_failed_row(batch, row, "too_large")
        assert reason in batch.errors[row].message
    assert_row(batch, 3, files[3])


def test_unavailable_is_retried_with_growing_waits(triton):
    with proxy(triton) as between, Client(between.url, model="strings") as client:
        between.refuse = lambda _: 503 if len(between.calls) <= 3 else None
        assert_row(client(FILES[:1]), 0, FILES[0])
    waits = [b.time - a.time for a, b in itertools.pairwise(between.calls)]
    assert all(wait >= least for wait, least in zip(waits, (0.2, 0.4, 0.8), strict=True))


@pytest.mark.parametrize(("status", "retries", "calls"), [(503, 1, 2), (503, 0, 1), (500, 5, 1)])
def test_retries_end(triton, status, retries, calls):
    with proxy(triton) as between, Client(between.url, retries=retries) as client:
        between.refuse = lambda _: status
        with pytest.raises(ServerError, match=f"HTTP status {status}"):
            client(FILES[:1])
    assert len(between.calls) == calls


@pytest.mark.parametrize("shared_memory", [None, "system"])
def test_a_call_outlasts_a_restart_of_the_server(models, scheme, shared_memory):
    add_model(models, width=64, height=64)
    with ThreadPoolExecutor(1) as pool:
        with serving(models, "--exit-timeout-secs=2", shares_memory=True) as triton:
            client = Client(triton.address.url(scheme), shared_memory=shared_memory)
            client(FILES)
        call = pool.submit(client, FILES)
        with serving(models, address=triton.address, shares_memory=True), client:
            batch = call.result()
    for row, file in enumerate(FILES):
        assert_row(batch, row, file)


@pytest.mark.parametrize("shared_memory", [None, "system"])
def test_an_answer_that_comes_too_late_harms_no_other(models, scheme, shared_memory):
    add_model(models, width=64, height=64)
    with (
        serving(models, "--exit-timeout-secs=2", shares_memory=True) as triton,
        Client(triton.address.url(scheme), timeout_s=3, shared_memory=shared_memory) as client,
    ):
        late = encode(scene(50, 50), "BMP")
        triton.infer([late])  # starts the worker, which may take over 3 s on a busy machine
        client([late])
        with (
            paused(*faulty.workers(triton.pid)),
            pytest.raises(ServerError, match="no answer in 3 s"),
        ):
            client([late])
        assert_row(client(FILES[2:3]), 0, FILES[2])
        start = time.monotonic()
        with paused(psutil.Process(triton.pid)), pytest.raises(ServerError, match="no answer in 3"):
            client([late.ljust(40 << 20, b"\0")])  # which does not even leave
        assert time.monotonic() - start < 30  # so it was not sent again


def test_a_server_that_accepts_and_never_answers(scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}"
        with Client(url, timeout_s=0.2) as client, pytest.raises(ServerError, match="no answer"):
            client(FILES)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"in_flight": 0}, "in_flight must be"),
        ({"timeout_s": float("nan")}, "timeout_s must be"),
        ({"retries": -1}, "retries must be"),
        ({"shared_memory": "gpu"}, "system or cuda"),
        ({"headers": {"a": "b\r\nc: d"}}, "one line"),
        ({"ca_cert": "ca.pem"}, "need a URL with TLS: grpcs://"),
    ],
)
def test_a_bad_option(options, reason):
    with pytest.raises(ValueError, match=reason):
        Client("grpc://127.0.0.1:1", **options)
