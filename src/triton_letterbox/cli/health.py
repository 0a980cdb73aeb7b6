"""Check that a server's letterbox and detect models really work, as a container's probe."""

import argparse

from letterbox_client import ServerError
from letterbox_client.datasets.record import printable
from triton_letterbox.deploy import probe
from triton_letterbox.deploy.address import Address


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `health` to its parser."""
    for option, metavar, kind, default in (
        ("--host", "HOST", str, "127.0.0.1"),
        ("--http-port", "PORT", int, 8000),
        ("--metrics-port", "PORT", int, 8002),
        ("--timeout-s", "SECONDS", float, 40),  # an image ahead in the queue may take 30
    ):
        parser.add_argument(
            option, metavar=metavar, type=kind, default=default, help="(default: %(default)s)"
        )


def main(options: argparse.Namespace) -> int:
    """Print whether the server is healthy. Return 0 if it is, and otherwise 1."""
    address = Address(options.host, options.http_port, metrics_port=options.metrics_port)
    try:
        line, status = "healthy: " + ", ".join(probe.check(address, options.timeout_s)), 0
    except ServerError as error:
        line, status = f"unhealthy: {error}", 1  # Docker keeps 2 for itself
    print(printable(line))
    return status
