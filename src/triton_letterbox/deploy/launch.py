"""Choosing the models to serve, and starting a Triton for the length of one command."""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from letterbox_client.datasets.record import printable
from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings
from triton_letterbox.deploy import gpu_check, hazards, server_log
from triton_letterbox.deploy.address import Address
from triton_letterbox.deploy.server import Server, safe_flags, served_models
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import (
    json_model,
    onnx_detector,
    overlay,
    repository,
    stored,
    templates,
)
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.networks import preflight
from triton_letterbox.networks.inference import Described, describe
from triton_letterbox.networks.session import require_gpu_runtime

log = logging.getLogger(__name__)


def _for_this_machine(chosen: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `chosen`, with `device=cpu` if `auto` would pick a GPU that cannot be used.

    Raises SetupError if the settings demand such a GPU.
    """
    settings = Settings(device=chosen.get("device", "auto"))
    if not cuda.wants_gpu(settings):
        return chosen
    with cuda.or_else_the_cpu(settings):
        if "detector" in chosen:
            require_gpu_runtime()
        gpu_check.require_usable(settings.device_index or 0)
        return chosen
    return {**chosen, "device": "cpu"}


def print_report(lines: Iterable[str]) -> None:
    """Print what was inferred about a model, on stderr, since a command's stdout may be data."""
    print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)


def checked_network(path: Path, chosen: Mapping[str, Any], is_whole: bool = True) -> Described:
    """Describe an ONNX file, and try it. Raises SetupError or ValueError if it would not work.

    Unless `chosen` `is_whole`, a stored model has more settings.
    """
    described = describe(path, chosen, warns=is_whole)
    preflight.require_runnable(described)
    print_report(described.report)
    return described


def _holds_only_the_second(given: Path | None, chosen: Mapping[str, Any]) -> bool:
    """Return whether `detect` must be written for an ONNX file, beside the models of `given`."""
    if not (given and {"detector", "second_model"} <= chosen.keys()):
        return False
    names = repository.DETECT, repository.DETECT + json_model.SUFFIX
    is_taken = any(os.path.lexists(given / name) for name in names)
    has_detect = any("detector" in each.config.parameters for each in stored.models([given]))
    return not (is_taken or has_detect) and bool(onnx_detector.file_for(chosen["detector"], given))


def models_to_serve(
    given: Path | None,
    chosen: Mapping[str, Any],
    scratch: Path,
    only: str | None = None,
    config_name: str = "",
) -> Path:
    """Return the path of a model repository that has the `chosen` settings.

    It holds the models of `given`. If that is None, it holds `detect` if the chosen detector is an
    ONNX file, and otherwise the letterbox model. Any files are written to `scratch`. With `only`,
    the settings apply to just that model of `given`. `config_name` is the server's
    --model-config-name.
    """
    if given and not given.is_dir():
        raise SetupError(f"{str(given)!r} is not a folder: `triton-letterbox init` writes one")
    file = onnx_detector.file_for(chosen["detector"], given) if "detector" in chosen else None
    is_new = given is None or _holds_only_the_second(given, chosen)
    network = checked_network(file, chosen, is_new) if file else None
    if is_new and network:
        if given:
            scratch.mkdir(exist_ok=True)
            overlay.link_the_rest(given, scratch)
        placed = network._replace(chosen=dict(_for_this_machine(network.chosen)))
        repository.write_onnx(scratch, placed, link=True, say=print_report)
    elif given is None:
        Settings.parse(chosen)  # A bad setting is told before the wait for a GPU.
        repository.write(scratch, _for_this_machine(chosen), for_our_client=True)
    elif chosen:
        overlay.write(given, chosen, scratch, only, config_name, network, print_report)
    else:
        return given
    return scratch


def check_before_start(models: Path, flags: ServerFlags) -> None:
    """Raise SetupError if serving `models` would crash, hang or mislead, and log lesser risks."""
    served, failures = served_models(models, flags), []
    found = [finding for _, finding in hazards.find(served, flags)]
    for level, fact, fix in [*found, *hazards.of_shared_memory(served, flags)]:
        if level == "FAIL":
            failures.append(f"{fact}: {fix}")
        else:
            log.warning("%s", printable(f"{fact}: {fix}"))
    if failures:
        raise SetupError("\n".join(map(printable, failures)))


@contextmanager
def own_server(
    given: Path | None, model: str, chosen: Mapping[str, Any], shares_memory: bool = False
) -> Iterator[Address]:
    """Run Triton on free local ports for the block, and yield its address once it is ready.

    It serves `model` with the `chosen` settings, from the repository `given` if there is one.
    `shares_memory` lets clients register shared memory. Of Triton's log, only the models' warnings
    are shown, or in a SetupError the reason why it did not start.
    """
    alone = repository.DETECT if "detector" in chosen else repository.LETTERBOX
    if model != alone and given is None:
        raise ValueError(
            f"{model!r} is no ONNX file: give --model one, or say where a model of that name is, "
            "with --model-repository or --url"
        )
    is_written = model == alone and _holds_only_the_second(given, chosen)
    if given and given.is_dir() and not (is_written or (given / model).is_dir()):
        names = ", ".join(sorted(path.name for path in given.iterdir() if path.is_dir()))
        raise ValueError(f"{str(given)!r} has no model {model!r}: --model may be {names}")
    with tempfile.TemporaryDirectory(prefix="triton-letterbox-") as scratch:
        log_path = Path(scratch, "triton.log")
        models = models_to_serve(given, chosen, Path(scratch, "models"), model)
        if given is None:  # its only client is this command, which may load it as hard as it likes
            config = models / model / "config.pbtxt"
            config.write_text(templates.without_queue_limit(config.read_text()))
            shutil.rmtree(models / f"{model}{json_model.SUFFIX}", ignore_errors=True)
        check_before_start(models, ServerFlags())
        print("Starting Triton", file=sys.stderr)
        with (
            log_path.open("wb") as output,
            Server(models, Address(), safe_flags(models), output, shares_memory) as server,
        ):
            ready = server.wait_until_ready()
            text = log_path.read_text(errors="replace")
            if not ready:
                reason = server_log.why_it_failed(text, server.process.returncode, given is None)
                reason = reason.replace(str(server.repository), str(given or server.repository))
                raise SetupError(f"Triton did not start: {reason}")
            for warning in server_log.model_warnings(text):
                print(f"triton-letterbox: {warning}", file=sys.stderr)
            yield server.address
