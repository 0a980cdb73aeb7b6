"""The worker processes that read a large job's inputs."""

import functools
import itertools
import os
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from letterbox_client.datasets import Files, Part, StorageError, read_ahead
from tests.cli.jobs import contents, pictures, run, tar_of, write_set
from tests.cli.test_resume import stop_behind
from triton_letterbox.cli.job import readers
from triton_letterbox.cli.job.ledger import content_of


@pytest.fixture(autouse=True)
def every_input_is_large(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(readers, "_FEW_IMAGES", 0)
    monkeypatch.setattr(readers, "_SMALL_SHARD", 0)


def facts(records):
    return [(str(r), r.data, r.stamp, str(r.error), content_of(r)) for r in records]


def reading(*inputs, part=None):
    files = Files(inputs, part=part or Part(0, 1))
    return files, functools.partial(files.read, key=None, max_bytes=6 << 20)


def pids(pool):
    return [worker._process.pid for worker in pool._workers]


@pytest.mark.parametrize("inputs", [["in", "in/a0000.jpg", "in/a0000.jpg"], ["in/b.tar"]])
def test_workers_give_what_this_process_reads(inputs):
    write_set("in", 70, 600)
    for name, size in ("a0.jpg", 3 << 20), ("a1.jpg", 5 << 20), ("a2.jpg", 7 << 20), ("a3.jpg", 0):
        Path("in", name).write_bytes(os.urandom(size))
    Path("in/a4.jpg").symlink_to("nowhere")
    Path("in/cut.tar").write_bytes(tar_of(pictures(9))[:5000])
    files, read = reading(*inputs, part=Part(1, 2) if len(inputs) == 1 else None)
    given = list(files)
    with closing(readers.Readers(read)) as pool:
        records = list(read_ahead(given, pool.read, pool.read_run))
        started = pids(pool)
    assert facts(records) == facts(itertools.chain(*map(read, given)))
    assert {id(record.file) for record in records} == {*map(id, given)}
    assert started and not any(map(psutil.pid_exists, started))


def test_a_buffer_is_used_again_only_when_its_records_are_gone():
    write_set("in", 0, 3000)
    (shard,), read = reading("in/b.tar")
    with closing(readers.Readers(read)) as pool:
        kept = list(itertools.islice(pool.read(shard), 0, None, 1000))
        assert facts(kept) == facts(itertools.islice(read(shard), 0, None, 1000))
        del kept
        assert 3 < len(pool._free_buffers) < 7  # There were twelve answers.


def test_a_worker_that_is_killed_loses_no_record(caplog):
    write_set("in", 0, 600)
    (shard,), read = reading("in/b.tar")
    with closing(readers.Readers(read)) as pool:
        first = next(records := pool.read(shard))
        psutil.Process(*pids(pool)).kill()
        assert facts([first, *records]) == facts(read(shard))
    assert "the reading worker ended with SIGKILL" in caplog.text


def failing_behind_three(file, key=None):
    yield from itertools.islice(reading(file)[1](file), 3)
    raise StorageError("the store is gone")


def test_a_failure_of_the_store_comes_behind_the_records_before_it():
    write_set("in", 0, 9)
    seen = []
    with closing(readers.Readers(failing_behind_three)) as pool:
        with pytest.raises(StorageError, match="the store is gone"):
            seen.extend(record.index for record in pool.read(Path("in/b.tar")))
        assert seen == [0, 1, 2] and pool._workers[0].alive


def test_a_job_is_resumed_inside_a_shard_that_a_worker_reads():
    write_set("in", 40, 300)
    words = "in", "--no-previews", "--no-tensors", "--width=16", "--height=16", "--out=out"
    run(*words)
    unbroken = contents("out")
    stop_behind(290)
    run(*words, "--resume")
    assert contents("out") == unbroken


def test_a_server_gets_the_same_bytes_from_a_worker(triton, monkeypatch):
    write_set("in", 9, 9)
    words = "in", "--model=detect", "--url", triton.address.url("grpc")
    run(*words, "--out=workers")
    monkeypatch.setattr(readers, "_FEW_IMAGES", 99)
    monkeypatch.setattr(readers, "_SMALL_SHARD", 1 << 30)
    run(*words, "--out=threads")
    assert contents("workers") == contents("threads")
