"""Running Triton as a child process, with flags that keep its outputs right."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import urllib3

from triton_letterbox.core.errors import SetupError
from triton_letterbox.deploy import install
from triton_letterbox.deploy.address import SERVICES, Address
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import stored
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.triton import allocator, regions, workarounds

# Runs its arguments after prctl(PR_SET_PDEATHSIG, SIGTERM). preexec_fn is unsafe beside threads.
# It also enlarges the threads' stacks, whose pages cost nothing until they are used. Triton's HTTP
# library parses a form there, in twice the body's size, and curl calls any body a form by default.
_PREPARE_AND_RUN = """
import ctypes, os, resource, sys
ctypes.CDLL(None).prctl(1, 15)
soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
soft = max(soft, 128 << 20)
resource.setrlimit(resource.RLIMIT_STACK, (soft if hard < 0 else min(soft, hard), hard))
os.execv(sys.argv[1], sys.argv[1:])
"""
_STOP_WAIT_S = 40  # Triton gives the requests in flight 30
_BATCHES_IN_POOL = 4
_POOL_BYTES = (64 << 20, 2 << 30)  # least and most
# From 25.07, Triton lets no client register shared memory whose key starts with this.
REGION_PREFIX = "triton_python_backend_shm_region_"
HTTP_LIMIT = "--http-max-input-size"
NO_HTTP_LIMIT = f"{HTTP_LIMIT}={(2 << 30) - 1}"


def _reserve_ports(address: Address) -> tuple[Address, contextlib.ExitStack]:
    """Return `address` with each port 0 replaced by a free one, and the sockets that reserve them.

    Triton listens only once its models have loaded. Until the stack is closed, its sockets keep
    the kernel from giving the ports to another program that asks for any free one. Raises
    SetupError if a port is taken, since the server there could be mistaken for the new one.
    """
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    ports: list[int] = []
    with contextlib.ExitStack() as held:
        for port in address[1:]:
            if port in ports:
                raise SetupError(f"cannot listen on {address.host} port {port} twice")
            holder = held.enter_context(socket.socket(family))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as Triton does
            try:
                holder.bind((address.host, port))
            except (OSError, OverflowError) as error:
                raise SetupError(
                    f"cannot listen on {address.host} port {port}: {error} (--host, --http-port, "
                    "--grpc-port and --metrics-port choose where to listen)"
                ) from None
            ports.append(holder.getsockname()[1])
        return Address(address.host, *ports), held.pop_all()


def pool_bytes(batch_bytes: int) -> int:
    """Return the size of a CUDA pool for a few batches. Beyond it Triton is slow but correct."""
    least, most = _POOL_BYTES
    return min(max(_BATCHES_IN_POOL * batch_bytes, least), most)


def pool_flag(gpu: int, size: int) -> str:
    """Return the server flag that gives GPU number `gpu` a CUDA pool of `size` bytes."""
    return f"--cuda-memory-pool-byte-size={gpu}:{size}"


def served_models(models: Path, flags: ServerFlags) -> list[stored.StoredModel]:
    """Return the models of a server with the repository `models` and these further flags."""
    return stored.models([models, *map(Path, flags.repositories)], flags.config_name)


def safe_flags(models: Path, others: Sequence[str] = ()) -> list[str]:
    """Return the flags that turn the pinned pool off, and size each GPU's pool for `models`.

    `others` are the server's other flags, which may choose more models or other configurations.
    """
    served = served_models(models, ServerFlags(others))
    pools = (pool_bytes(stored.largest_batch_bytes(served, n)) for n in range(cuda.gpu_count()))
    return [workarounds.SAFE_FLAG, *(pool_flag(gpu, size) for gpu, size in enumerate(pools))]


def _known_flags(command: list[str], environment: dict[str, str], flags: list[str]) -> list[str]:
    """Return those of `flags` that this Triton's --help lists."""
    usage = subprocess.run([*command, "--help"], env=environment, capture_output=True, check=False)
    text = usage.stdout + usage.stderr
    return [flag for flag in flags if flag.partition("=")[0].encode() in text]


def needs_shell_quoting(path: Path | str) -> bool:
    """Return whether a path has a character that a shell treats specially.

    Triton 2.51 puts a Python model's path into a shell command unquoted. With a space in the path,
    the load never ends.
    """
    return re.search(r"[^\w@%+=:,./\x80-\U0010ffff-]", str(path)) is not None


def _shell_safe_path(models: Path, scratch: Path) -> Path:
    """Return a path to the repository that a shell reads as one word, by a link if need be."""
    path = models.resolve()
    if needs_shell_quoting(path) or not str(path).isascii():  # as its Python's file names must be
        path = scratch / "models"
        path.symlink_to(models.resolve())
    if not install.installed_server():
        names = (program.parts[-3] for program in models.glob("*/*/model.py"))
        if odd := next(filter(needs_shell_quoting, (str(scratch), *names)), None):
            raise SetupError(
                f"this Triton cannot run a Python model under {odd!r}: use only letters, digits "
                "and ._- in the names of models and in TMPDIR"
            )
    return path


class Server:
    """A Triton process that ends with this object's context, or with the thread that made it.

    Attributes:
        address: where it listens. If `flags` give its services different hosts, this has HTTP's.
        services: the address of each service that is turned on.
        repository: the path by which it knows its models.
    """

    def __init__(
        self,
        models: Path,
        address: Address,
        flags: Sequence[str],
        log: IO[bytes] | None = None,
        shares_memory: bool = False,
    ) -> None:
        address, self._ports = _reserve_ports(address)
        self.services = address.by_service(ServerFlags(flags))
        self.address = self.services.get("http", address)
        self._region_prefix = f"{REGION_PREFIX}letterbox_{uuid.uuid4().hex}_"
        self._scratch = tempfile.TemporaryDirectory(prefix="triton-letterbox-")
        command, environment = install.server_command(Path(self._scratch.name))
        # Newer Tritons refuse HTTP requests over 64 MiB, and clients' shared memory.
        newer = [NO_HTTP_LIMIT, *["--allow-client-shm=true"] * shares_memory]
        command += _known_flags(command, environment, newer)
        self.repository = _shell_safe_path(models, Path(self._scratch.name))
        command.append(f"--model-repository={self.repository}")
        command.append(f"--backend-config=python,shm-region-prefix-name={self._region_prefix}")
        for service, port in zip(SERVICES, address[1:], strict=True):
            host = (
                f"[{address.host}]" if service == "grpc" and ":" in address.host else address.host
            )
            command += [f"--{service}-address={host}", f"--{service}-port={port}"]
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-c", _PREPARE_AND_RUN, *command, *flags],
            env=allocator.ENVIRONMENT | environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that Ctrl-C reaches it once, through stop()
        )

    def _has_opened_metrics(self) -> bool:
        """Return False until Triton opens its metrics port, a moment after it says it is ready."""
        metrics = self.services.get("metrics")
        if metrics is None or not metrics.metrics_port:
            return True
        with contextlib.suppress(OSError):
            socket.create_connection((metrics.local_host, metrics.metrics_port), timeout=2).close()
            return True
        return False

    def wait_until_ready(self) -> bool:
        """Return True once the models have loaded and the ports are open, or False if it exits."""
        # The pool closes its connection: Triton waits 30 s for an open one before it stops.
        with urllib3.connection_from_url(self.address.url("http"), retries=0, timeout=2) as http:
            while self.process.poll() is None:
                with contextlib.suppress(urllib3.exceptions.HTTPError):
                    is_ready = http.request("GET", "/v2/health/ready").status == 200
                    if is_ready and self._has_opened_metrics():
                        return True
                time.sleep(0.1)
        return False

    def stop(self) -> None:
        """Stop Triton, killing it if it takes too long, and remove the files that it leaves."""
        self.process.terminate()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_STOP_WAIT_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # model processes that outlived it
            self.process.wait()
            for region in regions.FOLDER.glob(f"{self._region_prefix}*"):
                region.unlink(missing_ok=True)
            self._scratch.cleanup()
            self._ports.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
