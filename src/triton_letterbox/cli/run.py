"""Preprocess files and folders, and write their tensors, previews and results.jsonl."""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tqdm import tqdm

from letterbox_client import Client
from triton_letterbox.cli import inputs, results
from triton_letterbox.cli.inputs import Problem
from triton_letterbox.cli.options import add_settings, chosen_settings, for_this_machine
from triton_letterbox.errors import SetupError
from triton_letterbox.presets import PRESETS
from triton_letterbox.settings import Settings
from triton_letterbox.triton import repository
from triton_letterbox.triton.server import Address, Server, safe_flags

_FILES_PER_CALL = 16
_MODEL_WARNING = re.compile(r"^W\d{4} .*?\] \"?letterbox/\w+: (.*?)\"?$", re.M)
_LOAD_FAILURE = re.compile(r"failed to load .*? version \d+: (?:\w+: )+(.*?)(?:\\n|\"?$)", re.M)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", metavar="INPUT", nargs="+", type=Path, help="a file or a folder")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="where to write")
    parser.add_argument(
        "--url", help="grpc://HOST:PORT or http://HOST:PORT (default: start Triton for this run)"
    )
    add_settings(parser)


@contextmanager
def _own_server(chosen: dict[str, str]) -> Iterator[str]:
    """Start Triton and yield its URL. Of its log, only what the user must know is shown."""
    chosen = for_this_machine(chosen)
    with tempfile.TemporaryDirectory(prefix="triton-letterbox-") as scratch:
        models, log_path = Path(scratch, "models"), Path(scratch, "triton.log")
        repository.write(models, chosen)
        print("Starting Triton", file=sys.stderr)
        with (
            log_path.open("wb") as log,
            Server(models, Address(), safe_flags(models), log) as server,
        ):
            ready = server.wait_until_ready()
            text = log_path.read_text(errors="replace")
            if not ready:
                failure = _LOAD_FAILURE.search(text)
                reason = failure[1] if failure else "\n" + text[-3000:]
                raise SetupError(f"Triton did not start: {reason}")
            for warning in dict.fromkeys(_MODEL_WARNING.findall(text)):
                print(f"triton-letterbox: {warning}", file=sys.stderr)
            yield server.address.url("grpc")


def _process(
    client: Client, paths: list[Path], settings: Settings, out: Path
) -> list[tuple[Path, Problem]]:
    """Write every file's results, and return the bad ones."""
    client([])  # a missing server must not cost the results of an earlier run
    bad = []
    with (
        closing(results.Results(out, PRESETS[settings.preset])) as folder,
        tqdm(
            total=len(paths), unit=" images", mininterval=0.1 if sys.stderr.isatty() else 10
        ) as progress,
    ):
        for start in range(0, len(paths), _FILES_PER_CALL):
            group = paths[start : start + _FILES_PER_CALL]
            files = [inputs.read(path, settings.max_bytes) for path in group]
            batch = client([b"" if isinstance(file, Problem) else file for file in files])
            for row, (path, file, error) in enumerate(zip(group, files, batch.errors, strict=True)):
                if error is None:
                    folder.add(path, batch, row)
                else:
                    problem = file if isinstance(file, Problem) else Problem(*error.args)
                    folder.add_failure(path, problem)
                    bad.append((path, problem))
                progress.update()
    return bad


def _printable(text: object) -> str:
    """File names can hold line breaks and terminal escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def main(options: argparse.Namespace) -> int:
    chosen = chosen_settings(options)
    if options.url and chosen.keys() - {"max_bytes"}:
        names = ", ".join(sorted(chosen.keys() - {"max_bytes"}))
        raise ValueError(f"with --url the server's own settings apply: leave out {names}")
    out: Path = options.out
    paths, passed_over = inputs.find(options.inputs, [out / name for name in results.FOLDERS])
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        url = options.url or stack.enter_context(_own_server(chosen))
        bad = _process(stack.enter_context(Client(url)), paths, Settings.parse(chosen), out)
    for path, (code, message) in bad:
        print(_printable(f"{path}: {code}: {message}"), file=sys.stderr)
    summary = f"{len(paths) - len(bad)} done, {len(bad)} bad"
    if passed_over:
        summary += f", {passed_over} skipped as hidden or not images"
    print(_printable(f"{summary}: see {out / 'results.jsonl'}"))
    return 1 if bad else 0
