"""Held pictures count against the budgets, are given back, and never cause a deadlock."""

import functools
import gc
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from tests.support import emulation, encode, jpeg, noise, on_host, opencv_decode, ultralytics
from tests.support.served.harness import wait_for
from triton_letterbox import Letterbox
from triton_letterbox.core.settings import MB
from triton_letterbox.gpu.workspace import DeviceBuffer
from triton_letterbox.pipeline import holdings
from triton_letterbox.pipeline.styles import Style
from triton_letterbox.runtime.gpu_budget import GpuMemoryError

SMALL = {"width": 48, "height": 40, "dtype": "uint8"}
LARGE = jpeg(1500, 1000)  # takes 4.3 MB


@pytest.fixture(params=emulation.EMULATED_AND_REAL)
def gpu(request):
    with emulation.gpu(request.param):
        yield


def held_mb(letterbox):
    engine = letterbox._engine
    engine.holdings.release_dropped()
    return engine.gpu_budget.held / MB, round(engine.host_budget.held / MB, 1)


def check(batch, files):
    assert batch.errors == [None] * len(files)
    for image, file in zip(on_host(batch.images), files, strict=True):
        np.testing.assert_array_equal(image, ultralytics(opencv_decode(file), 48, 40)[0])


def test_pictures_fill_half_of_the_gpu_and_then_of_the_host(gpu):
    with Letterbox(device="cuda", gpu_memory_mb=26, host_memory_mb=24, **SMALL) as letterbox:
        first, second = letterbox.decode([LARGE] * 3), letterbox.decode([LARGE, LARGE, jpeg()])
        assert held_mb(letterbox) == (12, 8.6)
        assert [error and error.code for error in second.errors] == [None, "out_of_memory", None]
        assert "raise host_memory_mb or gpu_memory_mb, or close" in second.errors[1].message
        check(first.render(), [LARGE] * 3)
        check(letterbox([LARGE]), [LARGE])
        first.close()
        assert held_mb(letterbox) == (2, 4.3)
        check(letterbox.decode([LARGE] * 2).render(), [LARGE] * 2)
        second.close()
        assert held_mb(letterbox) == (0, 0)
        assert letterbox._engine.gpu_budget.claimed <= letterbox._engine.gpu_budget.limit


def test_a_picture_that_is_larger_than_the_budget_costs_only_itself():
    with Letterbox(device="cpu", host_memory_mb=32, **SMALL) as letterbox:
        held = letterbox.decode([noise(3000, 2000), jpeg()])
    assert str(held.errors[0]) == (
        "out_of_memory: holding its picture takes 17.2 MB, and held pictures have 15.8 left of "
        "their 16: raise host_memory_mb"
    )
    assert held.errors[1] is None


def test_a_decode_that_held_pictures_leave_no_room_for_fails_at_once():
    large = jpeg(3000, 2500)
    with Letterbox(device="cpu", host_memory_mb=40, **SMALL) as letterbox:
        with letterbox.decode([noise(2500, 2000)]):
            (error,) = letterbox([large]).errors
        assert "host_memory_mb is 40, which leaves 25 beside held pictures" in error.message
        check(letterbox([large]), [large])


def test_an_image_that_held_pictures_leave_no_gpu_memory_for_goes_to_the_cpu(gpu):
    large = jpeg(3400, 2500)
    with Letterbox(device="cuda", gpu_memory_mb=26, **SMALL) as letterbox:
        with letterbox.decode([LARGE] * 2):
            check(letterbox([large]), [large])
        assert letterbox._engine.counters.drain()["fallbacks", "cuda_jpeg", "out_of_memory"] == 1


def test_collection_frees_pictures_even_in_a_thread_that_has_a_budgets_lock(gpu):
    with Letterbox(device="cuda", gpu_memory_mb=26, **SMALL) as letterbox:
        cycle = [letterbox.decode([LARGE] * 3)]
        cycle.append(cycle)
        assert held_mb(letterbox) == (10, 4.3)
        del cycle
        with letterbox._engine.gpu_budget._lock:
            gc.collect()
        letterbox([jpeg()])
        assert letterbox._engine.gpu_budget.held == letterbox._engine.host_budget.held == 0


def test_batches_of_changing_sizes_reuse_the_same_memory(gpu):
    with Letterbox(device="cuda", **SMALL) as letterbox:
        letterbox.decode([LARGE] * 2).close()
        claimed = letterbox._engine.gpu_budget.claimed
        for files in [jpeg()], [LARGE], [LARGE, jpeg()]:
            letterbox.decode(files).close()
        assert letterbox._engine.gpu_budget.claimed == claimed


@pytest.mark.parametrize("closed", ["pictures", "letterbox"])
def test_closed_pictures_cannot_be_used(closed):
    with Letterbox(device="cpu", **SMALL) as letterbox:
        held = letterbox.decode([jpeg()])
        batch = held.render()
        for _ in range(2):
            (held if closed == "pictures" else letterbox).close()
        for use in held.render, held.tiles, lambda: held.crops([[]]), lambda: held.warps([[]]):
            with pytest.raises(RuntimeError, match="pictures is closed"):
                use()
        check(batch, [jpeg()])
        assert held_mb(letterbox) == (0, 0)


def test_pictures_let_go_of_the_callers_files():
    file = bytearray(jpeg())
    with Letterbox(device="cpu", **SMALL) as letterbox:
        held = letterbox.decode([file, file[:99]])
        file.clear()  # which raises BufferError while anything has a view of it
        assert held.errors[0] is None


def test_pictures_move_to_the_host_if_another_program_has_filled_the_gpu(gpu):
    class Full(holdings._Store):
        def __init__(self, gpu):
            super().__init__(gpu)
            self.buffer = mock.Mock(DeviceBuffer, **{"reserve.side_effect": GpuMemoryError})

    with Letterbox(device="cuda", **SMALL) as letterbox:
        with mock.patch.object(holdings, "_Store", Full):
            held = letterbox.decode([LARGE])
        assert held_mb(letterbox) == (0, 4.3)
        check(held.render(), [LARGE])


def test_views_are_rendered_on_the_cpu_if_the_gpu_has_no_room_for_them(gpu):
    allocate = Style.allocate

    def only_on_the_host(self, count, on_gpu, **more):
        if on_gpu:
            raise GpuMemoryError
        return allocate(self, count, on_gpu, **more)

    with Letterbox(device="cuda", **SMALL) as letterbox:
        held = letterbox.decode([LARGE, jpeg()])
        with mock.patch.object(Style, "allocate", only_on_the_host):
            batch = held.render()
        assert isinstance(batch.images, np.ndarray)
        check(batch, [LARGE, jpeg()])


@emulation.needs_compiler
def test_a_lost_gpu_costs_the_pictures_that_it_held_and_no_later_ones():
    with emulation.gpu("emulated"), Letterbox(device="cuda", **SMALL) as letterbox:
        held = letterbox.decode([jpeg()])
        emulation.lose_the_gpu()
        with letterbox.decode([jpeg()]) as later:
            check(later.render(), [jpeg()])
        batch = held.crops([[[0, 0, 9, 9]] * 2])
        assert [error.code for error in batch.errors] == ["decoder_crashed"] * 2
        assert (batch.images == 114).all()
        held.close()
        assert held_mb(letterbox) == (0, 0)


@emulation.needs_compiler
def test_a_kernel_that_cannot_load_on_a_full_gpu_moves_its_call_to_the_cpu():
    with emulation.gpu("emulated"), Letterbox(device="cuda", **SMALL) as letterbox:
        with mock.patch.object(letterbox._engine.gpu.cupy, "RawModule", side_effect=GpuMemoryError):
            check(letterbox.decode([jpeg()]).render(), [jpeg()])
        assert letterbox._engine.counters.drain()["fallbacks", "gpu", "out_of_memory"] == 1


def test_small_pictures_pass_a_large_one_that_waits_for_room_only_so_often():
    with Letterbox(device="cpu", host_memory_mb=32) as letterbox, ThreadPoolExecutor(2) as pool:
        shared = letterbox._engine.holdings
        patiently = functools.partial(shared.reserve, on_gpu=False, is_patient=True)
        first, large = patiently({0: 2 * MB}), pool.submit(patiently, {0: 15 * MB})
        wait_for(lambda: shared._waiting)
        for _ in range(holdings._MOST_PASSES):
            shared.release(patiently({0: 2 * MB}))
        late = pool.submit(patiently, {0: 2 * MB})
        wait_for(lambda: len(shared._waiting) == 2)
        shared.release(first)
        assert large.result(60).on_host == {0: 15 * MB} and not late.done()
        shared.release(large.result())
        assert late.result(60).on_host == {0: 2 * MB}


def _render_in_a_child(letterbox, held):
    check(held.render(), [jpeg()])
    held.close()
    check(letterbox.decode([LARGE]).render(), [LARGE])
    assert held_mb(letterbox) == (0, 0)


def test_a_forked_child_keeps_the_pictures_and_decodes_more():
    with Letterbox(device="cpu", **SMALL) as letterbox, letterbox.decode([jpeg()]) as held:
        context = multiprocessing.get_context("fork")
        child = context.Process(target=_render_in_a_child, args=(letterbox, held))
        child.start()
        child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("where", ["cpu", *emulation.EMULATED_AND_REAL])
def test_16_threads_that_hold_pictures_while_they_decode_more_all_finish(where):
    """Together they want several times both budgets, and none lets go before all have asked."""
    files = [jpeg(700, 500), encode(noise(600, 400), "PNG"), encode(noise(500, 400), "BMP")]
    expected = [ultralytics(opencv_decode(file), 48, 40)[0] for file in files]
    barrier = threading.Barrier(16, timeout=120)

    def work(letterbox):
        codes = []
        for _ in range(2):
            with letterbox.decode(files) as first:
                barrier.wait()
                with letterbox.decode(files) as second:
                    batches = first.render(), second.render(), letterbox(files)
                    barrier.wait()
            assert batches[-1].errors == [None] * 3
            for batch in batches:
                codes += [error and error.code for error in batch.errors]
                for image, error, right in zip(
                    on_host(batch.images), batch.errors, expected, strict=True
                ):
                    np.testing.assert_array_equal(image, 114 if error else right)
        return codes

    device = "cpu" if where == "cpu" else "cuda"
    with (
        emulation.gpu("real" if where == "cpu" else where),
        Letterbox(device=device, gpu_memory_mb=26, host_memory_mb=56, **SMALL) as letterbox,
        ThreadPoolExecutor(16) as pool,
    ):
        codes = [code for each in pool.map(work, [letterbox] * 16) for code in each]
        assert set(codes) == {None, "out_of_memory"}
        assert held_mb(letterbox) == (0, 0)
