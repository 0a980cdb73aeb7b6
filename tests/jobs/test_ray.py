"""Jobs on a real cluster of two nodes, on the GPU if there is one."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

import letterbox_client.datasets
from benchmarks import local_ray
from tests.client.datasets.web_server import web_server
from tests.client.datasets.writers import tar_bytes
from tests.jobs import ray_cluster
from tests.jobs.ray_cluster import (
    DEVICE,
    ON_THE_DEVICE,
    as_on_this_device,
    plain_error,
    ray,
    rows_of,
)
from tests.support import ROOT, encode, jpeg, onnx_models, scenes
from tests.support.served.harness import wait_for
from triton_letterbox import Detector, Letterbox
from triton_letterbox.postprocess.candidates import to_host
from triton_letterbox.ray import Detect, Preprocess, read_records, records, share_model

pytestmark = pytest.mark.timeout(600)

NOT_UTF8 = os.fsdecode(b"caf\xe9")


def picture(number):
    """No two have the same results."""
    return encode(np.roll(scenes.with_objects(number), -number, axis=1)[: 150 - number % 7], "PNG")


def in_order(rows):
    return sorted(rows, key=lambda row: (row["input"], row["index"] or 0))


def expected_rows(inputs, model, **settings):
    """What `Detector` finds in the records that are read in this process."""
    read = list(letterbox_client.datasets.read_records(*inputs))
    with Detector(model, device=DEVICE, **settings) as detector:
        rows = rows_of(detector([record.data for record in read]))
    for row, record in zip(rows, read, strict=True):
        row |= {"input": str(record.file), "name": record.name}
        row |= {n: row[n].replace("\udce9", r"\udce9") for n in ("input", "name") if row[n]}
        row |= {"index": record.index, "offset": record.offset}
        row["error"] = plain_error(record.error) or row["error"]
    return as_on_this_device(in_order(rows))


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster.two_nodes() as cluster:
        yield cluster


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A relative path to images and shards, some of them bad and some with names in Latin-1."""
    monkeypatch.chdir(tmp_path)
    (folder := Path("data")).mkdir()
    for number, name in enumerate(["a", "b", "c", NOT_UTF8]):
        (folder / f"{name}.png").write_bytes(picture(number))
    (folder / "empty.jpg").touch()
    (folder / "half.jpg").write_bytes(jpeg()[:900])
    shard = tar_bytes([(f"{NOT_UTF8}{number}.png", picture(number)) for number in range(4, 12)])
    (folder / "whole.tar").write_bytes(shard)
    (folder / "cut.tar").write_bytes(shard[: len(shard) // 2])
    return folder


@pytest.fixture
def model(tmp_path):
    return onnx_models.finder(tmp_path / "model" / "finder.onnx", "segment")


def test_detect_equals_detector_through_parquet_with_a_model_that_no_node_has(
    cluster, folder, model, tmp_path
):
    (labels := model.with_name("names.txt")).write_text("rot\ngrün\nblau\n")
    second = onnx_models.yolo(model.with_name("second.onnx"), "classify")
    onnx_models.yolo(model, "segment", external_data="weights.bin")
    settings = {"labels": labels, "second_model": second, "confidence": 0.1}
    expected = expected_rows([folder], model, **settings)
    assert any("grün" in row["labels"] for row in expected)
    shared = share_model(model, **settings)
    shutil.rmtree(model.parent)
    found = read_records(folder, override_num_blocks=3).map_batches(
        Detect,
        fn_constructor_args=[shared],
        batch_size=2,
        compute=ray.data.ActorPoolStrategy(
            size=1, max_concurrent_calls_per_actor=2, enable_true_multi_threading=True
        ),
        **ON_THE_DEVICE,
    )
    found.write_parquet(str(out := tmp_path / "out"))
    assert in_order(pq.read_table(out).to_pylist()) == expected
    assert in_order(ray.data.read_parquet(str(out)).take_all()) == expected


@pytest.mark.parametrize("stride", [None, 16])
def test_preprocess_equals_letterbox_through_parquet(cluster, folder, tmp_path, stride):
    paths = [str(folder.absolute() / name) for name in ("a.png", "half.jpg", "b.png", "c.png")]
    settings = {"width": 96, "height": 96, "stride": stride}
    tensors = ray.data.read_binary_files(paths, include_paths=True).map_batches(
        Preprocess,
        fn_constructor_kwargs=settings,
        batch_size=2,
        compute=ray.data.ActorPoolStrategy(size=1),
        **ON_THE_DEVICE,
    )
    tensors.write_parquet(str(out := tmp_path / "out"))
    (got,) = ray.data.read_parquet(str(out)).iter_batches(batch_size=4)
    assert sorted(got["path"]) == sorted(paths)
    with Letterbox(device=DEVICE, **settings) as letterbox:
        for row, path in enumerate(got["path"]):
            batch = letterbox([Path(path).read_bytes()])
            assert got["error"][row] == plain_error(batch.errors[0])
            for name in "images", "shift", "scale", "source_size":
                expected = to_host(getattr(batch, name))[0]
                np.testing.assert_array_equal(got[name][row], expected, strict=True)


def test_an_actor_keeps_to_the_cores_and_the_gpus_that_it_was_given(cluster, model):
    @ray.remote(num_cpus=1)
    class Actor:
        def start(self, **settings):
            pipeline = Detect(model, **settings)._detector._pipeline
            processes = psutil.Process(), *psutil.Process().children()
            threads = (thread.id for process in processes for thread in process.threads())
            return pipeline.summaries, {frozenset(os.sched_getaffinity(n)) for n in threads}

    actor = Actor.remote()
    summaries, cores = ray.get(actor.start.remote())
    assert summaries == ["'finder.onnx' runs on the CPU, in 1 threads"]
    assert cores == {frozenset(os.sched_getaffinity(0))}
    with pytest.raises(ValueError, match="Ray gave this actor no GPU: give num_gpus"):
        ray.get(actor.start.remote(device="cuda"))
    ray.kill(actor)


class Stalling(Detect):
    """On the node `doomed`, it notes its processes and hangs in its second batch.

    The other actors wait until that one has started again elsewhere, or they would do all the work.
    """

    def __init__(self, model, doomed, note):
        super().__init__(model)
        node = ray.get_runtime_context().get_node_id()
        note.with_name(f"{node}.started").touch()
        self.is_doomed, self.note, self.batches = node == doomed, note, 0

    def __call__(self, batch):
        found = super().__call__(batch)
        self.batches += 1
        if self.is_doomed and self.batches == 2:
            pids = [each.pid for each in (psutil.Process(), *psutil.Process().children())]
            self.note.with_suffix(".part").write_text(json.dumps(pids))
            self.note.with_suffix(".part").rename(self.note)
            time.sleep(600)
        while not self.is_doomed and len([*self.note.parent.glob("*.started")]) < 3:
            time.sleep(0.1)
        return found


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_every_record_comes_once_when_a_node_is_killed_in_the_middle(cluster, model, tmp_path):

    (folder := tmp_path / "shards").mkdir()
    for shard in range(12):
        # No GPU decodes a BMP file, so there are decoder workers on every machine.
        members = [(f"{n}.png", picture(8 * shard + n)) for n in range(7)]
        members.append(("7.bmp", encode(scenes.with_objects(shard), "BMP")))
        (folder / f"{shard}.tar").write_bytes(tar_bytes(members))
    (doomed,), note = cluster.worker_nodes, tmp_path / "pids.json"
    found = read_records(folder, override_num_blocks=12).map_batches(
        Stalling,
        fn_constructor_args=[share_model(model), doomed.node_id, note],
        batch_size=8,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=0,
        resources={"actors": 1},
        **ON_THE_DEVICE,
    )
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(found.take_all)
        while not (note.exists() or job.done()):
            time.sleep(0.1)
        assert not job.done(), job.result()
        actor, *workers = map(psutil.Process, json.loads(note.read_text()))
        assert workers and actor in ray_cluster.processes_of(doomed)
        cluster.remove_node(doomed, allow_graceful=False)
        cluster.add_node(**ray_cluster.NODE)
        rows = job.result()
    assert in_order(rows) == expected_rows([folder], model)
    wait_for(lambda: not any(map(is_running, (actor, *workers))))


def run_the_example(folder, model, out):
    command = [sys.executable, ROOT / "examples/ray_job.py", folder, "--model", model]
    subprocess.run([*command, "--out", out, "--set", "classes", "red,blue"], check=True)
    expected = expected_rows([folder], model, classes="red,blue")
    assert in_order(pq.read_table(out).to_pylist()) == expected


def test_the_example_runs_on_a_cluster(cluster, folder, model, monkeypatch, capfd):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    run_the_example(folder, model.relative_to(Path.cwd()), Path("out"))
    assert f"existing Ray cluster at address: {cluster.address}" in capfd.readouterr().err


def test_the_example_runs_on_a_laptop(folder, model, capfd):
    with local_ray.isolated():
        run_the_example(folder, model, Path("out"))
    assert "Started a local Ray instance" in capfd.readouterr().err


def test_workers_read_urls_and_a_lasting_failure_of_the_store_fails_the_job(cluster, folder):
    with web_server(folder) as web:
        data = read_records(f"{web.url}/{{a.png,whole.tar}}", override_num_blocks=1)
        local = letterbox_client.datasets.read_records(folder / "a.png", folder / "whole.tar")
        assert [(row["input"], row["bytes"]) for row in data.take_all()] == [
            (f"{web.url}/{record.file.name}", record.data) for record in local
        ]
        web.fault = lambda request: 403
        with pytest.raises(letterbox_client.datasets.StorageError, match="403"):
            data.take_all()


def tasks_for(*inputs, parallelism, key=None, max_bytes=1 << 30):
    files = list(letterbox_client.datasets.Files(inputs))
    source = records.RecordsDatasource(files, records._Reader(Path.cwd(), key, max_bytes))
    return source.get_read_tasks(parallelism)


def test_small_files_share_a_task_and_a_large_shard_has_its_own(tmp_path):
    for number in range(100):
        (tmp_path / f"{number:03}.jpg").write_bytes(b"x" * 1000)
    for name in "a.tar", "b.tar":
        (tmp_path / name).write_bytes(tar_bytes([("0.jpg", b"x" * 120_000)]))
    tasks = tasks_for(tmp_path, parallelism=6)
    *of_images, first, second = (sum(map(len, task())) for task in tasks)
    assert (sum(of_images), first, second) == (100, 1, 1) and len(of_images) <= 3


def test_a_shard_is_read_in_blocks_of_bounded_size(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([(f"{n}.jpg", b"x" * (1 << 20)) for n in range(70)]))
    (task,) = tasks_for(tmp_path, parallelism=8)
    assert [len(block) for block in task()] == [32, 32, 6]


def test_a_node_without_the_drivers_folder_fails_its_task(folder):
    (task,) = tasks_for(folder, parallelism=1)
    (folder / "a.png").unlink()
    assert next(task())["error"][0]["code"].as_py() == "unreadable"
    shutil.rmtree(folder)
    with pytest.raises(letterbox_client.datasets.StorageError, match="a disk that every node has"):
        next(task())
