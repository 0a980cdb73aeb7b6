import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from triton_letterbox.runtime.slots import DecoderSlots

HOLDER = """
import sys
from triton_letterbox.runtime.slots import DecoderSlots
slot = DecoderSlots(int(sys.argv[1]), sys.argv[2]).take(2)
print("held" if slot else "none", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def gpu():
    return uuid.uuid4().hex


def test_a_closed_slot_comes_back(gpu):
    slots = DecoderSlots(os.getpid(), gpu)
    with slots.take(1):
        assert slots.take(1) is None
    with slots.take(1) as again:
        assert again is not None


def test_other_gpus_and_servers_have_their_own(gpu):
    with (
        DecoderSlots(1, gpu).take(1),
        DecoderSlots(2, gpu).take(1),
        DecoderSlots(1, gpu[1:]).take(1),
    ):
        assert DecoderSlots(1, gpu).take(1) is None


def test_a_lower_cap_counts_the_holders_under_a_higher_one(gpu):
    slots = DecoderSlots(os.getpid(), gpu)
    held = [slots.take(4) for _ in range(4)]
    held[0].close()
    held[1].close()
    assert slots.take(2) is None


def test_racing_threads_fill_the_cap_exactly(gpu):
    with ThreadPoolExecutor(16) as pool:
        taken = list(pool.map(DecoderSlots(os.getpid(), gpu).take, [5] * 32))
    assert sum(slot is not None for slot in taken) == 5


def test_processes_share_the_cap_and_a_killed_one_frees_its_slot(gpu):
    command = [sys.executable, "-c", HOLDER, str(os.getpid()), gpu]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, **pipes) for _ in range(8)]
    try:
        holders = [process for process in processes if process.stdout.readline() == "held\n"]
        assert len(holders) == 2
        slots = DecoderSlots(os.getpid(), gpu)
        assert slots.take(2) is None
        holders[0].kill()
        holders[0].wait()
        assert slots.take(2) is not None
    finally:
        for process in processes:
            process.communicate()
