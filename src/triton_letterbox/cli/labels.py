"""The file that names a detector's classes."""

import re
from pathlib import Path

_STRUCTURED = re.compile(r"""\A\s*(\{|\[\s*["'])|^names:|^\s*0: """, re.M)  # JSON or YAML


def read_labels(path: Path) -> list[str]:
    """Return the class names in a text file, in which line n names class n, counting from 0."""
    try:
        text = path.read_text("utf-8-sig").rstrip()
    except UnicodeDecodeError:
        raise ValueError(f"{str(path)!r} must be saved as UTF-8") from None
    if not text or _STRUCTURED.search(text):
        raise ValueError(f"{str(path)!r} must be plain text, with one class's name on each line")
    return [line.strip() for line in text.split("\n")]
