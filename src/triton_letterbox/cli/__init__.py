"""The `triton-letterbox` command."""

import argparse
import errno
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from triton_letterbox import __version__
from triton_letterbox.core.errors import SetupError

LOG_FORMAT = "triton-letterbox: %(message)s"
_COMMANDS = ("serve", "run", "scan", "perf", "init", "plan", "doctor", "health")


def _parser(first: str | None) -> argparse.ArgumentParser:
    """Build the parser. If `first` names a command, import only that one.

    This keeps a health probe from loading any codec.
    """
    parser = argparse.ArgumentParser(
        prog="triton-letterbox",
        description="Encoded images in, detector-ready tensors out, served by Triton.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [first] if first in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        # Abbreviations would become ambiguous as soon as a setting is added.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    return parser


def _options(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. argparse would take Triton's first flag for the model of `serve`."""
    first = next(iter(arguments), None)
    if first != "serve" or "--" not in arguments:
        return _parser(first).parse_args(arguments)
    end = arguments.index("--")
    options = _parser(first).parse_args(arguments[:end])
    options.flags = [*options.flags, *arguments[end + 1 :]]
    return options


def _reason(error: Exception) -> list[str]:
    """Return the lines that tell the user why a command could not work."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        what = "the output" if error.filename is None else repr(str(error.filename))
        return [f"the disk is full, so {what} cannot be written ({error.strerror})"]
    return str(error).split("\n") if isinstance(error, SetupError) else [str(error)]


def _flush_or_discard() -> None:
    """Empty the buffers of stdout and stderr, so that Python does not fail on them as it exits."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run(arguments: Sequence[str]) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would print our errors a second time
    from letterbox_client import ServerError
    from letterbox_client.datasets.record import printable

    options = _options(arguments)
    logging.basicConfig(format=LOG_FORMAT)
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwind as for Ctrl-C, to stop what we started
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
    try:
        status = int(options.main(options))
        print(end="", flush=True)  # A full disk may show only now.
        return status
    except BrokenPipeError:  # as in `scan | head`
        return 2
    except (SetupError, ServerError, ValueError, OSError) as error:
        with suppress(OSError):  # The same full disk may hold stderr.
            print("triton-letterbox:", "\n".join(map(printable, _reason(error))), file=sys.stderr)
        return 2
    finally:
        _flush_or_discard()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` name, and return its exit status.

    The status is 0 for success, 1 if some images were bad, 2 if the command could not work, and 130
    after a signal.
    """
    try:
        return _run(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        return 130
