"""Time Letterbox beside DALI, from encoded bytes in host memory to the finished GPU tensor."""

import argparse
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from benchmarks import baseline, detect, library, memory, neighbour, served, stages, workloads
from benchmarks.library import in_a_new_process
from benchmarks.report import Run, Table
from triton_letterbox.gpu import cuda

_LIBRARIES = ("cupy", "nvidia-dali", "nvidia-nvimgcodec")
_PARTS = {
    "library": library.against_dali,
    "single": library.one_at_a_time,
    "antialiased": library.antialiased,
    "patterns": library.on_patterns,
    "stages": stages.by_stage,
    "neighbour": neighbour.beside_a_detector,
    "memory": memory.against_nvml,
    "served": served.through_triton,
    "detect": detect.beside_the_ensemble,
    "outputs": detect.with_and_without_the_flag,
    "baseline": baseline.in_process,
    "baseline-served": baseline.through_triton,
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of small JPEG files and a large one")
    parser.add_argument(
        "--parts", nargs="+", choices=_PARTS, default=["library"], help="(default: library)"
    )
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--batch", type=int, default=32, help="images per call (default: 32)")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each window (default: 0.5)")
    parser.add_argument("--cpu", action="store_true", help="run both on the CPU")
    parser.add_argument("--baseline", type=Path, help="another checkout, for the parts baseline*")
    options = parser.parse_args()
    has_baseline = options.baseline and (options.baseline / "src/triton_letterbox").is_dir()
    if not has_baseline and any(part.startswith("baseline") for part in options.parts):
        parser.error("name another checkout of this project with --baseline")
    if not options.cpu and not cuda.gpu_count():
        parser.error("there is no GPU: add --cpu to compare on the CPU")
    if options.cpu and set(options.parts) & {
        "patterns",
        "stages",
        "neighbour",
        "memory",
        "outputs",
    }:
        parser.error("the parts patterns, stages, neighbour, memory and outputs need a GPU")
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
    try:
        files = workloads.build(options.photos)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    chosen = {name: files[name] for name in options.workloads}
    run = Run(chosen, options.batch, options.seconds, not options.cpu, baseline=options.baseline)
    sizes = {name: sum(map(len, files)) / len(files) / 1e3 for name, files in chosen.items()}
    print(Table(_machine(run.on_gpu), {"Mean file size, KB": sizes}).markdown(), flush=True)
    for part in options.parts:
        for table in in_a_new_process(_PARTS[part], run):
            print(table.markdown(), flush=True)


if __name__ == "__main__":
    main()
