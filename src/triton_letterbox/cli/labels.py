"""The option --labels, and the names that it gives to a detector's classes."""

import argparse
import logging
from pathlib import Path

from triton_letterbox.core.labels import read_labels

log = logging.getLogger(__name__)


def add_labels(parser: argparse.ArgumentParser) -> None:
    """Add --labels, which names a detector's classes."""
    parser.add_argument(
        "--labels",
        metavar="FILE",
        type=Path,
        help="the names of the classes: one to a line, or CSV, JSON or YAML",
    )


class Labels:
    """The names of a detector's classes, from the file at `path` if there is one."""

    def __init__(self, path: Path | None) -> None:
        self.path, self._names = path, read_labels(path) if path else {}
        self._has_warned = False

    def name(self, number: int) -> str:
        """Return a class's name, or else its number as text.

        The first class that the file lacks is warned of, since the file may count in another way.
        """
        if self.path and number not in self._names and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%r has no name for class %d: check that it numbers them as the detector does",
                str(self.path),
                number,
            )
        return self._names.get(number, str(number))
