"""The `triton-letterbox` command."""

import argparse
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence

from triton_letterbox import __version__
from triton_letterbox.core.errors import SetupError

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


def _run(arguments: Sequence[str]) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would print our errors a second time
    from letterbox_client import ServerError
    from letterbox_client.datasets.record import printable

    options = _parser(next(iter(arguments), None)).parse_args(arguments)
    logging.basicConfig(format="triton-letterbox: %(message)s")
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwind as for Ctrl-C, to stop what we started
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
    try:
        return int(options.main(options))
    except BrokenPipeError:  # as in `scan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except (SetupError, ServerError, ValueError, OSError) as error:
        lines = str(error).split("\n") if isinstance(error, SetupError) else [error]
        print("triton-letterbox:", "\n".join(map(printable, lines)), file=sys.stderr)
        return 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` name, and return its exit status.

    The status is 0 for success, 1 if some images were bad, 2 if the command could not work, and 130
    after a signal.
    """
    try:
        return _run(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        return 130
