"""The names that `run --labels` gives to the classes, whatever the server calls them."""

import logging
from pathlib import Path

from triton_letterbox.core.labels import read_labels
from triton_letterbox.core.selection import class_numbers
from triton_letterbox.core.settings import DetectSettings

log = logging.getLogger(__name__)


class Labels:
    """The names of a detector's classes, from the file at `path` if there is one."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.names = path, read_labels(path) if path else {}
        self._has_warned = False

    def numbered(self, classes: str | None) -> str | None:
        """Return the option --classes with numbers in place of this file's names."""
        if not (self.path and (parsed := DetectSettings.parse_one("classes", classes))):
            return classes
        return str(sorted(class_numbers(parsed, self.names)))

    def name(self, number: int) -> str:
        """Return a class's name, or else its number as text.

        The first class that the file lacks is warned of, since the file may count in another way.
        """
        if self.path and number not in self.names and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%r has no name for class %d: check that it numbers them as the detector does",
                str(self.path),
                number,
            )
        return self.names.get(number, str(number))
