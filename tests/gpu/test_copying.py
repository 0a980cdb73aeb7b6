"""The threads that copy files into pinned memory."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from triton_letterbox.gpu import copying
from triton_letterbox.gpu.copying import Copier


def joined(copier, parts):
    """The copy, made between two bytes that it must leave alone."""
    room = bytearray(b"<" + bytes(sum(map(len, parts))) + b">")
    copier.join_into(memoryview(room)[1:-1], [memoryview(part) for part in parts])
    assert room[:1] + room[-1:] == b"<>"
    return room[1:-1]


def helpers():
    return {thread for thread in threading.enumerate() if thread.name == "letterbox-upload"}


@pytest.mark.parametrize("parts", [[], [b""], [b"a"], [b"", b"ab", b"", bytearray(b"c"), b""]])
def test_few_and_empty_parts(parts):
    with closing(Copier(2)) as copier:
        assert joined(copier, parts) == b"".join(parts)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_many_callers_at_once(monkeypatch, threads):
    monkeypatch.setattr(copying, "PIECE_BYTES", 1000)

    def call(seed):
        random = np.random.default_rng(seed)
        sizes = random.choice([0, 1, 999, 1000, 1001, 3000, 200_000], random.integers(1, 20))
        parts = [random.bytes(size) for size in sizes]
        return joined(copier, parts) == b"".join(parts)

    with closing(Copier(threads)) as copier, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(200)))


@pytest.mark.parametrize(
    ("target", "part"),
    [
        pytest.param(bytearray(2), memoryview(b"abc"), id="too short"),
        pytest.param(bytearray(4), memoryview(b"abc"), id="too long"),
        pytest.param(bytes(3), memoryview(b"abc"), id="read-only"),
        pytest.param(bytearray(2), memoryview(b"abc")[::2], id="not contiguous"),
    ],
)
def test_a_copy_that_does_not_fit_writes_nothing(target, part):
    with closing(Copier(1)) as copier, pytest.raises(ValueError, match="the target must"):
        copier.join_into(memoryview(target), [part])
    assert not any(target)


def test_the_helpers_end_with_their_copier():
    before = helpers()
    closed, dropped = Copier(3), Copier(3)
    ours = helpers() - before
    assert len(ours) == 4
    closed.close()
    del dropped
    gc.collect()
    assert not ours & helpers()
    assert joined(closed, [b"x" * 2_000_000]) == b"x" * 2_000_000


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_helpers_that_it_lacks():
    with closing(Copier(3)) as copier:
        if not (pid := os.fork()):
            try:
                copier.close()
            finally:
                os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
