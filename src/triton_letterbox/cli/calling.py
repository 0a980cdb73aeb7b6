"""The server that a command calls: the one at --url, or one that is started for it."""

import argparse
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from letterbox_client.connection import Connection
from letterbox_client.options import IN_FLIGHT, Options
from triton_letterbox.cli.options import add_settings, chosen_settings
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.deploy.launch import own_server
from triton_letterbox.modelspec import onnx_detector, repository

log = logging.getLogger(__name__)


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError("must be 'NAME: VALUE'")
    return name.strip(), value.strip()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that choose and reach a server. Call this last: the settings are many."""
    add = parser.add_argument_group("server").add_argument
    add(
        "--url",
        help="grpc://HOST:PORT or http://HOST:PORT, or with TLS grpcs:// or https:// "
        "(default: start Triton, unless `run` needs none)",
    )
    add(
        "--model",
        metavar="NAME|FILE",
        default=repository.LETTERBOX,
        help="an ONNX file; or letterbox for tensors, detect for boxes, or another name that "
        "either has (default: %(default)s)",
    )
    add("--model-repository", metavar="DIR", type=Path, help="the models to start Triton with")
    add(
        "--in-flight",
        metavar="N",
        type=int,
        default=IN_FLIGHT,
        help="requests at once (default: %(default)s)",
    )
    add("--timeout-s", metavar="SECONDS", type=float, help="for each request (default: none)")
    add("--retries", metavar="N", type=int, help="while it is unavailable (default: for 30 s)")
    add("--header", metavar="'NAME: VALUE'", type=_header, action="append", help="may be repeated")
    add("--ca-cert", metavar="FILE", help="trust these certificates, and not the system's")
    add("--client-cert", metavar="FILE", help="for a server that asks for one")
    add("--client-key", metavar="FILE", help="its key, if that is in a file of its own")
    add_settings(parser, DetectSettings)


def resolve_model(options: argparse.Namespace) -> None:
    """If --model is an ONNX file, make that the `detector`, and `detect` the model to call."""
    given = options.model_repository
    if isinstance(options.detector, Path):  # It has been done.
        return
    if options.url:  # Only the server knows its models' names, and none has a slash.
        if "/" in options.model:
            raise ValueError("with --url, --model is the name of a model there, such as detect")
    elif "://" in options.model:
        raise ValueError("--model must be a local file or a name, and not a URL: download it first")
    elif options.model != repository.LETTERBOX and (
        file := onnx_detector.file_for(options.model, given)
    ):
        if options.detector:
            raise ValueError("--model names a file, so leave out --detector")
        options.model, options.detector = repository.DETECT, file
    elif options.detector and not given and options.model == repository.LETTERBOX:
        options.model = repository.DETECT


def warn_of_no_server(options: argparse.Namespace) -> None:
    """Warn of the options for reaching a server, where a command works without one."""
    names = "timeout_s", "retries", "header", "ca_cert", "client_cert", "client_key"
    given = ["in_flight"] * (options.in_flight != IN_FLIGHT)
    given += [name for name in names if getattr(options, name) is not None]
    if given:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in given)
        log.warning("%s cannot apply without --url or --model-repository", flags)


@contextmanager
def connected(
    options: argparse.Namespace,
    scheme: str = "grpc",
    unless_chosen: Mapping[str, str] | None = None,
    shares_memory: bool = False,
) -> Iterator[Connection]:
    """Yield a connection to the server at --url, or else to one that runs for the block.

    The other arguments apply only to a server that is started here. `scheme` is its protocol,
    `unless_chosen` holds default settings for the letterbox model alone, and `shares_memory`
    lets clients register shared memory. `options.model` is then the name of the model to call.
    """
    resolve_model(options)
    chosen, given = chosen_settings(options), options.model_repository
    if options.url and chosen.keys() - {"max_bytes"}:
        names = ", ".join(sorted(chosen.keys() - {"max_bytes"}))
        raise ValueError(f"with --url the server's own settings apply: leave out {names}")
    if options.url and given:
        raise ValueError("give either --url or --model-repository")
    client_options = Options(
        options.in_flight,
        options.timeout_s,
        options.retries,
        dict(options.header or ()),
        options.ca_cert,
        options.client_cert,
        options.client_key,
    )
    with ExitStack() as stack:
        if not (url := options.url):
            chosen = (
                chosen if given or "detector" in chosen else {**(unless_chosen or {}), **chosen}
            )
            server = own_server(given, options.model, chosen, shares_memory)
            url = stack.enter_context(server).url(scheme)
        yield stack.enter_context(closing(Connection(url, client_options)))
