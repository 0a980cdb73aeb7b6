"""A server in production: its probe, its end, and many loads and unloads."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from letterbox_client import Client
from tests.cli.test_serve import serve
from tests.support import (
    HAS_GPU,
    alone_on_a_gpu,
    assert_row,
    faulty,
    gpu_memory,
    jpeg,
    lossless,
    scene,
)
from tests.support.served.detectors import add_detect, add_detector, with_rectangle
from tests.support.served.harness import (
    EXPLICIT_LOADING,
    Triton,
    add_model,
    command,
    paused,
    serving,
    wait_for,
)
from triton_letterbox.modelspec import repository
from triton_letterbox.triton import allocator


def health(address, *options):
    ports = f"--http-port={address.http_port}", f"--metrics-port={address.metrics_port}"
    done = command("health", *ports, *options)
    return done.returncode, done.stdout + done.stderr


def test_health_tries_each_model_of_ours(models):
    add_detector(models)
    add_detect(models)
    repository.write(models, {"preset": "dali"}, "as-dali")
    with serving(models) as triton:
        assert health(triton.address) == (0, "healthy: as-dali, detect\n")
        assert triton.metric("images_total", model="as-dali") == 2


@pytest.mark.parametrize("victim", ["letterbox", "finder"])
def test_health_sees_a_hung_or_dead_model_that_triton_calls_ready(models, victim):
    add_model(models, instances=2)
    add_detector(models)
    add_detect(models)
    with serving(models, "--exit-timeout-secs=0") as triton:
        one = next(each for each in triton.instances() if f"/{victim}/" in each.cmdline()[1])
        with paused(one):
            assert health(triton.address, "--timeout-s=5")[0] == 1
        one.kill()
        wait_for(lambda: faulty.has_ended(one))
        with triton.client() as client:
            assert client.is_server_ready() and client.is_model_ready(victim)
        said = f"unhealthy: the process {one.pid} of a Python model has died\n"
        assert health(triton.address) == (1, said)


def test_health_without_a_server_or_a_model(models):
    add_model(models)
    with serving(models, EXPLICIT_LOADING) as triton:
        assert health(triton.address) == (
            1,
            "unhealthy: the server's metrics show no letterbox or detect model\n",
        )
    status, said = health(triton.address)
    assert (status, said.count("\n"), "Connection refused" in said) == (1, 1, True)


@pytest.mark.parametrize("model", ["letterbox", "detect", "ensemble"])
def test_sigterm_lets_the_requests_in_flight_finish(models, scheme, model, capfd):
    add_detector(models)
    if model == "detect":
        add_detect(models, edits=[("count: 1", "count: 2")])
    elif model == "ensemble":
        repository.write_ensemble(models, {"detector": "finder"})
    else:
        add_model(models, instances=2)
    output = {"letterbox": "shift", "detect": "count", "ensemble": "output0"}[model]
    file = with_rectangle((320, 200), (10, 20, 90, 80), format="BMP")[0]
    with (
        serve("--model-repository", models) as (process, server, _),
        ThreadPoolExecutor(24) as pool,
    ):
        triton = Triton.of(server)
        first_step = "detect" if model == "detect" else "letterbox"

        def call():
            return triton.call([file], scheme, model, outputs=[output]).as_numpy(output)

        # Stopped workers keep both instances inside a batch, with the other requests in the queue.
        expected = [call(), call()][0]
        with paused(*faulty.workers(server.pid)):
            calls = []
            for _ in range(2):
                calls.append(pool.submit(call))
                time.sleep(0.3)
            calls += [pool.submit(call) for _ in range(22)]
            wait_for(
                lambda: triton.metric("nv_inference_pending_request_count", model=first_step) >= 22
            )
            process.send_signal(signal.SIGTERM)
            time.sleep(1.5)
            assert not any(each.done() for each in calls)
        assert all((each.result() == expected).all() for each in calls)
        triton.close()
        assert process.wait(60) == 0
    log = capfd.readouterr().err
    print(log)  # pytest would show only its first lines, and the last ones tell which model hung
    assert "ran out of time" not in log


def test_an_instance_that_hangs_as_it_ends_does_not_stall_the_unload(models):
    add_model(models)
    with (models / "letterbox/1/model.py").open("a") as program:
        program.write("    def finalize(self):\n        super().finalize()\n")
        program.write("        __import__('time').sleep(600)\n")
    with serving(models, EXPLICIT_LOADING, "--load-model=letterbox") as triton:
        triton.unload("letterbox")
        wait_for(lambda: not triton.instances())


def test_an_idle_http_client_does_not_fail_the_stop():
    with (
        serve("--", "--exit-timeout-secs=1") as (process, server, _),
        Client(Triton.of(server).address.url("http")) as client,
    ):
        client([jpeg()])
        process.terminate()
        assert process.wait(60) == 0


def held_names(pid):
    """Decoder slots and shares of the host's budget are names of sockets."""
    lines = Path("/proc/net/unix").read_text().splitlines()
    return [line for line in lines if "@triton-letterbox/" in line and f"/{pid}/" in line]


def gpu_mb():
    return gpu_memory().used >> 20 if HAS_GPU else 0


@alone_on_a_gpu
@pytest.mark.timeout(600)
def test_twenty_loads_and_unloads_leave_nothing_behind(models, monkeypatch):
    # `serve` has glibc keep freed memory, up to a bound, which would hide a small leak.
    monkeypatch.setattr(allocator, "ENVIRONMENT", {"MALLOC_MMAP_THRESHOLD_": "131072"})
    add_model(models, max_decoders_per_gpu=1, width=320, height=320)
    pixels = scene(300, 200)
    files, used = [jpeg(), *(lossless(kind, pixels) for kind in ("png", "jp2", "bmp"))], []
    # Triton would keep up to 8 gRPC responses for reuse, and so grow by 5 MB at random loads.
    with serving(models, EXPLICIT_LOADING, "--grpc-infer-allocation-pool-size=0") as triton:
        server = psutil.Process(triton.pid)
        for _ in range(20):
            triton.load("letterbox")
            batch = triton.infer(files)
            for row, source in enumerate([files[0], pixels, pixels, pixels]):
                assert_row(batch, row, source)
            assert batch.info[2]["decoder"] == ("nvimgcodec" if HAS_GPU else "cpu")  # the one slot
            family = server.children(recursive=True)
            assert faulty.workers(triton.pid)
            triton.unload("letterbox")
            wait_for(lambda f=family: all(map(faulty.has_ended, f)) and not server.children())
            wait_for(lambda: not any("/dev/shm" in part.path for part in server.memory_maps()))
            assert not held_names(triton.pid)
            used.append(
                (server.memory_info().rss >> 20, gpu_mb(), server.num_fds(), server.num_threads())
            )
        assert "Traceback" not in triton.log
    print("MB, GPU MB, files and threads of the server:", used)
    # Each load takes hundreds of MB, so these margins are for noise, and not for a leak.
    for values, margin in zip(zip(*used, strict=True), (16, 16, 2, 2), strict=True):
        assert min(values[-5:]) <= max(values[:5]) + margin, used


@pytest.mark.parametrize("victim", ["letterbox", "finder"])
def test_health_forgets_a_dead_instance_once_its_model_is_reloaded(models, victim):
    add_model(models, instances=2, width=64, height=64)
    add_detector(models)
    add_detect(models, output_memory="host")  # a GPU tensor for a dead model may wait for ever
    loads = [f"--load-model={name}" for name in ("letterbox", "finder", "detect")]
    file = with_rectangle((90, 60), (10, 20, 40, 50))[0]

    def reload(name):
        triton.unload(name)
        triton.load(name)

    with serving(models, EXPLICIT_LOADING, *loads, "--exit-timeout-secs=0") as triton:
        for _ in range(2):  # the second time, the remains of the first load must not hide it
            live = [each for each in triton.instances() if not faulty.has_ended(each)]
            its_own = [each for each in live if f"/{victim}/" in each.cmdline()[1]]
            one = max(its_own, key=psutil.Process.create_time)
            one.kill()
            # A request to the dead instance is what keeps Triton from ever freeing it.
            with pytest.raises(InferenceServerException, match="not healthy"):
                for _ in range(4):
                    triton.call([file], model="detect" if victim == "finder" else victim)
            if victim == "finder":
                reload("letterbox")
            said = f"unhealthy: the process {one.pid} of a Python model has died\n"
            assert health(triton.address) == (1, said)
            reload(victim)
            assert one.status() == psutil.STATUS_ZOMBIE
            assert health(triton.address) == (0, "healthy: detect, letterbox\n")
        triton.unload("letterbox")
        wait_for(lambda: health(triton.address) == (0, "healthy: detect\n"))
