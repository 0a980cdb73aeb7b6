"""Finding a perf_analyzer that runs here, and taking one measurement with it."""

import base64
import csv
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from triton_letterbox.core.errors import SetupError
from triton_letterbox.deploy import install

# Later ones need glibc 2.38, and 2.60 copies every input that it has sent over and over.
WHEEL = "tritonclient==2.51.0"
FOLDER = Path(sys.prefix, "perf_analyzer")
INSTALL = shlex.join(
    [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={FOLDER}", WHEEL]
)
_LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*.so.12*"}
_WINDOWS = 3  # perf_analyzer ends once this many windows agree, as any do at our tolerance
_SPARE_S = 20
_CLEAR_UP_S = 5
_LONGEST_S = 120
_NO_ANSWER = re.compile("failed to find the requested model version|No valid requests recorded")


class _MeasurementTooShort(SetupError):
    """No request was answered within the time of the measurement."""


class Measurement(NamedTuple):
    """The throughput and latency at one number of requests in flight."""

    concurrency: int
    images_per_s: float
    p50_ms: float
    p99_ms: float


class PerfAnalyzer(NamedTuple):
    """A perf_analyzer program that runs here, with the environment that it needs."""

    program: str
    version: str
    environment: dict[str, str]

    def measure(
        self, arguments: Sequence[str], data: Path, concurrency: int, seconds: float
    ) -> Measurement:
        """Measure one level of concurrency for about `seconds`.

        `data` is a file from `write_inputs`. Raises SetupError if there is no result.
        """
        report = data.with_suffix(".csv")
        report.unlink(missing_ok=True)
        command = [self.program, *arguments, f"--input-data={data}", "-f", str(report)]
        command += [f"--concurrency-range={concurrency}", "--stability-percentage=999"]
        command += [f"--measurement-interval={max(round(1000 * seconds / _WINDOWS), 1)}"]
        limit_s = _SPARE_S + 4 * seconds + data.stat().st_size / 5e6
        output = _output(command, self.environment, limit_s)
        if output is None:
            raise SetupError(f"perf_analyzer {self.version} gave no result in {limit_s:.0f} s")
        rows = list(csv.DictReader(report.read_text().splitlines())) if report.exists() else []
        if not rows:
            ending = [line.strip() for line in output.splitlines() if line.strip()][-3:]
            if _NO_ANSWER.search(output):
                raise _MeasurementTooShort(
                    f"no request of {concurrency} was answered within {seconds:.0f} s"
                )
            raise SetupError(f"perf_analyzer failed: {' '.join(ending)}")
        p50_ms, p99_ms = (int(rows[0][f"p{n} latency"]) / 1000 for n in (50, 99))
        return Measurement(concurrency, float(rows[0]["Inferences/Second"]), p50_ms, p99_ms)

    def sweep(
        self, arguments: Sequence[str], data: Path, levels: Iterable[int], seconds: float
    ) -> Iterator[Measurement]:
        """Yield a measurement for each level of concurrency.

        A measurement that is short compared with the latency is taken again, for longer.
        """
        for level in levels:
            while True:
                try:
                    result = self.measure(arguments, data, level, seconds)
                    needed_s = min(_WINDOWS * result.p50_ms / 1000, _LONGEST_S)
                    if needed_s <= seconds:
                        break
                    seconds = 1.5 * needed_s
                except _MeasurementTooShort:
                    if seconds >= _LONGEST_S:
                        raise
                    seconds *= 4
            yield result


def _output(command: list[str], environment: dict[str, str], limit_s: float) -> str | None:
    """Run a command and return what it prints, or None if it takes over `limit_s` seconds.

    The command may be a wrapper, so its whole process group is ended.
    """
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            return process.communicate(timeout=limit_s)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            return None
        finally:
            for stop in signal.SIGINT, signal.SIGKILL:  # at the first, it clears up /dev/shm
                if process.poll() is None:
                    os.killpg(process.pid, stop)
                    with suppress(subprocess.TimeoutExpired):
                        process.communicate(timeout=_CLEAR_UP_S)


def _candidates() -> list[str]:
    name = "perf_analyzer"
    places = str(FOLDER / "bin" / name), str(Path(sys.executable).with_name(name)), name
    return list(dict.fromkeys(filter(None, map(shutil.which, places))))


def _with_libraries(scratch: Path) -> dict[str, str]:
    """Return an environment in which perf_analyzer finds two libraries that it needs.

    The `server` extra has them under other names, so they are linked into `scratch`.
    """
    environment = dict(os.environ)
    if folders := install.extra_folders():
        _, bundled = folders
        for name, pattern in _LIBRARIES.items():
            for library in sorted(bundled.glob(pattern))[:1]:
                with suppress(FileExistsError):
                    (scratch / name).symlink_to(library)
        install.prepend(environment, "LD_LIBRARY_PATH", scratch)
    return environment


def find(scratch: Path, named: str | None = None) -> PerfAnalyzer:
    """Return the perf_analyzer `named`, or else the first that runs here.

    The result works for as long as the folder `scratch` lasts. Raises SetupError if none runs.
    """
    environment, reasons = _with_libraries(scratch), []
    for program in [named] if named else _candidates():
        try:
            output = _output([program, "--version"], environment, _SPARE_S) or ""
        except OSError as error:
            output = error.strerror or ""
        if version := re.search(r"Perf Analyzer Version (\S+)", output):
            return PerfAnalyzer(program, version[1], environment)
        last = output.strip().rpartition("\n")[2].removeprefix(f"{program}: ")
        reasons.append(f"{program!r} does not run ({last})")
    needs = "" if install.extra_folders() else "install the extra 'server', and "
    problem = "; ".join(reasons) or "there is no perf_analyzer"
    raise SetupError(f"{problem}: {needs}run {INSTALL}")


def write_inputs(path: Path, name: str, data_type: str, files: Iterable[bytes]) -> None:
    """Write perf_analyzer's JSON input data, with the files as values of the input `name`.

    Each file is a request of its own, since files of different lengths cannot share one.
    """
    with path.open("w") as out:
        out.write('{"data": [')
        for index, file in enumerate(files):
            tensor: object
            if data_type == "TYPE_STRING":
                tensor = {"b64": base64.b64encode(len(file).to_bytes(4, "little") + file).decode()}
            else:
                tensor = {"content": {"b64": base64.b64encode(file).decode()}, "shape": [len(file)]}
            out.write(", " * bool(index) + json.dumps({name: tensor}))
        out.write("]}")
