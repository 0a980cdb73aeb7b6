"""Time Letterbox beside DALI, from encoded bytes in host memory to the finished GPU tensor."""

import argparse
import itertools
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path

from benchmarks import workloads
from benchmarks.timing import measure
from triton_letterbox import cuda

_LIBRARIES = ("cupy", "nvidia-dali", "nvidia-nvimgcodec")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of small JPEG files and a large one")
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--batch", type=int, default=32, help="images per call (default: 32)")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each window (default: 0.5)")
    parser.add_argument("--cpu", action="store_true", help="run both on the CPU")
    options = parser.parse_args()
    if not options.cpu and not cuda.gpu_count():
        parser.error("there is no GPU: add --cpu to compare on the CPU")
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


def _best_of_each(name: str, files: list[bytes], options: argparse.Namespace) -> dict[str, float]:
    batch = list(itertools.islice(itertools.cycle(files), options.batch))
    best: dict[str, float] = {}
    for module in ("dali", "ours"):
        # A process each, so that neither inherits the other's libraries, threads or memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = process.submit(measure, module, batch, not options.cpu, options.seconds)
        for contender, settings, rate in job.result():
            print(f"{name}: {contender} ({settings}): {rate:,.0f}", file=sys.stderr)
            best[contender] = max(rate, best.get(contender, 0))
    return best


def main() -> None:
    options = _options()
    try:
        files = workloads.build(options.photos)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    columns = {name: _best_of_each(name, files[name], options) for name in options.workloads}
    rows = {"Mean file size, KB": [sum(map(len, files[n])) / len(files[n]) / 1e3 for n in columns]}
    for contender in columns[options.workloads[0]]:
        rows[contender] = [column[contender] for column in columns.values()]
    ratios = [
        max(rate for contender, rate in column.items() if contender.startswith("ours"))
        / max(rate for contender, rate in column.items() if contender.startswith("DALI"))
        for column in columns.values()
    ]
    print(f"\nImages per second at batch {options.batch}: {_machine(not options.cpu)}\n")
    print("| |", *(f"{name} |" for name in columns))
    print("|---|" + "--:|" * len(columns))
    for label, values in rows.items():
        print(f"| {label} |", *(f"{value:,.0f} |" for value in values))
    print("| Our best, times DALI's best |", *(f"{ratio:.2f} |" for ratio in ratios))


if __name__ == "__main__":
    main()
