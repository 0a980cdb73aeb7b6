"""What can go wrong with one image, and with the set-up."""

from typing import Literal, get_args

Code = Literal[
    "empty",
    "unknown_format",
    "unsupported",
    "corrupt",
    "truncated",
    "too_large",
    "out_of_memory",
    "decoder_crashed",
    "timeout",
]

# The `status` tensor holds these numbers, so new codes go at the end.
STATUS: dict[str, int] = {code: number for number, code in enumerate(get_args(Code), start=1)}
SERVER_FAULTS = frozenset({"out_of_memory", "decoder_crashed", "timeout"})


class ImageError(Exception):
    """Why one image has no result: a `code` for programs and a `message` for people."""

    def __init__(self, code: Code | Literal["unreadable"], message: str) -> None:
        """The code `unreadable` comes only from the readers of data sets, never from a model."""
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class SetupError(RuntimeError):
    """The machine or the installation cannot do what was asked. The message gives the fix."""


def too_many_bytes(length: int, max_bytes: int) -> ImageError:
    """Return the `too_large` error for a file of `length` bytes that is over `max_bytes`."""
    return ImageError("too_large", f"the file has {length:,} bytes, and max_bytes is {max_bytes:,}")
