"""What `plan` predicts of a server's GPU memory, beside the peak that NVML shows."""

import itertools
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import tritonclient.grpc as triton

from benchmarks.report import Run, Table, show_progress
from benchmarks.served import serving
from triton_letterbox.core.settings import MB
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import repository, templates
from triton_letterbox.pipeline.context_size import Nvml

_CLIENTS, _ROUNDS = 4, 3
_TIGHT = {"gpu_memory_mb": "1024", "host_memory_mb": "1024"}


def _cases(run: Run) -> dict[str, tuple[list[bytes], int, dict[str, str]]]:
    """The files, how many of them make a request, and the settings."""
    full = templates.MAX_BATCH_SIZE
    cases = {name: (files, full, dict[str, str]()) for name, files in run.workloads.items()}
    if "mixed-1080p" in run.workloads:
        cases["mixed-1080p under 1 GB"] = run.workloads["mixed-1080p"], full, _TIGHT
    if "12mp" in run.workloads:
        files = run.workloads["12mp"]
        pixels = cv2.imdecode(np.frombuffer(files[0], np.uint8), cv2.IMREAD_COLOR)
        assert pixels is not None

        def resized(suffix: str, width: int, height: int) -> list[bytes]:
            return [cv2.imencode(suffix, cv2.resize(pixels, (width, height)))[1].tobytes()]

        cases["12mp under 1 GB"] = files, full, _TIGHT
        cases["200mp under 1 GB"] = resized(".jpg", 16320, 12240), 1, _TIGHT
        cases["PNG of 3072 x 3072 under 1 GB"] = resized(".png", 3072, 3072), full, _TIGHT
        cases["12mp on nvimgcodec"] = files, full, {"decoders": "nvimgcodec,cpu"}
        mixed = [file for batch in run.jpeg_batches().values() for file in batch]
        random.Random(0).shuffle(mixed)
        cases["Mixed sizes on nvimgcodec"] = mixed[:full], full, {"decoders": "nvimgcodec,cpu"}
        cases["1080p JPEG 2000"] = resized(".jp2", 1920, 1080), full, {}
    return cases


def _planned_mb(folder: Path, settings: dict[str, str]) -> int:
    options = [f"--{name}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "triton_letterbox", "plan", str(folder), *options]
    found = re.search(r"GPU memory: ([\d,]+)", subprocess.check_output(command, text=True))
    assert found
    return int(found[1].replace(",", ""))


def _load(url: str, files: list[bytes], rounds: int) -> None:
    """Requests of these files, which the server refuses if any of them fails."""
    length = max(map(len, files))
    rows = np.stack([np.frombuffer(file.ljust(length, b"\0"), np.uint8) for file in files])
    tensor = triton.InferInput("image_bytes", rows.shape, "UINT8").set_data_from_numpy(rows)
    with triton.InferenceServerClient(url) as client:
        for output in ("images", *["status"] * (rounds - 1)):
            client.infer("letterbox", [tensor], outputs=[triton.InferRequestedOutput(output)])


def _peak_mb(models: Path, files: list[bytes], nvml: Nvml) -> float:
    before = peak = nvml.used()
    is_heavy = sum(map(len, files)) > 128 * MB or len(files) == 1
    with serving(models, tuned=True) as url, ThreadPoolExecutor(_CLIENTS) as pool:
        clients, rounds = (2, 1) if is_heavy else (_CLIENTS, _ROUNDS)
        loads = [pool.submit(_load, url, files, rounds) for _ in range(clients)]
        while not all(load.done() for load in loads):
            peak = max(peak, nvml.used())
            time.sleep(0.001)
        for load in loads:
            load.result()
    return (peak - before) / MB


def against_nvml(run: Run) -> list[Table]:
    nvml, rows = Nvml(cuda.uuid_of(0)), {}
    for name, (files, count, settings) in _cases(run).items():
        with tempfile.TemporaryDirectory() as scratch:
            for index, file in enumerate(files):
                Path(scratch, f"{index}.jpg").write_bytes(file)
            planned = _planned_mb(Path(scratch), settings)
            repository.write(Path(scratch, "models"), settings)
            batch = list(itertools.islice(itertools.cycle(files), count))
            peak = _peak_mb(Path(scratch, "models"), batch, nvml)
        rows[name] = {"plan": planned, "NVML": peak, "Ratio": planned / peak}
        show_progress(name, rows[name])
    return [Table("MB of GPU memory for the whole server, with 2 instances", rows)]
