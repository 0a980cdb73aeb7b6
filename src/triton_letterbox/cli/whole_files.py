"""Writing a file so that it appears whole or not at all, however the process ends."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def writing(path: Path, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a file at `draft`, which takes the place of `path` once the block has succeeded.

    The draft must be on the same file system, and by default is a hidden file beside `path`. A
    device or a pipe is written directly. An OSError that names no file is given the name `path`.
    """
    draft = draft or path.with_name(f".{path.name[-48:]}.part")
    is_direct = path.exists() and not path.is_file()
    try:
        with (path if is_direct else draft).open("wb") as file:
            yield file
        if not is_direct:
            draft.replace(path)
    except BaseException as error:
        with suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
