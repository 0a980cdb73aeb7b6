"""cuda_jpeg among the other decoders: order, launches, threads and memory."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.decode.cuda_jpeg.files import END, END_OF_BLOCK, bits, from_bits
from tests.support import assert_failed_row, assert_row, encode, half, jpeg, jpeg_for_the_cpu, scene
from triton_letterbox import Letterbox
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode import interface
from triton_letterbox.decode.cuda_jpeg import decoder as cuda_jpeg
from triton_letterbox.decode.nvimgcodec.decoder import NvImageCodec
from triton_letterbox.gpu import copying, cuda, upload
from triton_letterbox.gpu.driver import Stream
from triton_letterbox.pipeline import engine

SMALL = {"device": "cuda", "width": 96, "height": 64}
OVERFLOWING = from_bits(bits(2047) + END_OF_BLOCK, quantiser=20)


def decoders(files, images=True):
    ours = engine.Engine(Settings(**SMALL), os.getpid())
    try:
        plan = ours.plan([memoryview(file) for file in files])
        return ours.process(plan, ours.allocate(len(files), True, ["images"] * images)).decoders
    finally:
        ours.close()


@pytest.fixture
def no_nvimgcodec(monkeypatch):
    monkeypatch.setattr(NvImageCodec, "decode", lambda *_: pytest.fail("it must not be asked"))


@pytest.mark.parametrize("images", [True, False])
def test_what_it_declines_or_rejects_never_reaches_nvimgcodec(gpu, no_nvimgcodec, images):
    stray_marker = jpeg()[:-2] + b"\xff\xfe\0\2" + END
    files = [jpeg(), half(jpeg()) + END, OVERFLOWING, stray_marker, jpeg_for_the_cpu(), b""]
    assert decoders(files, images=images) == ["cuda_jpeg"] * 2 + ["cpu"] * 3 + [None]


@pytest.mark.parametrize("room", [10**8, 300_000], ids=["large sub-batches", "small sub-batches"])
def test_a_mixed_batch_keeps_its_order(gpu, no_nvimgcodec, monkeypatch, room):
    monkeypatch.setattr(interface, "MAX_WORKSPACE_BYTES", room)
    monkeypatch.setattr(cuda_jpeg, "MAX_FILE_BYTES", room)
    files = [jpeg(30 + 3 * n, 200 - n, seed=n, subsampling=n % 3) for n in range(70)]
    files[3], files[20], files[21] = (
        OVERFLOWING,
        encode(scene(50, 40), "PNG"),
        jpeg(progressive=True),
    )
    files[40], files[69] = half(files[40]) + END, b""
    with Letterbox(**SMALL) as letterbox:
        batch = letterbox(files)
    assert_failed_row(batch, 40, "truncated")
    assert_failed_row(batch, 69, "empty")
    for row in {*range(69)} - {40}:
        assert_row(batch, row, files[row])


def test_the_launches_do_not_depend_on_the_number_of_images(gpu, monkeypatch):
    launched = []
    launch = Stream.launch
    monkeypatch.setattr(Stream, "launch", lambda *a: launched.append(a[1].name) or launch(*a))
    decoders([jpeg()])
    for_one = launched.copy()
    decoders([jpeg(20 + n, 30, subsampling=n % 3) for n in range(30)])
    assert launched == for_one * 2
    assert for_one.count("letterbox") == 1


def test_threads_and_uploads_in_pieces(gpu, monkeypatch):
    monkeypatch.setattr(copying, "PIECE_BYTES", 1001)
    files = [jpeg(100 + 40 * n, 300 - 30 * n, seed=n) for n in range(8)]
    calls = [files[n % 8 :] + files[: n % 3] for n in range(24)]
    with Letterbox(**SMALL) as letterbox, ThreadPoolExecutor(6) as pool:
        batches = list(pool.map(letterbox, calls))
    for call, batch in zip(calls, batches, strict=True):
        for row, file in enumerate(call):
            assert_row(batch, row, file)


def test_after_ctrl_c_no_memory_is_reused_that_may_be_in_use(gpu, monkeypatch):
    targets = []
    send = upload.Uploader.send

    def interrupted_once(uploader, parts, workspace, to):
        targets.append(workspace)
        send(uploader, parts, workspace, to)
        if len(targets) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(upload.Uploader, "send", interrupted_once)
    with Letterbox(**SMALL) as letterbox:
        letterbox([jpeg()])
        with pytest.raises(KeyboardInterrupt):
            letterbox([jpeg()])
        assert_row(letterbox([jpeg(seed=1)]), 0, jpeg(seed=1))
    assert targets[0] is targets[1] is not targets[2]


def test_the_expected_metadata_is_returned_only_if_it_came_true(gpu):
    ours = engine.Engine(Settings(**SMALL), os.getpid())
    for file, holds in ((jpeg(), True), (half(jpeg()) + END, False), (OVERFLOWING, False)):
        with ours.submit(ours.plan([memoryview(file)]), ours.allocate(1, True)) as submission:
            expected = submission.metadata()
            assert (expected.errors, expected.decoders) == ([None], ["cuda_jpeg"])
            assert submission.collect() == [0]
            assert (submission.metadata() is expected) == holds
    ours.close()


@pytest.mark.gpu
def test_it_waits_for_the_callers_work_on_memory_that_the_pool_hands_out_again():
    cupy = cuda.load_cupy()
    source = """extern "C" __global__ void late(const unsigned char* from, unsigned char* to) {
        for (long long start = clock64(); clock64() - start < 200000000;) {}
        to[threadIdx.x] = ((const volatile unsigned char*)from)[96 * 32 + threadIdx.x];
    }"""
    late, seen = cupy.RawKernel(source, "late"), cupy.empty(96, "u1")
    files = [jpeg(seed=1), jpeg(seed=2)]
    with Letterbox(**SMALL, dtype="uint8") as letterbox:
        images = letterbox(files[:1]).images
        expected, address = images.get()[0, 0, 32], images.data.ptr
        late((1,), (96,), (images, seen))
        del images
        batch = letterbox(files[1:])
    assert batch.images.data.ptr == address
    assert_row(batch, 0, files[1])
    np.testing.assert_array_equal(seen.get(), expected)
