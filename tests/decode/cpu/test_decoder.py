"""The `cpu` decoder beside the GPU's decoders, and the buffers that its pictures arrive in."""

import contextlib
import os
import threading

import numpy as np
import pytest

from tests.support import emulation, encode, jpeg, noise, on_host, opencv_decode, ultralytics
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu.decoder import CpuDecoder
from triton_letterbox.decode.cuda_jpeg.decoder import CudaJpeg
from triton_letterbox.pipeline import engine as engines
from triton_letterbox.runtime.workers.worker import Worker


def running(**settings):
    chosen = Settings.parse({"width": 96, "height": 64, "dtype": "uint8"} | settings)
    return contextlib.closing(engines.Engine(chosen, os.getpid()))


@pytest.mark.parametrize("where", emulation.EMULATED_AND_REAL)
@pytest.mark.parametrize("order", [1, -1], ids=["WebP last", "WebP first"])
def test_a_gpu_decoder_and_two_workers_serve_one_batch_at_once(monkeypatch, where, order):
    """Each of the three goes on only when the other two have begun."""
    meeting = threading.Barrier(3, timeout=60)

    def after_meeting(method):
        def wrapped(*arguments, **named):
            meeting.wait()
            return method(*arguments, **named)

        return wrapped

    files = [jpeg(), *(encode(noise(50, 40, seed), "WEBP") for seed in range(2))][::order]
    monkeypatch.setattr(engines, "thread_count", lambda asked: 2)
    with emulation.gpu(where), running(device="cuda", decoders="cuda_jpeg,cpu") as engine:
        monkeypatch.setattr(Worker, "call", after_meeting(Worker.call))
        monkeypatch.setattr(CudaJpeg, "decode", after_meeting(CudaJpeg.decode))
        outputs = engine.allocate(3, on_gpu=True)
        metadata = engine.process(engine.plan([*map(memoryview, files)]), outputs)
    assert metadata.decoders[::order] == ["cuda_jpeg", "cpu", "cpu"]
    for image, file in zip(on_host(outputs.images), files, strict=True):
        np.testing.assert_array_equal(image, ultralytics(opencv_decode(file), 96, 64)[0])


def test_a_pictures_memory_is_used_again_only_after_its_lease_is_closed():
    sources = [noise(320, 200, seed) for seed in range(3)]
    with running(device="cpu", width=320, height=200) as engine:
        decoder = engine._runners[0].decoder
        assert isinstance(decoder, CpuDecoder)
        images = engine.plan([memoryview(encode(each, "BMP")) for each in sources]).images
        leases = [decoder.decode(decoder.plan([image]), None) for image in images[:2]]
        first, second = (lease.pictures[n].pixels for n, lease in enumerate(leases))
        np.testing.assert_array_equal(first, sources[0])
        leases[0].close()
        third = decoder.decode(decoder.plan(images[2:]), None).pictures[2].pixels
    assert np.shares_memory(third, first)
    np.testing.assert_array_equal([second, third], sources[1:])
