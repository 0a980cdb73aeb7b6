"""The images that a command is given, and the lines that report on them."""

import argparse
import re
from collections.abc import Generator

from letterbox_client.datasets import WHOLE, Files, Part, Record, read_ahead
from letterbox_client.datasets.record import printable
from letterbox_client.model import Model
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.settings import Settings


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
        help="an image, a shard (RecordIO, TFRecord, tar or Motion JPEG), a folder, or a pattern, "
        "as a path or a URL such as s3://bucket/key",
    )
    add_key(parser)


def _part(text: str) -> Part:
    if not (words := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)):
        raise argparse.ArgumentTypeError(f"must be K/N, as in 0/4, not {text!r}")
    part = Part(int(words[1]), int(words[2]))
    if not part.count:
        raise argparse.ArgumentTypeError(f"N in K/N must be at least 1, not {text!r}")
    if part.number >= part.count:
        first, last = Part(0, part.count), Part(part.count - 1, part.count)
        raise argparse.ArgumentTypeError(f"K counts from 0, so give {first} to {last}, not {part}")
    return part


def add_part(parser: argparse.ArgumentParser) -> None:
    """Add --shard, which picks one part of the inputs."""
    parser.add_argument(
        "--shard",
        metavar="K/N",
        type=_part,
        default=WHOLE,
        help="take only part K of N, from 0. The N parts cover every record once",
    )


def max_bytes(options: argparse.Namespace, of_the_model: int) -> int:
    """Return the size above which an image is not read: `--max-bytes`, or else the model's."""
    return Settings(max_bytes=options.max_bytes or min(of_the_model, 1 << 31)).max_bytes


def records(
    files: Files, options: argparse.Namespace, model: Model
) -> Generator[Record, None, None]:
    """Return the records of all `files`, which are read ahead from the first one on."""
    most = max_bytes(options, model.max_bytes)
    return read_ahead(files, lambda file: files.read(file, options.key, most))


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
