"""Checks of a Triton server that is running on this machine."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from triton_letterbox.deploy import install, processes, server
from triton_letterbox.deploy.doctor import models
from triton_letterbox.deploy.doctor.finding import Finding, fail, ok, warn
from triton_letterbox.deploy.doctor.models import RunningServer
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import stored
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.triton import allocator, workarounds

_DEFAULT_POOL_BYTES = 64 << 20
_FIRST_WITH_AN_HTTP_LIMIT = "25.06"


def inspect(process: psutil.Process) -> RunningServer:
    """Return a server's flags and folders.

    The paths go through /proc, so that they also work for a server in a container.
    """
    flags, cwd = ServerFlags(process.cmdline()[1:]), process.cwd()
    backends = flags.value("--backend-directory", install.DEFAULT_BACKENDS)
    directory, *repositories = (
        Path(f"/proc/{process.pid}/root") / Path(cwd, name).relative_to("/")
        for name in (backends, *flags.repositories)
    )
    return RunningServer(flags, directory, [each for each in repositories if each.is_dir()])


def _pools(found: RunningServer) -> Iterator[Finding]:
    if workarounds.pinned_pool_is_off(found.flags.arguments):
        yield ok("its pinned pool is off, so outputs can stay on a GPU")
    else:
        yield warn(
            "it has a pinned pool, through which an ensemble can get wrong pixels from a GPU, so "
            "outputs take the slow way through the host",
            f"start it with {workarounds.SAFE_FLAG}",
        )
    values = found.flags.values("--cuda-memory-pool-byte-size")
    pools = dict(value.partition(":")[::2] for value in values)
    served = stored.models(found.repositories, found.flags.config_name)
    for gpu in range(cuda.gpu_count()):
        batch = stored.largest_batch_bytes(served, gpu)
        size, advised = int(pools.get(str(gpu), _DEFAULT_POOL_BYTES)), server.pool_bytes(batch)
        if size < min(batch, advised):
            fact = f"its CUDA pool on GPU {gpu} is too small for one batch"
            yield warn(fact, f"start it with {server.pool_flag(gpu, advised)}")


def _environment(process: psutil.Process) -> Iterator[Finding]:
    environment = process.environ()
    if missing := [f"{k}={v}" for k, v in allocator.ENVIRONMENT.items() if k not in environment]:
        fact = "it copies every input into fresh pages, which slows large files"
        yield warn(fact, f"start it with the variables {' '.join(missing)}")
    has_limit = environment.get("NVIDIA_TRITON_SERVER_VERSION", "") >= _FIRST_WITH_AN_HTTP_LIMIT
    if has_limit and not ServerFlags(process.cmdline()).values(server.HTTP_LIMIT):
        yield warn("it refuses HTTP requests over 64 MiB", f"start it with {server.NO_HTTP_LIMIT}")
    python = shutil.which("python3", path=environment.get("PATH", ""))
    used = re.search(r"python(3\.\d+)", Path(python).resolve().name if python else "")
    stubs = (child for child in process.children() if child.status() != psutil.STATUS_ZOMBIE)
    mapped = " ".join(part.path for stub in stubs for part in stub.memory_maps())
    if used and (built := re.search(r"libpython(3\.\d+)", mapped)) and used[1] != built[1]:
        fact = f"its backend is for Python {built[1]}, but its workers would run on {python}"
        yield fail(fact, f"put a Python {built[1]} with this package first on its PATH")


def check(process: psutil.Process, found: RunningServer) -> Iterator[Finding]:
    """Yield findings on a server's instances, flags, environment and models.

    Raises psutil.Error if the server ends meanwhile.
    """
    for pid in processes.dead_instances(process):
        fact = f"the process {pid} of a Python model has died"
        fact += ", so its requests fail, or after a reload Triton keeps its siblings' memory"
        yield fail(fact, "restart the server, and make `triton-letterbox health` its probe")
    yield from _pools(found)
    yield from _environment(process)
    for folder in filter(stored.our_models, found.repositories):
        yield from models.check(folder, found)
