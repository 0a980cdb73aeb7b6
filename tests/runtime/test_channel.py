"""Messages arrive whole by each of the channel's ways, and then belong to the receiver."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from triton_letterbox.runtime.workers.channel import SHARED_BYTES, Channel
from triton_letterbox.runtime.workers.shared_memory import unnamed_file

SIZES = [0, 1, 4000, 4096, 1 << 16, (1 << 16) + 1, 999_999, SHARED_BYTES, SHARED_BYTES + 1]


@pytest.fixture(params=["shared", "socket only"])
def deliver(request):
    """A function that sends a message from one end, and returns it from the other."""
    file, (left, right) = unnamed_file(SHARED_BYTES), socket.socketpair()
    sender, receiver = (
        Channel(end, file if request.param == "shared" else None) for end in (left, right)
    )
    os.close(file)

    def send_and_receive(message, into=None):
        sending = pool.submit(sender.send, message)
        received = receiver.receive(into=into)
        sending.result()
        return received

    with ThreadPoolExecutor(1) as pool, left, right:
        yield send_and_receive


def array(size):
    return np.random.default_rng(size).integers(0, 256, size, np.uint8)


@pytest.mark.parametrize("text_bytes", [0, 4000, 300_000])
def test_no_message_is_changed_by_those_that_follow(deliver, text_bytes):
    text = "x" * text_bytes
    received = [deliver((array(size), text, array(7))) for size in SIZES]
    for size, (first, words, second) in zip(SIZES, received, strict=True):
        assert words == text
        assert np.array_equal(first, array(size)) and np.array_equal(second, array(7))


@pytest.mark.parametrize("size", [100, 100_000])
@pytest.mark.parametrize("spare", [-1, 0, 1])
def test_an_array_uses_the_given_memory_if_it_fits(deliver, size, spare):
    buffer = np.zeros(size + spare, np.uint8)
    received = deliver(array(size), into=buffer.data)
    np.testing.assert_array_equal(received, array(size))
    assert np.shares_memory(received, buffer) == (spare >= 0)


@pytest.mark.parametrize("kept", [0, 5, 20, -1])
def test_a_message_that_is_cut_off_is_an_error(kept):
    (left, right), (cut_left, cut_right) = socket.socketpair(), socket.socketpair()
    with left, right, cut_right:
        Channel(left, None).send(array(100))
        with cut_left:
            cut_left.sendall(right.recv(4096)[:kept])
        with pytest.raises(EOFError):
            Channel(cut_right, None).receive()
