"""Preprocess files and folders, or detect in them, and write the results to a folder."""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tqdm import tqdm

from letterbox_client.connection import Connection
from triton_letterbox.cli import inputs, results
from triton_letterbox.cli.inputs import Problem
from triton_letterbox.cli.options import add_settings, chosen_settings, models_to_serve
from triton_letterbox.errors import SetupError
from triton_letterbox.settings import DetectSettings, Settings
from triton_letterbox.triton import repository
from triton_letterbox.triton.server import Address, Server, safe_flags

_FILES_PER_CALL = 16
_MODEL_WARNING = re.compile(r"^W\d{4} .*?\] \"?[\w.+@-]+/[\w.+@-]+: (.*?)\"?$", re.M)
_LOAD_FAILURE = re.compile(r"failed to load .*? version \d+: (?:\w+: )+(.*?)(?:\\n|\"?$)", re.M)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", metavar="INPUT", nargs="+", type=Path, help="a file or a folder")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="where to write")
    parser.add_argument(
        "--url", help="grpc://HOST:PORT or http://HOST:PORT (default: start Triton for this run)"
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        default=repository.LETTERBOX,
        help="letterbox for tensors, detect for boxes, or another name that either has "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--model-repository", metavar="DIR", type=Path, help="the models to start Triton with"
    )
    parser.add_argument(
        "--labels", metavar="FILE", type=Path, help="the name of each class, one to a line"
    )
    add_settings(parser, DetectSettings)


@contextmanager
def _own_server(options: argparse.Namespace, chosen: dict[str, str]) -> Iterator[str]:
    """Start Triton and yield its URL. Of its log, only what the user must know is shown."""
    if options.model != repository.LETTERBOX and options.model_repository is None:
        raise ValueError(f"say where {options.model!r} is, with --model-repository or --url")
    if (
        (given := options.model_repository)
        and given.is_dir()
        and not (given / options.model).is_dir()
    ):
        names = ", ".join(sorted(path.name for path in given.iterdir() if path.is_dir()))
        raise ValueError(f"{str(given)!r} has no model {options.model!r}: --model may be {names}")
    with tempfile.TemporaryDirectory(prefix="triton-letterbox-") as scratch:
        view, log_path = Path(scratch, "models"), Path(scratch, "triton.log")
        models = models_to_serve(options.model_repository, chosen, view, options.model)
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
    connection: Connection, paths: list[Path], options: argparse.Namespace, labels: list[str]
) -> list[tuple[Path, Problem]]:
    """Write every file's results, and return the bad ones."""
    model = connection.model(options.model)
    max_bytes = Settings(max_bytes=options.max_bytes or Settings.max_bytes).max_bytes
    bad = []
    with (
        closing(results.folder_for(model, options.out, labels)) as folder,
        tqdm(
            total=len(paths), unit=" images", mininterval=0.1 if sys.stderr.isatty() else 10
        ) as progress,
    ):
        for start in range(0, len(paths), _FILES_PER_CALL):
            group = paths[start : start + _FILES_PER_CALL]
            read = [inputs.read(path, max_bytes) for path in group]
            files = [memoryview(b"" if isinstance(file, Problem) else file) for file in read]
            replies = connection.ask(model, files, folder.outputs)
            for path, given, file, reply in zip(group, read, files, replies, strict=True):
                if reply.error is None:
                    folder.add(path, file, reply)
                else:
                    problem = given if isinstance(given, Problem) else Problem(*reply.error.args)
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
    if options.url and options.model_repository:
        raise ValueError("give either --url or --model-repository")
    labels = inputs.read_labels(options.labels) if options.labels else []
    out: Path = options.out
    paths, passed_over = inputs.find(options.inputs, [out / name for name in results.FOLDERS])
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        url = options.url or stack.enter_context(_own_server(options, chosen))
        bad = _process(stack.enter_context(closing(Connection(url))), paths, options, labels)
    for path, (code, message) in bad:
        print(_printable(f"{path}: {code}: {message}"), file=sys.stderr)
    summary = f"{len(paths) - len(bad)} done, {len(bad)} bad"
    if passed_over:
        summary += f", {passed_over} skipped as hidden or not images"
    print(_printable(f"{summary}: see {out / 'results.jsonl'}"))
    return 1 if bad else 0
