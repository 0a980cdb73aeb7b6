"""Scan shards of each format with bad records planted: python -m tests.big_scan 100000

It fails unless `scan` finds exactly those. It prints the memory of the command, and of the server
that it starts, in each fifth of the run.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tests.client.datasets.writers import SETS, packed
from tests.support import encode, half, jpeg, scene

_SHARDS, _BAD_SHARE, _WORKER_MB = 8, 0.003, 100
_AHEAD_MB = 16  # What has been read ahead rises and falls by one shard's share.


def write_set(folder, suffix, count):
    """Returns what was planted, as `scan` should report it."""
    chance = random.Random(suffix)
    good = [jpeg(112 - n % 9, 112, seed=n) for n in range(98)]
    good += [encode(scene(40, 30), format) for format in ("PNG", "BMP")]
    bad = [(b"", "empty"), (b"<html>not found</html>", "unknown_format")]
    bad += [(half(file), "truncated") for file in good[-3:]]
    paths = [folder / f"train-{n}{suffix}" for n in range(_SHARDS)]
    shards = {path: chance.choices(good, k=count // _SHARDS) for path in paths}
    planted = []
    for number, images in enumerate(shards.values()):
        others = chance.sample(range(len(images)), int(_BAD_SHARE * len(images)))
        for index in sorted({0, len(images) - 1, *others}):
            images[index], code = bad[len(planted) % len(bad)]
            planted.append((number, index, code))
    offsets = SETS[suffix](shards)
    if suffix == ".rec":
        paths[-1].with_suffix(".idx").unlink()
    else:
        paths[-1] = packed(paths[-1])
    return [(str(paths[n]), index, offsets[n][index], code) for n, index, code in planted]


def _resident_mb(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total >> 20


def scan(folder, *options):
    """The report, and samples of the time, the command's MB, and the server's MB and processes."""
    command = [sys.executable, "-m", "triton_letterbox", "scan", "--json", folder, *options]
    samples, report = [], folder.with_suffix(".json")
    with (
        report.open("w") as out,
        psutil.Popen(command, stdout=out, stderr=subprocess.DEVNULL) as job,
    ):
        while job.poll() is None:
            if report.stat().st_size > 20 and "summary" not in report.read_text():
                below = job.children(recursive=True)
                memory = _resident_mb([job]), _resident_mb(below), len(below)
                samples.append((time.monotonic(), *memory))
            time.sleep(0.2)
    return json.loads(report.read_text()), samples


def check(folder, suffix, count, *options):
    folder.mkdir()
    planted = write_set(folder, suffix, count)
    report, samples = scan(folder, *options)
    assert [(r["file"], r["index"], r["offset"], r["code"]) for r in report["bad"]] == planted
    summary = report["summary"]
    assert (summary["records"], summary["good"]) == (count, count - len(planted))
    return len(planted), samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help=f"records of each format, a multiple of {_SHARDS}")
    count = parser.parse_args().count
    for suffix in SETS:
        with tempfile.TemporaryDirectory() as scratch:
            planted, samples = check(Path(scratch, "set"), suffix, count)
        peaks = np.array([fifth.max(0)[1:] for fifth in np.array_split(np.array(samples), 5)], int)
        rate = count / (samples[-1][0] - samples[0][0])
        print(f"{suffix}: found the {planted} planted, at {rate:,.0f} records a second")
        ours, theirs, processes = peaks.T
        print(f"  peak MB of scan {ours}, of the server {theirs} in {processes}", flush=True)
        # The server starts its few workers on first need, which can be late.
        late_mb = _WORKER_MB * (processes[-1] - processes[:3].max())
        assert ours[-1] <= ours[:3].max() + _AHEAD_MB, "the command's memory grew"
        assert theirs[-1] <= 1.05 * theirs[:3].max() + late_mb, "the server's memory grew"


if __name__ == "__main__":
    main()
