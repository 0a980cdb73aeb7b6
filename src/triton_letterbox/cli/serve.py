"""Run Triton with safe flags."""

import argparse
import contextlib
import logging
import tempfile
from pathlib import Path

from triton_letterbox.cli.options import add_settings, chosen_settings
from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.deploy import exposure, probe
from triton_letterbox.deploy.address import Address
from triton_letterbox.deploy.launch import check_before_start, models_to_serve
from triton_letterbox.deploy.server import Server, safe_flags, served_models
from triton_letterbox.modelspec import stored
from triton_letterbox.modelspec.flags import ServerFlags

log = logging.getLogger(__name__)

_FLUSH_S = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `serve` to its parser."""
    parser.add_argument(
        "file", metavar="MODEL.onnx", type=Path, nargs="?", help="serve it as the model detect"
    )
    parser.add_argument(
        "--model-repository",
        metavar="DIR",
        type=Path,
        help="the models to serve, with any settings applied to its letterbox and detect models "
        "for this run (default: MODEL.onnx, or else the letterbox model)",
    )
    parser.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    for port, service in enumerate(("http", "grpc", "metrics"), start=8000):
        parser.add_argument(
            f"--{service}-port", metavar="PORT", type=int, default=port, help=f"(default: {port})"
        )
    parser.add_argument("flags", metavar="-- FLAG", nargs="*", help="more flags for tritonserver")
    add_settings(parser, DetectSettings)


def _serve(server: Server, models: Path, flags: ServerFlags) -> bool:
    """Wait while Triton serves. Return True after a signal, or False if it ends by itself.

    After a signal, requests between two models get time to finish. A second signal cuts that short.
    """
    if server.wait_until_ready():
        urls = (server.services[s].url(s) for s in ("http", "grpc") if s in server.services)
        print("Ready at", " and ".join(urls), flush=True)
    try:
        server.process.wait()
    except KeyboardInterrupt:
        if stored.any_chain(served_models(models, flags)):
            probe.flush(server.address, _FLUSH_S)
        return True
    return False


def main(options: argparse.Namespace) -> int:
    """Serve until a signal comes, and return 0. Raises SetupError if Triton fails."""
    address = Address(options.host, options.http_port, options.grpc_port, options.metrics_port)
    given, chosen = options.model_repository, chosen_settings(options)
    if options.file and "detector" in chosen:
        raise ValueError("give either MODEL.onnx or --detector")
    chosen |= {"detector": options.file} if options.file else {}
    flags, was_asked = ServerFlags(options.flags), True
    with tempfile.TemporaryDirectory(prefix="triton-letterbox-") as scratch:
        models = models_to_serve(given, chosen, Path(scratch), config_name=flags.config_name)
        check_before_start(models, flags)
        if risk := exposure.warning(address, flags):
            log.warning("%s", risk)
        with (
            Server(models, address, [*safe_flags(models, options.flags), *options.flags]) as server,
            contextlib.suppress(KeyboardInterrupt),
        ):
            was_asked = _serve(server, models, flags)
    if was_asked and server.process.returncode == 1:
        log.warning("Triton ran out of time to stop, as it does if an HTTP client stays connected")
    elif server.process.returncode:
        raise SetupError(
            f"Triton exited with status {server.process.returncode}: see its log above"
        )
    return 0
