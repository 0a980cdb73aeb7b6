"""Choosing the models to serve, and starting a Triton for the length of one command."""

import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from letterbox_client.datasets.record import printable
from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings
from triton_letterbox.deploy import gpu_check, hazards, server_log
from triton_letterbox.deploy.address import Address
from triton_letterbox.deploy.server import Server, safe_flags, served_models
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import overlay, repository, templates
from triton_letterbox.modelspec.flags import ServerFlags

log = logging.getLogger(__name__)


def _for_this_machine(chosen: dict[str, str]) -> dict[str, str]:
    """Return `chosen`, with `device=cpu` if `auto` would pick a GPU that cannot be used.

    Raises SetupError if the settings demand such a GPU.
    """
    settings = Settings.parse(chosen)
    if not cuda.wants_gpu(settings):
        return chosen
    with cuda.or_else_the_cpu(settings):
        gpu_check.require_usable(settings.device_index or 0)
        return chosen
    return {**chosen, "device": "cpu"}


def models_to_serve(
    given: Path | None,
    chosen: dict[str, str],
    scratch: Path,
    only: str | None = None,
    config_name: str = "",
) -> Path:
    """Return the path of a model repository that has the `chosen` settings.

    It holds the models of `given`, or if that is None the letterbox model alone. Any files are
    written to `scratch`. With `only`, the settings apply to just that model of `given`.
    `config_name` is the server's --model-config-name.
    """
    if given is None:
        repository.write(scratch, _for_this_machine(chosen), for_our_client=True)
    elif not given.is_dir():
        raise SetupError(f"{str(given)!r} is not a folder: `triton-letterbox init` writes one")
    elif chosen:
        overlay.write(given, chosen, scratch, only, config_name)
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
    given: Path | None, model: str, chosen: dict[str, str], shares_memory: bool = False
) -> Iterator[Address]:
    """Run Triton on free local ports for the block, and yield its address once it is ready.

    It serves `model` with the `chosen` settings, from the repository `given` if there is one.
    `shares_memory` lets clients register shared memory. Of Triton's log, only the models' warnings
    are shown, or in a SetupError the reason why it did not start.
    """
    if model != repository.LETTERBOX and given is None:
        raise ValueError(f"say where {model!r} is, with --model-repository or --url")
    if given and given.is_dir() and not (given / model).is_dir():
        names = ", ".join(sorted(path.name for path in given.iterdir() if path.is_dir()))
        raise ValueError(f"{str(given)!r} has no model {model!r}: --model may be {names}")
    with tempfile.TemporaryDirectory(prefix="triton-letterbox-") as scratch:
        log_path = Path(scratch, "triton.log")
        models = models_to_serve(given, chosen, Path(scratch, "models"), model)
        if given is None:  # its only client is this command, which may load it as hard as it likes
            config = models / model / "config.pbtxt"
            config.write_text(templates.without_queue_limit(config.read_text()))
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
