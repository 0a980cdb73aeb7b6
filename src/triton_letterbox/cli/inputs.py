"""The images that a command is given, and its progress through them."""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import TextIO

from tqdm import tqdm

from letterbox_client.datasets import Files, Record, records_in
from letterbox_client.datasets.record import IMAGE_SUFFIX, printable
from letterbox_client.model import Model
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.settings import Settings

_MOST_COUNTED = 1_000_000
_LINE_EVERY_S = 10


def add_key(parser: argparse.ArgumentParser) -> None:
    """Add --key, which picks the image within a shard's record."""
    parser.add_argument(
        "--key",
        metavar="NAME",
        help="the feature of a TFRecord, or the extension in a WebDataset, that holds the image "
        "(default: found by name or content)",
    )


def add_inputs(parser: argparse.ArgumentParser) -> None:
    """Add the INPUT arguments and --key."""
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="+",
        help="an image, a shard (RecordIO, TFRecord, tar or Motion JPEG), a folder, or a pattern",
    )
    add_key(parser)


def records(files: Files, options: argparse.Namespace, model: Model) -> Iterator[Record]:
    """Return the records of all `files`, read lazily.

    An image over `--max-bytes`, or by default over the model's limit, is not read and has an error.
    """
    max_bytes = Settings(max_bytes=options.max_bytes or min(model.max_bytes, 1 << 31)).max_bytes
    return (record for path in files for record in records_in(path, options.key, max_bytes))


def _total(files: Files) -> int | None:
    """Return the number of images, or None if they are too many or there may be shards."""
    count = 0
    for count, path in enumerate(files, start=1):
        if count > _MOST_COUNTED or not IMAGE_SUFFIX.search(path.name):
            return None
    return count


class Progress:
    """Shows progress on stderr, as a bar on a terminal and otherwise as an occasional line."""

    def __init__(self, files: Files) -> None:
        self._total, self._count = _total(files), 0
        self._start = self._shown = time.monotonic()
        self._bar = tqdm(total=self._total, unit=" images") if sys.stderr.isatty() else None

    def _print_line(self) -> None:
        self._shown = time.monotonic()
        of_total, elapsed = f"/{self._total}" * bool(self._total), self._shown - self._start
        print(f"Images: {self._count}{of_total} in {elapsed:.0f} s", file=sys.stderr)

    def step(self) -> None:
        """Count one more image."""
        self._count += 1
        if self._total and self._count > self._total:  # A file has turned out to be Motion JPEG.
            self._total = None
            if self._bar is not None:
                self._bar.total = None
        if self._bar is not None:
            self._bar.update()
        elif time.monotonic() > self._shown + _LINE_EVERY_S:
            self._print_line()

    def say(self, line: str, file: TextIO) -> None:
        """Print a line to `file` without breaking the bar."""
        tqdm.write(line, file)
        file.flush()

    def close(self) -> None:
        self._print_line() if self._bar is None else self._bar.close()


def complaint(record: Record, error: ImageError) -> str:
    """Return the line that says where a bad image is and what is wrong with it."""
    return f"{record}: {printable(error)}"


def counted(count: int, thing: str) -> str:
    """Return a count with its noun, as in "1 image" or "2,000 images"."""
    return f"{count:,} {thing}{'s' * (count != 1)}"


def totals_line(done: str, bad: int, files: Files, is_complete: bool) -> str:
    """Return a command's last line: what was `done`, and how many were bad or skipped."""
    line = "Stopped after " * (not is_complete) + f"{done}, {bad:,} bad"
    if skipped := files.skipped:
        kinds = ", ".join(f"{n:,} {suffix or 'other'}" for suffix, n in skipped.most_common(8))
        line += f", {skipped.total():,} skipped as hidden or not images ({kinds})"
    return printable(line)
