"""Choosing the models to serve, and starting a Triton for the length of one command."""

import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings
from triton_letterbox.deploy import gpu_check
from triton_letterbox.deploy.address import Address
from triton_letterbox.deploy.server import Server, safe_flags
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import repository

_MODEL_WARNING = re.compile(r"^W\d{4} .*?\] \"?[\w.+@-]+/[\w.+@-]+: (.*?)\"?$", re.M)
_LOAD_FAILURE = re.compile(r"failed to load .*? version \d+: (?:\w+: )+(.*?)(?:\\n|\"?$)", re.M)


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
    given: Path | None, chosen: dict[str, str], scratch: Path, only: str | None = None
) -> Path:
    """Return the path of a model repository that has the `chosen` settings.

    It holds the models of `given`, or if that is None the letterbox model alone. Any files are
    written to `scratch`. With `only`, the settings apply to just that model of `given`.
    """
    if given is None:
        repository.write(scratch, _for_this_machine(chosen), for_our_client=True)
    elif not given.is_dir():
        raise SetupError(f"{str(given)!r} is not a folder: `triton-letterbox init` writes one")
    elif chosen:
        repository.overlay(given, chosen, scratch, only)
    else:
        return given
    return scratch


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
        print("Starting Triton", file=sys.stderr)
        with (
            log_path.open("wb") as log,
            Server(models, Address(), safe_flags(models), log, shares_memory) as server,
        ):
            ready = server.wait_until_ready()
            text = log_path.read_text(errors="replace")
            if not ready:
                failure = _LOAD_FAILURE.search(text)
                reason = failure[1] if failure else "\n" + text[-3000:]
                raise SetupError(f"Triton did not start: {reason}")
            for warning in dict.fromkeys(_MODEL_WARNING.findall(text)):
                print(f"triton-letterbox: {warning}", file=sys.stderr)
            yield server.address
