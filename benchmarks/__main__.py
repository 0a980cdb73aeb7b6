"""Time Letterbox beside DALI, from encoded bytes in host memory to the finished GPU tensor."""

import argparse
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from benchmarks import (
    baseline,
    crops,
    detect,
    exports,
    jobs,
    library,
    memory,
    model,
    neighbour,
    png,
    sahi,
    second,
    served,
    stages,
    tiles,
    traffic,
    trailers,
    workloads,
)
from benchmarks.library import in_a_new_process
from benchmarks.report import FAILED, Run, Table
from triton_letterbox.gpu import cuda


class Part(NamedTuple):
    """A part of the benchmark and its workloads, which `--workloads` replaces unless `is_fixed`."""

    function: Callable[[Run], list[Table]]
    workloads: tuple[str, ...] = workloads.BASELINE
    needs_gpu: bool = False
    is_fixed: bool = False
    needs_model: bool = False


_LIBRARIES = (
    *("cupy", "numba", "nvidia-dali", "nvidia-nvimgcodec", "onnxruntime", "opencv"),
    *("ray", "sahi", "torchvision", "ultralytics"),
)
_CORES = (4, 14)
_SERVED = ("coco", "1080p")
_PLANNED = (*workloads.BASELINE, "png-1080p", "progressive-12mp", "mixed-1080p")
_PARTS = {
    "library": Part(library.against_dali),
    "traffic": Part(traffic.against_dali, workloads.TRAFFIC),
    "trailers": Part(
        trailers.beside_plain_files,
        (*workloads.TRAILER_SOURCES, *workloads.TRAILERS),
        is_fixed=True,
    ),
    "png": Part(png.beside_the_cpu, (png.PHOTOGRAPHS,), is_fixed=True),
    "single": Part(library.one_at_a_time),
    "antialiased": Part(library.antialiased),
    "patterns": Part(library.on_patterns, (), needs_gpu=True, is_fixed=True),
    "stages": Part(stages.by_stage, needs_gpu=True),
    "neighbour": Part(neighbour.beside_a_detector, needs_gpu=True),
    "memory": Part(memory.against_nvml, _PLANNED, needs_gpu=True),
    "served": Part(served.through_triton, _SERVED),
    "detect": Part(detect.beside_the_ensemble, _SERVED),
    "model": Part(model.beside_the_network, model.WORKLOADS, needs_gpu=True, needs_model=True),
    "predict": Part(model.with_ultralytics, model.WORKLOADS, needs_gpu=True, needs_model=True),
    "exports": Part(exports.side_by_side, ("coco",), needs_gpu=True, needs_model=True),
    "tiles": Part(tiles.in_process, tiles.WORKLOADS, is_fixed=True, needs_model=True),
    "tiles-served": Part(tiles.through_triton, tiles.WORKLOADS, is_fixed=True, needs_model=True),
    "sahi": Part(sahi.sliced_prediction, (tiles.LARGE,), is_fixed=True, needs_model=True),
    "huge": Part(tiles.of_a_huge_picture, (tiles.LARGE,), is_fixed=True, needs_model=True),
    "second": Part(second.beside_the_networks, _SERVED, needs_model=True),
    "crops": Part(crops.beside_the_rivals, (crops.WORKLOAD,), is_fixed=True),
    "job": Part(jobs.from_disk_to_disk, (jobs.WORKLOAD,), is_fixed=True, needs_model=True),
    "long-job": Part(
        jobs.on_ten_times_the_records, (jobs.WORKLOAD,), is_fixed=True, needs_model=True
    ),
    "ray": Part(jobs.with_ray, (jobs.WORKLOAD,), is_fixed=True, needs_model=True),
    "outputs": Part(detect.with_and_without_the_flag, _SERVED, needs_gpu=True),
    "baseline": Part(baseline.in_process, (*workloads.BASELINE, *workloads.PNG_OF_CROPS)),
    "baseline-served": Part(baseline.through_triton, _SERVED),
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of small JPEG files and a large one")
    parser.add_argument(
        "--parts", nargs="+", choices=_PARTS, default=["library"], help="(default: library)"
    )
    fixed = ", ".join(name for name, part in _PARTS.items() if part.is_fixed)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=workloads.NAMES,
        help=f"in place of each part's own, except for {fixed}",
    )
    parser.add_argument("--batch", type=int, default=32, help="images per call (default: 32)")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each window (default: 0.5)")
    parser.add_argument("--cpu", action="store_true", help="run both on the CPU")
    parser.add_argument("--baseline", type=Path, help="another checkout, for the parts baseline*")
    parser.add_argument(
        "--model",
        type=Path,
        action="append",
        help="a detector's ONNX file, for the parts that run one, or one of several for exports",
    )
    parser.add_argument(
        "--files",
        type=int,
        default=50_000,
        help="for the parts job, long-job and ray (default: 50,000)",
    )
    parser.add_argument("--second-model", type=Path, help="an ONNX file, for the part second")
    parser.add_argument(
        "--set",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="a setting, for the part library and those that take --model",
    )
    parser.add_argument(
        "--instances", nargs="+", type=int, default=[], help="to serve it with (default: init's)"
    )
    available = len(os.sched_getaffinity(0))
    parser.add_argument(
        "--cores",
        nargs="+",
        type=int,
        default=sorted({min(count, available) for count in _CORES}),
        help="for each side in the part traffic (default: 4 and 14, or all if there are fewer)",
    )
    parser.add_argument("--no-dali", action="store_true", help="time only ours in the part traffic")
    options = parser.parse_args()
    if not all(1 <= count <= available for count in options.cores):
        parser.error(f"--cores takes numbers from 1 to {available} here")
    if options.no_dali and "traffic" not in options.parts:
        parser.error("--no-dali is for the part traffic")
    has_baseline = options.baseline and (options.baseline / "src/triton_letterbox").is_dir()
    if not has_baseline and any(part.startswith("baseline") for part in options.parts):
        parser.error("name another checkout of this project with --baseline")
    if not options.model and any(_PARTS[name].needs_model for name in options.parts):
        parser.error("name an ONNX file with --model")
    if not options.second_model and "second" in options.parts:
        parser.error("name an ONNX file with --second-model")
    if not options.cpu and not cuda.gpu_count():
        parser.error("there is no GPU: add --cpu to compare on the CPU")
    if options.cpu and (parts := [name for name in options.parts if _PARTS[name].needs_gpu]):
        parser.error(f"these parts need a GPU: {', '.join(parts)}")
    return options


def _machine(on_gpu: bool) -> str:
    facts = [f"{len(os.sched_getaffinity(0))} cores"]
    if on_gpu:
        query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        facts.append(subprocess.check_output(query, text=True).strip())
    facts += sorted(
        f"{package.name} {package.version}"
        for package in metadata.distributions()
        if package.name.replace("_", "-").startswith(_LIBRARIES)
    )
    return "; ".join(facts)


def main() -> None:
    options = _options()
    chosen = {
        name: (not _PARTS[name].is_fixed and options.workloads) or _PARTS[name].workloads
        for name in options.parts
    }
    try:
        files = workloads.build(options.photos, (n for names in chosen.values() for n in names))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    sizes = {
        name: {"Mean file size, KB": sum(map(len, each)) / len(each) / 1e3}
        for name, each in files.items()
    }
    print(Table(_machine(not options.cpu), sizes).markdown(), flush=True)
    failed = set()
    for part, names in chosen.items():
        start = time.perf_counter()
        run = Run(
            {name: files[name] for name in names},
            options.batch,
            options.seconds,
            not options.cpu,
            settings=dict(each.split("=", 1) for each in options.set),
            baseline=options.baseline,
            cores=tuple(options.cores),
            with_dali=not options.no_dali,
            models=tuple(options.model or ()),
            instances=tuple(options.instances),
            second_model=options.second_model,
            files=options.files,
        )
        try:
            for table in in_a_new_process(_PARTS[part].function, run):
                print(table.markdown(), flush=True)
                if any(FAILED in row for row in table.rows.values()):
                    failed.add(part)
        except Exception:  # the other parts can still give their figures
            traceback.print_exc()
            failed.add(part)
        print(f"The part {part} took {time.perf_counter() - start:.0f} s.", file=sys.stderr)
    if failed:
        sys.exit(f"these parts failed: {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
