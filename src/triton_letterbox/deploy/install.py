"""Finding a Triton server to run: an installed one, or the one in the `server` extra."""

import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from triton_letterbox.core.errors import SetupError

EXTRA_RELEASE = "24.10"  # of the Triton 2.51 in the `server` extra
DEFAULT_BACKENDS = "/opt/tritonserver/backends"


def prepend(environment: dict[str, str], name: str, *folders: Path) -> None:
    """Put `folders` at the front of the search path `environment[name]`."""
    environment[name] = os.pathsep.join(filter(None, [*map(str, folders), environment.get(name)]))


def _libpython_folder(version: str) -> Path:
    name = f"libpython{version}.so.1.0"
    library_folder = Path(sysconfig.get_config_var("LIBDIR") or "")
    architecture = sysconfig.get_config_var("MULTIARCH") or ""
    for folder in (library_folder, library_folder / architecture, Path(sys.base_prefix, "lib")):
        if (folder / name).exists():
            return folder
    raise SetupError(
        f"Triton's Python backend needs {name}, which this Python lacks: install your system's "
        f"package libpython{version}, or use a Python built with --enable-shared"
    )


def installed_server() -> str | None:
    """Return the path of a tritonserver on the PATH or in NVIDIA's container, or None."""
    return shutil.which("tritonserver") or shutil.which("/opt/tritonserver/bin/tritonserver")


def extra_folders() -> tuple[Path, Path] | None:
    """Return the folders of the `server` extra's Triton and its libraries, or None without it."""
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        return None
    folder = Path(package.origin).parent
    return folder / "tritonserver", folder.parent / "nvidia_pytriton.libs"


def release() -> str | None:
    """Return the release of the Triton that would run, such as "25.07", or None if unknown."""
    if not installed_server():
        return EXTRA_RELEASE
    found = re.match(r"\d\d\.\d\d", os.environ.get("NVIDIA_TRITON_SERVER_VERSION", ""))
    return found[0] if found else None


def backend_directory() -> Path | None:
    """Return the folder with the backends of the Triton that would run, or None without one."""
    if installed_server():
        return Path(DEFAULT_BACKENDS)
    folders = extra_folders()
    return folders[0] / "backends" if folders else None


def server_command(scratch: Path) -> tuple[list[str], dict[str, str]]:
    """Return the command and environment that run Triton with this Python's packages.

    The folder `scratch` must last as long as the server. Raises SetupError if Triton cannot run.
    """
    environment = dict(os.environ)
    prepend(environment, "PATH", Path(sys.executable).parent)  # how the backend picks its Python
    if installed := installed_server():
        return [installed], environment

    if not (folders := extra_folders()):
        raise SetupError(
            "there is no tritonserver here: install triton-letterbox with the extra 'server', "
            "or run in NVIDIA's Triton container"
        )
    bundle, libraries = folders
    version = sysconfig.get_python_version()
    libpython = _libpython_folder(version)
    # The wheel has a stub for each Python, and the backend wants the right one beside itself.
    backend = scratch / "backends" / "python"
    shutil.copytree(bundle / "backends" / "python", backend)
    stub = bundle / "python_backend_stubs" / version / "triton_python_backend_stub"
    Path(shutil.copy(stub, backend)).chmod(0o755)
    prepend(environment, "LD_LIBRARY_PATH", libpython, libraries)
    command = [str(bundle / "bin" / "tritonserver"), f"--backend-directory={backend.parent}"]
    return command, environment
