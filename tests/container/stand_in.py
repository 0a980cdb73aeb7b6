"""A local image in the place of NVIDIA's Triton image, which needs no registry.

Its layout follows `build.py` of triton-inference-server/server, and the CMake files of
dali_backend, at releases 25.07 and 26.07. Its Triton is that of the `server` extra.
"""

import shutil
import subprocess

from tests.container.buildah import Container, output
from triton_letterbox.deploy import install

DALI = "/opt/tritonserver/backends/dali/wheel/dali"
# DALI is installed with all its dependencies, and these stand for them. DALI itself is 500 MB.
DALIS_PACKAGES = {
    "12": ["nvidia-nvimgcodec-cu12==0.5.*", "nvidia-nvjpeg2k-cu12==0.8.*", "packaging==24.2"],
    "13": ["nvidia-nvimgcodec-cu13==0.7.*", "nvidia-nvjpeg2k-cu13==0.9.*", "packaging==26.0"],
}
# The image has numpy 1 and CuPy. The old protobuf is one that our install has to go round.
OWN_PACKAGES = ["numpy<2", "protobuf==3.20.*"]

_SYSTEM_PACKAGES = ["bash", "coreutils", "dash", "libc-bin", "libstdc++6", "zlib1g"]
_ENTRYPOINT = "/opt/nvidia/nvidia_entrypoint.sh"
_CONFIG = [
    f'--entrypoint=["{_ENTRYPOINT}"]',
    "--workingdir=/opt/tritonserver",
    "--env=PATH=/opt/tritonserver/bin:/usr/local/bin:/usr/bin:/bin",
    "--env=LD_LIBRARY_PATH=/opt/tritonserver/lib",
    "--env=NVIDIA_TRITON_SERVER_VERSION=24.10",
    "--env=PIP_BREAK_SYSTEM_PACKAGES=1",
    f"--env=PYTHONPATH={DALI}:",
]
_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\ntriton-server:x:1000:1000::/home/absent:/bin/sh\n",
    "etc/group": "root:x:0:\ntriton-server:x:1000:\n",
    "usr/lib/python3.12/EXTERNALLY-MANAGED": "[externally-managed]\n",
    # The image's Python backend reads PYTHONPATH. That of Triton 2.51 ignores the environment.
    "usr/lib/python3.12/sitecustomize.py": (
        "import os, sys\n"
        "if sys.flags.ignore_environment and os.environ.get('PYTHONPATH'):\n"
        "    sys.path[:0] = map(os.path.abspath, os.environ['PYTHONPATH'].split(':'))\n"
    ),
    _ENTRYPOINT[1:]: '#!/bin/bash\necho "== Triton Inference Server =="\nexec "$@"\n',
}


def _add_python(root):
    """Add Ubuntu 24.04's versions of Python and pip. Like Ubuntu's, it has no ensurepip."""
    where = f"--prefix={root}/usr", "--relocate-prefix=/usr", "--always-copy"
    output("micromamba", "create", "-qy", *where, "-c", "conda-forge", "python=3.12", "pip=24.0")
    shutil.rmtree(root / "usr/lib/python3.12/ensurepip")


def _add_system(root, downloads):
    """Unpack a shell and the C libraries, which apt fetches as if nothing were installed."""
    (downloads / "partial").mkdir(parents=True)
    options = "State::status=/dev/null", f"Cache::archives={downloads}", "Cache::pkgcache="
    fetch = ["apt-get", "-qqy", *(f"-oDir::{option}" for option in options), "--download-only"]
    output(*fetch, "--no-install-recommends", "install", *_SYSTEM_PACKAGES)
    for name in "bin", "sbin", "lib", "lib64":
        (root / "usr" / name).mkdir(exist_ok=True)
        (root / name).symlink_to(f"usr/{name}")
    for package in downloads.glob("*.deb"):
        archive = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package])
        unpack = ["tar", "-xC", root, "--keep-directory-symlink", "--exclude=./usr/share"]
        subprocess.run(unpack, input=archive, check=True)
    (root / "tmp").mkdir(exist_ok=True)
    (root / "tmp").chmod(0o1777)


def _add_triton(root):
    bundle, libraries = install.extra_folders()
    home = root / "opt/tritonserver"
    shutil.copytree(bundle, home, ignore=shutil.ignore_patterns("python_backend_stubs"))
    shutil.copytree(libraries, home / "lib", dirs_exist_ok=True)
    stub = bundle / "python_backend_stubs/3.12/triton_python_backend_stub"
    shutil.copy(stub, home / "backends/python")
    for program in "bin/tritonserver", f"backends/python/{stub.name}":
        (home / program).chmod(0o755)


def create(buildah, cuda, scratch):
    """Return a container with the stand-in's files, for a major version of CUDA."""
    container = Container(buildah, "scratch")
    _add_python(container.root)
    _add_system(container.root, scratch / "packages")
    _add_triton(container.root)
    for name, text in _FILES.items():
        (container.root / name).parent.mkdir(parents=True, exist_ok=True)
        (container.root / name).write_text(text)
    (container.root / _ENTRYPOINT[1:]).chmod(0o755)
    buildah("config", *_CONFIG, container.name)
    pip = "python3", "-m", "pip", "install", "--quiet", "--no-cache-dir"
    container.run(*pip, *OWN_PACKAGES, f"cupy-cuda{cuda}x", options=buildah.pip_mounts)
    container.run(*pip, f"--target={DALI}", *DALIS_PACKAGES[cuda], options=buildah.pip_mounts)
    return container
