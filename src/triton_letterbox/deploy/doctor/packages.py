"""Checks of Triton, its Python, and perf_analyzer."""

import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from triton_letterbox.core.errors import SetupError
from triton_letterbox.decode.nvimgcodec import abi
from triton_letterbox.deploy import install, perf_analyzer
from triton_letterbox.deploy.doctor.finding import Finding, fail, from_error, ok, warn
from triton_letterbox.gpu import libraries

_PYTRITON = "0.7.0"
_LEAST_GLIBC = (2, 35)
_FIRST_WITH_NUMPY_2 = "24.11"


def version_of(package: str) -> str | None:
    """Return the version of the copy of a package that is used, or None if it is not installed.

    That is the first on `sys.path`, but for nvImageCodec, of which a copy that fits is preferred.
    """
    name, _, major = package.rpartition("-cu")
    is_codec = name == "nvidia-nvimgcodec"
    if is_codec and (codec := libraries.find("nvimgcodec", int(major), series=abi.SERIES)):
        return codec.version
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _bundled() -> Iterator[Finding]:
    """Yield the problems of the Triton that comes with the `server` extra."""
    if (found := version_of("nvidia-pytriton")) != _PYTRITON:
        fix = f"pip install nvidia-pytriton=={_PYTRITON} 'numpy<2'"
        yield fail(f"nvidia-pytriton is {found}, which has another Triton than the tested one", fix)
    library, version = platform.libc_ver()
    is_new = library == "glibc" and tuple(map(int, version.split(".")[:2])) >= _LEAST_GLIBC
    if platform.machine() != "x86_64" or not is_new:
        here = f"{platform.machine()} with {library or 'no glibc'} {version}".strip()
        yield fail(f"this Triton needs x86-64 and glibc 2.35, not {here}", "use the container")


def _python_on_the_path() -> Iterator[Finding]:
    ours, first = Path(sys.executable).parent, shutil.which("python3")
    if not first or Path(first).parent.resolve() != ours.resolve():
        yield warn(
            f"a tritonserver that is started by hand would use {first or 'no Python'}, and not "
            "this one",
            f"use `triton-letterbox serve`, or put {ours} first on its PATH",
        )


def server() -> Iterator[Finding]:
    """Yield findings on the Triton that `serve` would run, and on its Python and numpy."""
    installed = install.installed_server()
    try:
        with tempfile.TemporaryDirectory(prefix="triton-letterbox-") as scratch:
            install.server_command(Path(scratch))
    except SetupError as error:
        yield from_error("FAIL", error)
        if version_of("tritonserver"):
            yield warn("the package tritonserver has bindings, but no server", "see above")
        return
    yield ok(
        f"Triton: {installed or 'from the extra `server`'}, Python {platform.python_version()}"
    )
    yield from _python_on_the_path() if installed else _bundled()
    numpy = version_of("numpy") or ""
    release = os.environ.get("NVIDIA_TRITON_SERVER_VERSION") if installed else "24.10"
    if release and release < _FIRST_WITH_NUMPY_2 and not numpy.startswith("1."):
        fact = f"Triton {release} silently corrupts tensors with numpy {numpy}"
        yield fail(fact, "pip install 'numpy<2'")
    else:
        yield ok(f"numpy {numpy}")


def load_tester() -> Iterator[Finding]:
    """Yield a finding on the perf_analyzer that `perf` would run."""
    with tempfile.TemporaryDirectory(prefix="triton-letterbox-") as scratch:
        try:
            found = perf_analyzer.find(Path(scratch))
        except SetupError as error:
            yield from_error("warn", error)
            return
    if found.version in ("2.60.0", "0.0.0"):  # which is what the wheel of 2.60 calls itself
        fact = f"perf_analyzer {found.version} can take minutes over large inputs"
        yield warn(fact, perf_analyzer.INSTALL)
    else:
        yield ok(f"perf_analyzer {found.version}")
