"""Ray Data with our `Detect`, beside its own `read_images` with letterboxing on the CPU.

    python -m benchmarks.ray_data photos/ yolo11n.onnx --confidence 0.3 --ours 256x3 1024x2

Both have the same Ray, cores, network and NMS, and both return the same columns to the driver.
"""

import argparse
import contextlib
import functools
import runpy
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from benchmarks import local_ray
from benchmarks.report import Cell, Rows, Table, add_row, show_progress
from triton_letterbox import Detector
from triton_letterbox.core.geometry import boxes_to_source
from triton_letterbox.decode.factory import usable_cores
from triton_letterbox.gpu import cuda
from triton_letterbox.networks.inference import describe

STEADY, WHOLE = "Steady images per second", "Whole time, s"
_WARM_UP = 0.2  # the share of the results that the steady rate leaves out
_SECONDS = 35.0  # from a side's first result until it is cut off
_GREY = 114


class Calls(NamedTuple):
    """The rows in a call of an actor, and the calls that a GPU's actor runs at once."""

    batch_size: int
    calls: int


_RIVAL = Calls(64, 3)


def letterboxed(batch: Mapping[str, Any], width: int, height: int) -> dict[str, Any]:
    """Letterbox decoded pictures as Ultralytics does, and leave them as bytes."""
    cv2.setNumThreads(1)  # Ray runs a task on each core.
    count = len(batch["image"])
    canvases = np.full((count, height, width, 3), _GREY, np.uint8)
    geometry = np.empty((count, 3, 2), np.float32)
    for row, picture in enumerate(batch["image"]):
        size = picture.shape[1::-1]
        scale = min(width / size[0], height / size[1])
        across, down = fitted = round(size[0] * scale), round(size[1] * scale)
        left, top = (width - across) // 2, (height - down) // 2
        resized = picture if fitted == size else cv2.resize(picture, fitted)
        canvases[row, top : top + down, left : left + across] = resized
        geometry[row] = (left, top), (scale, scale), size
    return {"input": batch["path"], "canvas": canvases, "geometry": geometry}


class OnCanvases:
    """The rival's actor, with the fastest network and NMS that we have.

    `Detector` takes a finished canvas as a frame, and so only uploads and normalises it.
    """

    def __init__(self, model: Path, settings: Mapping[str, Any]) -> None:
        from triton_letterbox.ray.columns import result_types
        from triton_letterbox.ray.resources import within_the_grant

        with within_the_grant(settings) as granted:
            self._detector = Detector(model, **granted)
        self._types = result_types(self._detector([np.zeros((1, 1, 3), np.uint8)]))

    def __call__(self, batch: Mapping[str, Any]) -> Any:
        import pyarrow as pa

        from triton_letterbox.ray.columns import error_column, result_column

        found = self._detector(list(batch["canvas"]))
        counts = [len(boxes) for boxes in found.boxes]
        shift, scale, size = batch["geometry"].repeat(counts, axis=0)[:, None].transpose(2, 0, 1, 3)
        boxes = boxes_to_source(np.concatenate(found.boxes), shift, scale, size)
        found.boxes[:] = np.split(boxes, np.cumsum(counts[:-1]))
        results = {name: result_column(found, name, kind) for name, kind in self._types.items()}
        return pa.table({"input": batch["input"], **results, "error": error_column(found.errors)})


def with_detect(
    folder: Path, model: Path, settings: Mapping[str, Any], calls: Sequence[int]
) -> Any:
    """Return the data set that the example writes."""
    from triton_letterbox.ray import read_records, share_model

    detect = runpy.run_path(str(local_ray.ROOT / "examples/ray_job.py"))["detect"]
    return detect(read_records(folder), share_model(model, **settings), *calls)


def with_read_images(folder: Path, model: Path, settings: Mapping[str, Any], calls: Calls) -> Any:
    import ray

    canvas, gpus = describe(model, settings).settings, ray.cluster_resources().get("GPU", 0)
    pictures = ray.data.read_images(str(folder), mode="RGB", include_paths=True)
    # Without a batch size, Ray does this in the task that decodes.
    canvases = pictures.map_batches(letterboxed, fn_args=(canvas.width, canvas.height))
    return canvases.map_batches(
        OnCanvases,
        fn_constructor_args=(model, settings),
        batch_size=calls.batch_size,
        compute=ray.data.ActorPoolStrategy(
            size=1, max_concurrent_calls_per_actor=calls.calls, enable_true_multi_threading=True
        ),
        num_gpus=gpus,
        num_cpus=None if gpus else 0.5,  # With a task's needs, it would be given the letterboxing.
    )


def _measure(data_set: Callable[[], Any], files: int, seconds: float) -> dict[str, Cell]:
    """Take a data set's results as they come, until `seconds` after the first of them."""
    start, times, counts, boxes = time.perf_counter(), [], [], 0
    batches = iter(data_set().iter_batches(batch_size=None, batch_format="pyarrow"))
    with contextlib.closing(batches):
        for batch in batches:
            times.append(time.perf_counter() - start)
            counts.append(len(batch))
            boxes += len(batch["scores"].combine_chunks().flatten())
            if batch["error"].null_count < len(batch):
                raise RuntimeError(f"an image failed: {batch['error'].drop_null()[0]}")
            if len(times) == 1:
                show_progress("Started", {"First result, s": times[0]})
            if times[-1] > times[0] + seconds:
                break
    done = np.cumsum(counts)
    warm = int(np.searchsorted(done, _WARM_UP * done[-1]))
    if warm == len(done) - 1:
        raise RuntimeError("the results came all at once: give more files, or smaller batches")
    rate = float((done[-1] - done[warm]) / (times[-1] - times[warm]))
    return {
        STEADY: rate,
        "First result, s": times[0],
        WHOLE: times[-1] + float(files - done[-1]) / rate,
        "Images done": float(done[-1]),
        "Boxes in an image": float(boxes / done[-1]),
    }


def beside_read_images(
    folder: Path,
    model: Path,
    confidence: float,
    on_gpu: bool,
    settings: Mapping[str, Any],
    ours: Sequence[Sequence[int]] = ((),),
    rivals: Sequence[Calls] = (_RIVAL,),
    seconds: float = _SECONDS,
) -> list[Table]:
    """Time both sides on a folder of JPEG files. Empty `Calls` of ours are the example's own.

    The whole time of a side that is cut off counts its remaining files at its steady rate.
    """
    folder, model, files = folder.absolute(), model.absolute(), sum(1 for _ in folder.iterdir())
    settings = {**settings, "confidence": confidence, "device": "cuda" if on_gpu else "cpu"}
    sides: list[tuple[str, Any, Sequence[int]]] = [("Detect", with_detect, n) for n in ours]
    sides += [("read_images", with_read_images, each) for each in rivals]
    rows: Rows = {}
    with local_ray.isolated():
        import ray

        ray.init(num_cpus=usable_cores(), num_gpus=int(on_gpu), include_dashboard=False)
        try:
            store = ray.cluster_resources()["object_store_memory"]
            show_progress(f"Ray {ray.__version__}", {"Object store, GB": store / 1e9})
            # Otherwise both would read ahead while the GPU starts, and then seem faster for it.
            ray.data.DataContext.get_current().wait_for_min_actors_s = 300
            for name, side, calls in sides:
                label = name + (", {} rows in {} calls at once".format(*calls) if calls else "")
                data_set = functools.partial(side, folder, model, settings, calls)
                add_row(rows, label, functools.partial(_measure, data_set, files, seconds))
        finally:
            ray.shutdown()
    return [Table(f"Ray Data, from {files:,} files to boxes", rows), _ratios(rows)]


def _ratios(rows: Rows) -> Table:
    timed = {label: row for label, row in rows.items() if STEADY in row}
    rivals = [row for label, row in timed.items() if label.startswith("read_images")]
    ratios = {
        label: {
            "Steady": float(row[STEADY]) / max(float(each[STEADY]) for each in rivals),
            "Whole": min(float(each[WHOLE]) for each in rivals) / float(row[WHOLE]),
        }
        for label, row in timed.items()
        if rivals and label.startswith("Detect")
    }
    return Table("Times as fast as read_images at its best", ratios)


def main() -> None:
    def calls(text: str) -> Calls:
        return Calls(*map(int, text.split("x")))

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="JPEG files, and nothing else")
    parser.add_argument("model", type=Path, help="a detector's ONNX file")
    parser.add_argument("--confidence", type=float, default=0.25)
    for side, default in ("--ours", ()), ("--rivals", _RIVAL):
        parser.add_argument(side, nargs="*", type=calls, default=[default], metavar="ROWSxCALLS")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="the limit of each side")
    parser.add_argument("--set", metavar="NAME=VALUE", action="append", default=[])
    given = parser.parse_args()
    settings = dict(each.split("=", 1) for each in given.set)
    job = given.folder, given.model, given.confidence, cuda.gpu_count() > 0, settings
    for table in beside_read_images(*job, given.ours, given.rivals, given.seconds):
        print(table.markdown(), flush=True)


if __name__ == "__main__":
    main()
