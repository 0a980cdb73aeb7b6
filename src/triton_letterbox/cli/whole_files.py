"""Writing a file so that it appears whole or not at all, however the process ends."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def _can_be_replaced(path: Path) -> bool:
    try:
        return stat.S_ISREG(path.lstat().st_mode)
    except FileNotFoundError:
        return True


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Yield a hidden draft beside `path`, which takes its place once the block has succeeded.

    A draft that a killed process left is used again. A link, a device or a pipe is written
    directly. An OSError that names no other file is given the name `path`.
    """
    name = hashlib.blake2b(os.fsencode(path.name), digest_size=8).hexdigest()
    draft, is_replaced = path.with_name(f".{name}.part"), _can_be_replaced(path)
    try:
        with (draft if is_replaced else path).open("wb") as file:
            yield file
        if is_replaced:
            draft.replace(path)
    except BaseException as error:
        with suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
