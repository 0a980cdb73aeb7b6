"""Check the driver, packages, shared memory, models and server flags, and say what to fix."""

import argparse
import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from letterbox_client.datasets.record import printable
from triton_letterbox.deploy import processes
from triton_letterbox.deploy.doctor import (
    gpu,
    models,
    onnx_runtime,
    packages,
    running,
    shared_memory,
    trial,
)
from triton_letterbox.deploy.doctor.finding import Finding, warn
from triton_letterbox.modelspec import stored


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `doctor` to its parser."""
    parser.add_argument(
        "--model-repository",
        metavar="DIR",
        type=Path,
        help="check these models too (default: only those of the servers that are running)",
    )


def _servers() -> Iterator[tuple[str, list[Finding]]]:
    for process in processes.servers():
        title = f"The running Triton, process {process.pid}"
        with contextlib.suppress(psutil.NoSuchProcess):
            try:
                found = running.inspect(process)
                if any(map(stored.our_models, found.repositories)):
                    yield title, list(running.check(process, found))
            except (psutil.AccessDenied, PermissionError):
                yield title, [warn("it cannot be inspected", "run this as its user")]


def _server_of(folder: Path) -> models.RunningServer | None:
    """Return a running server of the repository `folder`, whose flags decide how it is read."""
    for process in processes.servers():
        with contextlib.suppress(psutil.Error, OSError):
            found = running.inspect(process)
            if any(map(folder.samefile, found.repositories)):
                return found
    return None


def main(options: argparse.Namespace) -> int:
    """Print every check's findings. Return 1 if one failed, and otherwise 0."""
    given, counts = options.model_repository, Counter[str]()
    if given and not given.is_dir():
        raise ValueError(f"{str(given)!r} is not a folder")

    def show(title: str, findings: Iterable[Finding]) -> None:
        print(printable(title), flush=True)
        for level, fact, fix in findings:
            counts[level] += 1
            print(
                f"  {level:<5} {printable(fact)}" + f"\n        Fix: {printable(fix)}" * bool(fix)
            )

    show("Packages", [*packages.server(), *packages.load_tester()])
    can_serve = not counts["FAIL"]
    show("GPU", gpu.check())
    show("ONNX Runtime", onnx_runtime.check())
    show("Shared memory", shared_memory.check())
    if given:
        show(f"The models in {given}", models.check(given, _server_of(given)))
    for title, findings in _servers():
        show(title, findings)
    if can_serve:
        show("Images through a server of its own", trial.check())
    print(f"{counts['FAIL']} failed, {counts['warn']} to look at, {counts['ok']} ok")
    return 1 if counts["FAIL"] else 0
