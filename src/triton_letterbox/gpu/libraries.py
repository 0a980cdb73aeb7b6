"""Finding NVIDIA's shared libraries among the packages that pip has installed.

The import system cannot find them. Every such wheel installs under `nvidia`, and the first folder
on `sys.path` that has `nvidia/__init__.py` hides all the others. In NVIDIA's Triton image that is
DALI's folder, which holds another nvImageCodec and no NVRTC. A distribution's metadata is found
in any folder of `sys.path`, and lists its files.
"""

import ctypes
import logging
import re
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

CUDA_MAJORS = (12, 13)


class Package(NamedTuple):
    """One installed copy of an NVIDIA library.

    Attributes:
        cuda: the major version of CUDA that it was built for.
        folder: the entry of `sys.path` that holds it.
        libraries: its shared libraries, by file name.
    """

    version: str
    cuda: int
    folder: Path
    libraries: dict[str, Path]

    def load(self, pattern: str) -> None:
        """Load the libraries whose names match a glob pattern, and keep them loaded.

        Code that later asks the dynamic loader for one of them by name gets this copy, whatever
        LD_LIBRARY_PATH holds. If one does not load, that code is left to its own search.
        """
        for path in self.libraries.values():
            if path.match(pattern):
                try:
                    ctypes.CDLL(str(path))
                except OSError as error:
                    log.warning("a CUDA library does not load: %s", error)


def copies(name: str, cuda: int) -> list[Package]:
    """Return every copy of a library for one major version of CUDA, in the order of `sys.path`.

    `name` is the distribution's without its prefix and suffix, such as "nvjpeg".
    """
    # From CUDA 13, the toolkit's own distributions have no suffix, and have CUDA's version.
    spellings = {f"nvidia-{name}-cu{cuda}": "", f"nvidia-{name}": f"{cuda}."}
    found = []
    for spelling, series in spellings.items():
        for distribution in metadata.distributions(name=spelling):
            files = (Path(str(file.locate())) for file in distribution.files or ())
            libraries = {file.name: file for file in files if file.match("lib*.so.*")}
            if libraries and distribution.version.startswith(series):
                folder = Path(str(distribution.locate_file("")))
                found.append(Package(distribution.version, cuda, folder, libraries))
    return found


def find(name: str, *cudas: int, series: str = "", beside: Package | None = None) -> Package | None:
    """Return the copy of a library to use, or None if no version starts with `series`.

    That is the one in the same folder as `beside`, and otherwise the newest. Of equal versions the
    last is taken, since PYTHONPATH comes before the packages of this Python's own environment.
    """

    def rank(package: Package) -> tuple[bool, list[int]]:
        is_beside = beside is not None and package.folder == beside.folder
        return is_beside, [int(number) for number in re.findall(r"\d+", package.version)]

    found = [each for cuda in cudas for each in copies(name, cuda)]
    fitting = [each for each in found if each.version.startswith(series)]
    return max(reversed(fitting), key=rank, default=None)
