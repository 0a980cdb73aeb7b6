"""Frames travel to the server as PPM files, which it takes for frames again."""

import json

import numpy as np
import pytest

from letterbox_client import Client, packing
from letterbox_client.connection import Connection
from tests.support import assert_failed_row, assert_row, device_frames, emulation, encode, noise
from tests.support.device_frames import Foreign

PIXELS = noise(131, 77)


@pytest.mark.parametrize("model", ["letterbox", "strings"])
def test_frames_among_files(triton, scheme, model):
    frames = [PIXELS, PIXELS[..., ::-1], PIXELS[9:50, ::-2], np.zeros((5, 7, 3), np.uint8)]
    huge = np.broadcast_to(np.uint8(9), (100_000, 100_000, 3))
    with Client(triton.address.url(scheme), model=model) as client:
        batch = client([*frames, encode(PIXELS, "PNG"), Foreign(PIXELS), PIXELS[:0], huge])
    for row, pixels in enumerate([*frames, PIXELS, PIXELS]):
        assert_row(batch, row, pixels)
    assert_failed_row(batch, 6, "empty")
    assert_failed_row(batch, 7, "too_large")


def test_a_camera_may_refill_one_buffer(triton):
    pictures, buffer = [noise(64, 48, seed) for seed in range(6)], np.empty((48, 64, 3), np.uint8)

    def camera():
        for picture in pictures:
            buffer[:] = picture
            yield buffer

    with Client(triton.address.url("grpc"), model="strings") as client:
        ((_, streamed),) = client.stream(camera())
        for batch in streamed, client(camera()):
            for row, picture in enumerate(pictures):
                assert_row(batch, row, picture)


def test_a_frame_has_the_detections_of_its_png(triton):
    frame = np.zeros((200, 320, 3), np.uint8)
    frame[40:120, 60:200, 0] = 255
    with Client(triton.address.url("grpc")) as client:
        found = client.detect([frame, encode(frame, "PNG")])
    assert len(found.boxes[0]) == 1
    np.testing.assert_array_equal(*found.boxes)


def test_the_server_gives_a_ppm_to_no_worker(triton):
    connection = Connection(triton.address.url("grpc"))
    result = connection.call(connection.model("letterbox"), encode(PIXELS, "PPM"), ["info"])
    connection.close()
    info = json.loads(result.as_numpy("info")[0, 0])
    assert (info["format"], info["decoder"] in ("cpu_frame", "cuda_frame")) == ("PNM", True)


def test_what_is_not_a_frame_is_refused_before_anything_is_sent(triton):
    with Client(triton.address.url("grpc")) as client:
        for call in client, client.detect, client.stream:
            with pytest.raises(TypeError, match="not one frame"):
                call(PIXELS)
        with pytest.raises(TypeError, match=r"image 1 .* not float64"):
            client([PIXELS, PIXELS / 255])


@pytest.mark.parametrize("kind", emulation.EMULATED_AND_REAL)
def test_a_gpu_frame_is_sent_as_pillow_would_save_it(kind):
    with device_frames.gpu(kind) as upload:
        (payload,) = packing.payloads([upload(PIXELS)[..., ::-1]], 10**6, lambda: 10**6)
    assert payload.data == encode(PIXELS[..., ::-1], "PPM")
