"""A letterbox and 20 crops from one decode, beside OpenCV and torchvision, as FP32 on the GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from benchmarks import detecting, gauges, ours, timing
from benchmarks.crop_rivals import CROP, MEAN, STD, Job, OpenCv, Torchvision
from benchmarks.library import in_a_new_process
from benchmarks.report import Cell, Rows, Run, Table, add_row, show_progress
from triton_letterbox import Letterbox
from triton_letterbox.core.batch import Batch
from triton_letterbox.postprocess.candidates import to_host

WORKLOAD = "1080p"
CROPS = 20  # of each image

_SIDES = (1 / 24, 1 / 2)  # the least and the most of a box's side, over the picture's shorter one
_FACE, _MOST_TILT = 112, 30  # in pixels and degrees
_CALLERS = 3
_LINEAR = {"fit": "stretch", "filter": "linear", "mean": MEAN, "std": STD}
_ARCFACE = {"width": _FACE, "height": _FACE, "fill": 0, "mean": 127.5, "std": 127.5}
_LEVELS_OFF = "Mean levels off OpenCV"
_ROUNDING_LEVELS = 1e-3  # float32 may round a division in another way
_MOST_MEAN_LEVELS_OFF = 3  # for torchvision, whose decoder and resizing round in other ways

Views = Callable[[Any], Batch]  # renders the views of `Pictures`


def job_of(run: Run) -> Job:
    """Return a batch with seeded boxes, whose sides are spread evenly on a logarithmic scale."""
    files, chance = run.batch_from(run.workloads[WORKLOAD]), np.random.default_rng(0)
    size = np.array(detecting.size_of(files[0]))
    least, most = np.log(min(size) * np.array(_SIDES))
    sides = np.exp(chance.uniform(least, most, (len(files), CROPS, 2)))
    corners = chance.random(sides.shape) * (size - sides)
    return Job(files, np.dstack([corners, corners + sides]).astype(np.int64), run.on_gpu)


def _face_matrices(boxes: NDArray[Any]) -> NDArray[np.float64]:
    """Return for each box a matrix that tilts it a little, and fits it to a face's canvas."""
    chance, matrices = np.random.default_rng(0), []
    for x1, y1, x2, y2 in boxes.reshape(-1, 4).tolist():
        centre, tilt = ((x1 + x2) / 2, (y1 + y2) / 2), chance.uniform(-_MOST_TILT, _MOST_TILT)
        matrix: Any = cv2.getRotationMatrix2D(centre, tilt, _FACE / max(x2 - x1, y2 - y1))
        matrix[:, 2] += _FACE / 2 - np.array(centre)
        matrices.append(matrix)
    return np.array(matrices, np.float64).reshape(*boxes.shape[:2], 2, 3)


def levels_off(job: Job, tensors: Sequence[Any], rival: OpenCv) -> tuple[float, float]:
    """Return the mean and the largest difference of a batch's tensors from OpenCV's, in levels."""
    means, largest = [], 0.0
    for index in range(len(job.files)):
        for tensor, theirs, std in zip(tensors, rival.tensors_of(index), (255, STD), strict=True):
            rows = tensor[index * len(theirs) : (index + 1) * len(theirs)]
            levels = np.abs(to_host(rows) - to_host(theirs))
            levels *= np.array(std, np.float32).reshape(-1, 1, 1)
            means.append(levels.mean())
            largest = np.maximum(largest, levels.max())  # which keeps a NaN
    return float(np.mean(means)), float(largest)


def _speed(step: timing.Step, images: int, callers: int, run: Run) -> dict[str, Cell]:
    speed = timing.measure(step, callers, [run.window_s] * timing.WINDOWS, run.window_s)
    return {"Images/s": images * speed.steps_per_second, "Busy cores": speed.busy_cores}


def _batches(letterbox: Letterbox, job: Job, views: Views) -> tuple[Batch, Batch]:
    with letterbox.decode(job.files) as pictures:
        return pictures.render(), views(pictures)


def _ours(job: Job, run: Run, rows: Rows, counters: Rows) -> None:
    boxes, matrices = list(job.boxes), list(_face_matrices(job.boxes))

    def crops(pictures: Any, **settings: Any) -> Any:
        return pictures.crops(boxes, width=CROP, height=CROP, **settings)

    linear = functools.partial(crops, **_LINEAR)

    def measure(label: str, views: Views, callers: int) -> dict[str, Cell]:
        step = functools.partial(_batches, letterbox, job, views)
        drain = gauges.counters_of(letterbox)
        row = _speed(step, len(job.files), callers, run)
        drain()
        batches = step()
        counters[label] = gauges.per_image(drain(), len(job.files))
        show_progress(f"{label}, for one image", counters[label])
        for batch in batches:
            if any(batch.errors) or job.on_gpu == isinstance(batch.images, np.ndarray):
                raise RuntimeError(f"a batch left the GPU, or has the errors {set(batch.errors)}")
        return row

    def compare() -> dict[str, Cell]:
        tensors = [batch.images for batch in _batches(letterbox, job, linear)]
        mean, largest = levels_off(job, tensors, OpenCv(job._replace(on_gpu=False), False))
        if not largest < _ROUNDING_LEVELS:
            raise RuntimeError(f"our tensors are up to {largest:.3g} levels off OpenCV's")
        return {_LEVELS_OFF: mean}

    threads = {} if job.on_gpu else {"decoder_threads": ours.many_threads()}
    with ours.opened(job.on_gpu, **threads) as letterbox:
        for label, views, callers in (
            ("Ours, 1 thread", linear, 1),
            (f"Ours, {_CALLERS} threads", linear, _CALLERS),
            ("Ours, preset=imagenet", functools.partial(crops, preset="imagenet"), _CALLERS),
            ("Ours, face warps", lambda pictures: pictures.warps(matrices, **_ARCFACE), _CALLERS),
        ):
            add_row(rows, label, functools.partial(measure, label, views, callers))
        add_row(rows, "Our tensors", compare)


def _opencv(job: Job, normalise_on_gpu: bool, run: Run) -> dict[str, Cell]:
    rival = OpenCv(job, normalise_on_gpu)
    row = _speed(rival, 1, ours.many_threads(), run)
    one = job._replace(files=job.files[:1], on_gpu=False)
    if not levels_off(one, rival.tensors_of(0), OpenCv(one, False))[1] < _ROUNDING_LEVELS:
        raise RuntimeError("OpenCV's tensors on the GPU differ from those on the host")
    return row


def _torchvision(job: Job, run: Run) -> dict[str, Cell]:
    """Return the better of one calling thread and several."""
    rival, one = Torchvision(job), job._replace(files=job.files[:1], on_gpu=False)
    tensors = [tensor[:CROPS].cpu().numpy() for tensor in rival()]
    mean, _ = levels_off(one, tensors, OpenCv(one, False))
    if not mean < _MOST_MEAN_LEVELS_OFF:
        raise RuntimeError(f"torchvision's tensors are {mean:.3g} levels off OpenCV's on average")
    rows = []
    for callers in 1, _CALLERS:
        rows.append(_speed(rival, len(job.files), callers, run) | {_LEVELS_OFF: mean})
        show_progress(f"torchvision, {callers} at once", rows[-1])
    return max(rows, key=lambda row: float(row["Images/s"]))


def beside_the_rivals(run: Run) -> list[Table]:
    job, rows, counters = job_of(run), Rows(), Rows()
    _ours(job, run, rows, counters)
    cv2.setNumThreads(1)  # the threads are ours, one for each image
    for place in ("CPU", "GPU")[: 1 + run.on_gpu]:
        label = f"OpenCV, {ours.many_threads()} threads, normalised on the {place}"
        add_row(rows, label, functools.partial(_opencv, job, place == "GPU", run))
    add_row(rows, "torchvision", functools.partial(in_a_new_process, _torchvision, job, run))
    rates = {label: float(row["Images/s"]) for label, row in rows.items() if "Images/s" in row}
    if best := max((rates[label] for label in rates if label.startswith("OpenCV")), default=0):
        for label, rate in rates.items():
            rows[label]["Times OpenCV's best"] = rate / best
    return [
        Table(f"{WORKLOAD} to a letterbox and {CROPS} crops, at batch {run.batch}", rows),
        Table("Our counters for one image, in a call on its own", counters),
    ]
