"""The budgets of GPU and host memory, among threads and instances."""

import os
import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

from triton_letterbox.core.settings import MB
from triton_letterbox.runtime.gpu_budget import PAGE_BYTES, GpuBudget, rounded, rounded_down
from triton_letterbox.runtime.host_budget import HostBudget
from triton_letterbox.runtime.share import Share


class SlowToRelease:
    """A holder whose `release` lasts until the test ends it, as nvImageCodec's takes seconds."""

    def __init__(self):
        self.claim, self.has_begun, self.may_end = 0, threading.Event(), threading.Event()

    def release(self):
        self.has_begun.set()
        assert self.may_end.wait(60)


def acquire(budget, holder, megabytes):
    return budget.acquire(megabytes * MB, lambda each: each is holder, lambda: holder)


@pytest.mark.parametrize("cause", ["eviction", "release_idle"])
def test_a_slow_release_holds_up_only_those_who_need_its_memory(cause):
    budget = GpuBudget(40 * MB)
    slow, busy, small, large, late = (SlowToRelease() for _ in range(5))
    acquire(budget, busy, 4)
    budget.give_back(acquire(budget, slow, 20))
    with ThreadPoolExecutor(4) as pool:
        try:
            if cause == "eviction":
                first = pool.submit(acquire, budget, large, 18)
            else:
                first = pool.submit(budget.release_idle)
            assert slow.has_begun.wait(60)
            pool.submit(budget.give_back, busy).result(10)
            assert pool.submit(acquire, budget, busy, 4).result(10) is busy
            if cause == "release_idle":
                assert pool.submit(acquire, budget, small, 2).result(10) is small
            # Its memory is not free yet, so it must not be promised to anyone else.
            waiting = pool.submit(acquire, budget, late, 16)
            assert not wait([first, waiting], 0.2).done
        finally:
            slow.may_end.set()
        assert waiting.result(10) is late
        first.result(10)
    assert slow.claim == 0
    assert budget.claimed == sum(each.claim for each in (busy, small, large, late))


def test_a_holder_is_not_handed_out_in_the_middle_of_its_release():
    budget, slow = GpuBudget(40 * MB), SlowToRelease()
    budget.give_back(acquire(budget, slow, 2))
    with ThreadPoolExecutor(2) as pool:
        pool.submit(budget.release_idle)
        assert slow.has_begun.wait(60)
        again = pool.submit(acquire, budget, slow, 4)
        is_waiting = not wait([again], 0.2).done
        slow.may_end.set()
        assert is_waiting and again.result(10) is slow
    assert budget.claimed == slow.claim == 4 * MB


def test_rounding():
    for size in (1, PAGE_BYTES, PAGE_BYTES + 1, 33 * MB, 300 * MB, 2**31 - 1):
        assert size <= rounded(size) <= max(size * 9 / 8, size + PAGE_BYTES)
        assert rounded(rounded_down(size)) == rounded_down(size) <= max(size, PAGE_BYTES)


def test_claims_stay_within_the_limit_among_threads():
    budget, holders = GpuBudget(40 * MB), []

    def new():
        holders.append(
            SimpleNamespace(claim=0, release=lambda: None, kind=len(holders) % 2, id=len(holders))
        )
        return holders[-1]

    def work(seed):
        need = random.Random(seed).randrange(1, 40 * MB)
        holder = budget.acquire(need, lambda holder: holder.kind == seed % 2, new)
        time.sleep(0.001)
        is_within = holder.claim >= need and budget.claimed <= budget.limit
        budget.give_back(holder)
        return is_within

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(300)))
    assert budget.claimed == sum(holder.claim for holder in holders)


def test_instances_share_one_host_budget_and_each_may_use_all_of_it():
    share = Share(uuid.uuid4().hex, in_all=3)
    budgets, in_use = [HostBudget(900, os.getpid(), share) for _ in range(3)], {}

    def work(seed):
        need = random.Random(seed).choice([10, 200, 301, 900])
        with budgets[seed % 3].reserve(need):
            in_use[seed] = need
            time.sleep(0.002)
            total = sum(in_use.copy().values())
            del in_use[seed]
        return total

    with ThreadPoolExecutor(9) as pool:
        assert max(pool.map(work, range(120))) == 900


@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize("waiting_need", [700, 1000])
def test_small_needs_pass_a_large_one_that_waits_and_it_still_finishes(instances, waiting_need):
    share = Share(uuid.uuid4().hex, in_all=instances)
    budgets = [HostBudget(1000, os.getpid(), share) for _ in range(instances)]
    running, waiting, other = (budgets * 3)[:3]
    is_over = threading.Event()

    def use(budget, need):
        with budget.reserve(need):
            time.sleep(0.002)

    def keep_using(budget):
        while not is_over.is_set():
            use(budget, 10)
            time.sleep(0.001)  # as between two batches

    with ThreadPoolExecutor(5) as pool:
        try:
            with running.reserve(700):
                large = pool.submit(use, waiting, waiting_need)
                assert not wait([large], 0.2).done
                for budget in running, waiting, other:
                    pool.submit(use, budget, 10).result(10)
                streams = [pool.submit(keep_using, each) for each in (running, waiting, other)]
            large.result(30)
        finally:
            is_over.set()
    assert all(stream.exception() is None for stream in streams)
