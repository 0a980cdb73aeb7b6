"""Which decoder takes which file on a GPU, and the cap within one process."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import (
    PATHS,
    assert_row,
    encode,
    half,
    jpeg,
    jpeg_for_the_cpu,
    lossless,
    on_host,
    scene,
)
from triton_letterbox import Letterbox
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.nvimgcodec import remote
from triton_letterbox.gpu import cuda
from triton_letterbox.gpu.workspace import DeviceBuffer
from triton_letterbox.pipeline.engine import Engine

pytestmark = pytest.mark.gpu


@pytest.fixture
def start():
    engines = []

    def start(**settings):
        engines.append(Engine(Settings(**PATHS["nvimgcodec"] | settings), os.getpid()))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def decoders(engine, files):
    metadata = engine.process(
        engine.plan([*map(memoryview, files)]), engine.allocate(len(files), True)
    )
    assert not any(metadata.errors)
    return metadata.decoders


def without_huffman_tables(file):
    """A frame of Motion JPEG, which relies on the standard tables."""
    return file[: file.index(b"\xff\xc4")] + file[file.index(b"\xff\xda") :]


def test_routes(start):
    pixels = scene(90, 70)
    ours = [jpeg(), jpeg(subsampling=0), lossless("jp2", pixels), lossless("tiff", pixels)]
    others = [lossless("png", pixels), jpeg()[:-2], jpeg(progressive=True)]
    assert decoders(start(), ours + others) == ["nvimgcodec"] * 4 + ["cpu"] * 3
    assert decoders(start(decoders="cpu,nvimgcodec"), ours) == ["cpu"] * 4


def test_behind_cuda_jpeg_it_takes_a_slot_only_when_needed(start):
    settings = {"decoders": Settings.decoders, "max_decoders_per_gpu": 1}
    first, second = start(**settings), start(**settings)
    assert decoders(first, [jpeg(), jpeg_for_the_cpu()]) == ["cuda_jpeg", "cpu"]
    files = [jpeg(), lossless("jp2", scene(90, 70))]
    assert decoders(second, files) == ["cuda_jpeg", "nvimgcodec"]
    assert decoders(first, files) == ["cuda_jpeg", "cpu"]


def test_what_nvimgcodec_fails_on_goes_to_the_cpu(start):
    assert decoders(start(), [without_huffman_tables(jpeg()), jpeg()]) == ["cpu", "nvimgcodec"]


@pytest.mark.parametrize("service", [remote.SERVICE, "tests.support.faulty:WithoutEngines"])
def test_a_batch_of_mixed_samplings(start, monkeypatch, service):
    monkeypatch.setattr(remote, "SERVICE", service)
    files = [jpeg(300 + 101 * n, 900 + n, seed=n, subsampling=n % 3) for n in range(15)]
    files.insert(4, encode(scene(333, 222)[..., 0]))
    files.insert(9, lossless("jp2", scene(91, 70)))
    assert set(decoders(start(), files)) == {"nvimgcodec"}
    with Letterbox(**PATHS["nvimgcodec"]) as letterbox:
        batch = letterbox(files)
    for row, file in enumerate(files):
        assert_row(batch, row, file, 3)


def test_without_the_cpu_decoder():
    files = [jpeg(), lossless("png", scene(9, 9)), half(jpeg()), half(jpeg()) + bytes(9999)]
    with Letterbox(device="cuda", decoders="nvimgcodec") as letterbox:
        batch = letterbox(files)
    assert_row(batch, 0, files[0], 3)
    assert [error.code for error in batch.errors[1:]] == ["unsupported", "truncated", "truncated"]


def test_pixels_do_not_depend_on_the_place_in_a_batch():
    with Letterbox(**PATHS["nvimgcodec"], dtype="uint8") as letterbox:
        alone = on_host(letterbox([jpeg()]).images)
        assert (on_host(letterbox([jpeg()] * 150).images) == alone).all()


def test_pixels_do_not_depend_on_earlier_batches():
    files = [jpeg(70 + 97 * n, 700 - 71 * n, seed=n, subsampling=n % 3) for n in range(9)]
    files += [encode(scene(side, 99)[..., 0]) for side in (33, 800)]
    files += [lossless(kind, scene(91, 70)) for kind in ("jp2", "tiff")]
    random = np.random.default_rng(0)
    with Letterbox(**PATHS["nvimgcodec"], dtype="uint8") as letterbox:
        alone = np.concatenate([on_host(letterbox([file]).images) for file in files])
        for size in random.integers(1, 50, 20):
            chosen = random.integers(len(files), size=size)
            batch = letterbox([files[index] for index in chosen])
            assert (on_host(batch.images) == alone[chosen]).all()


def test_no_gpu_memory_at_the_start_is_reported_as_that(start, monkeypatch):
    reserve = DeviceBuffer.reserve
    sizes = {2 << 20: 1 << 42}  # the decoder's first buffer, and not the renderer's
    monkeypatch.setattr(DeviceBuffer, "reserve", lambda b, n: reserve(b, sizes.get(n, n)))
    with pytest.raises(RuntimeError, match="cannot allocate"):
        start(decoders="nvimgcodec")


def test_an_engine_without_a_slot_takes_one_that_comes_free(start):
    first, second = start(max_decoders_per_gpu=1), start(max_decoders_per_gpu=1)
    assert decoders(second, [jpeg()]) == ["cpu"]
    with pytest.raises(RuntimeError, match="max_decoders_per_gpu=1"):
        start(max_decoders_per_gpu=1, decoders="nvimgcodec")
    first.close()
    time.sleep(1.1)
    assert decoders(second, [jpeg()]) == ["nvimgcodec"]


def test_threads_share_the_capped_decoders(start):
    engine = start(max_decoders_per_gpu=2)
    with ThreadPoolExecutor(8) as pool:
        used = list(pool.map(decoders, [engine] * 64, [[jpeg(1280, 720)] * 8] * 64))
    assert set(np.ravel(used)) == {"nvimgcodec"}
    assert engine.workers_alive()["nvimgcodec"] == 2


@pytest.mark.parametrize(("path", "bytes_per_pixel"), [("nvimgcodec", 3), ("cuda", 1.5)])
def test_close_frees_the_gpu_memory(path, bytes_per_pixel):
    cupy = cuda.load_cupy()
    files = [jpeg(4000, 3000)] * 8
    free = []
    for _ in range(3):
        with Letterbox(**PATHS[path]) as letterbox:
            letterbox(files)
            in_use = cupy.cuda.runtime.memGetInfo()[0]
        free.append(cupy.cuda.runtime.memGetInfo()[0])
    assert free[-1] - in_use >= 8 * 4000 * 3000 * bytes_per_pixel
    assert free[0] - free[-1] < 32 << 20
