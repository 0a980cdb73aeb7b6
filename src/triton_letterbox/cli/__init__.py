"""The `triton-letterbox` command."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence

from letterbox_client import ServerError
from triton_letterbox import __version__
from triton_letterbox.cli import init, plan, run, serve
from triton_letterbox.errors import SetupError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="triton-letterbox",
        description="Encoded images in, detector-ready tensors out, served by Triton.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in {"serve": serve, "run": run, "init": init, "plan": plan}.items():
        # Abbreviations would become ambiguous as soon as a setting is added.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 if some images were bad, and 2 if the command could not work."""
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="triton-letterbox: %(message)s")
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwind as for Ctrl-C, to stop what we started
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
    try:
        return int(options.main(options))
    except (SetupError, ServerError, ValueError, OSError) as error:
        print(f"triton-letterbox: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
