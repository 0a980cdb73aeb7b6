"""`run` from disk to disk, beside `Detector` on the same files in memory, and Ray on them."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.model import confidence_for
from benchmarks.report import Cell, Rows, Run, Table, add_row
from triton_letterbox import Detector
from triton_letterbox.core.settings import MB

WORKLOAD = "coco"
RATE, WHOLE = "Images per second", "Whole time, s"
_IN_MEMORY = "Detector, on files in memory"
_IN_A_SHARD = 2500
_LOOK_EVERY_S, _WEIGH_EVERY_S = 0.01, 0.5


@contextlib.contextmanager
def _on_disk(run: Run) -> Iterator[tuple[Path, float]]:
    """Yield a folder of `run.files` copies of the workload's files, and the confidence for them."""
    files = run.workloads[WORKLOAD]
    with Detector(run.models[0], device=run.device, **run.settings) as detector:
        confidence = confidence_for(detector, files)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "photos")).mkdir()
        with ThreadPoolExecutor() as pool:
            paths = (folder / f"{number:07}.jpg" for number in range(run.files))
            list(pool.map(Path.write_bytes, paths, itertools.cycle(files)))
        yield folder, confidence


def _in_tars(paths: Sequence[Path], folder: Path) -> Path:
    def pack(first: int) -> None:
        with tarfile.open(folder / f"{first:07}.tar", "w", format=tarfile.GNU_FORMAT) as tar:
            for path in paths[first : first + _IN_A_SHARD]:
                tar.add(path, path.name)

    folder.mkdir()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(pack, range(0, len(paths), _IN_A_SHARD)))
    return folder


def _detector(run: Run, paths: Sequence[Path], confidence: float) -> dict[str, Cell]:
    with ThreadPoolExecutor() as pool:
        files = list(pool.map(Path.read_bytes, paths))
    with Detector(run.models[0], device=run.device, **run.settings) as detector:
        detector(files[: 4 * run.batch])
        start = time.perf_counter()
        detector(files, confidence=confidence)
        return {RATE: len(files) / (time.perf_counter() - start)}


def _command(run: Run, confidence: float, count: int, *words: str | Path) -> dict[str, Cell]:
    """Time `run` on `count` images. Its rate is from its first line to its last."""
    settings = {**run.settings, "device": run.device, "confidence": confidence}
    options = [f"--{name}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "triton_letterbox", "run", *words, *options]
        lines, start = Path(out, "results.jsonl"), time.perf_counter()
        first = last = weighed = 0.0
        size, resident = 0, []
        with psutil.Popen([*command, f"--model={run.models[0]}", f"--out={out}"], stdout=2) as job:
            while job.poll() is None:
                time.sleep(_LOOK_EVERY_S)
                now = time.perf_counter()
                with contextlib.suppress(FileNotFoundError, psutil.Error):
                    if (grown := lines.stat().st_size) > size:
                        size, first, last = grown, first or now, now
                        if now > weighed + _WEIGH_EVERY_S:
                            weighed = now
                            resident.append(job.memory_info().rss / MB)
        whole = time.perf_counter() - start
        if job.returncode:
            raise subprocess.CalledProcessError(job.returncode, command)
        with lines.open("rb") as file:
            if (written := sum(1 for _ in file)) != count:
                raise RuntimeError(f"it wrote {written} lines, and not {count}")
    half = (len(resident) + 1) // 2
    return {
        RATE: count / (last - first),
        "First line, s": first - start,
        WHOLE: whole,
        "Peak MB, first half": max(resident[:half]),
        "Second half": max(resident[half - 1 :]),
    }


def from_disk_to_disk(run: Run) -> list[Table]:
    rows: Rows = {}
    with _on_disk(run) as (folder, confidence):
        paths, job = sorted(folder.iterdir()), functools.partial(_command, run, confidence)
        add_row(rows, _IN_MEMORY, functools.partial(_detector, run, paths, confidence))
        add_row(rows, "run --no-previews", lambda: job(len(paths), folder, "--no-previews"))
        tars = _in_tars(paths, folder.with_name("tars"))
        add_row(rows, "The same, from tars", lambda: job(len(paths), tars, "--no-previews"))
        fifth = len(paths[::5])
        add_row(rows, "With previews, on a fifth", lambda: job(fifth, folder, "--shard=0/5"))
    for row in rows.values():
        if RATE in row and RATE in rows[_IN_MEMORY]:
            row["Share of Detector"] = float(row[RATE]) / float(rows[_IN_MEMORY][RATE])
    return [Table(f"From {run.files:,} files to results.jsonl", rows)]


def on_ten_times_the_records(run: Run) -> list[Table]:
    """Time `run` on the files, and on ten hard links to each in folders of the same size."""
    rows: Rows = {}
    with _on_disk(run) as (folder, confidence):

        def link(copy: Path) -> None:
            copy.mkdir(parents=True)
            for name in os.listdir(folder):  # noqa: PTH208
                os.link(folder / name, copy / name)

        with ThreadPoolExecutor() as pool:
            list(pool.map(link, (folder.with_name("links") / str(n) for n in range(10))))
        for count, given in (run.files, folder), (10 * run.files, folder.with_name("links")):
            job = functools.partial(_command, run, confidence, count, given, "--no-previews")
            add_row(rows, f"{count:,} files", job)
    return [Table("run --no-previews", rows)]


def with_ray(run: Run) -> list[Table]:
    from benchmarks.ray_data import beside_read_images

    with _on_disk(run) as (folder, confidence):
        return beside_read_images(folder, run.models[0], confidence, run.on_gpu, run.settings)
