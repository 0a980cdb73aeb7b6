"""Preprocess images, or detect in them, and write the results to a folder."""

import argparse
import functools
import itertools
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from letterbox_client.datasets import WHOLE, Files, Record, StorageError, read_ahead
from letterbox_client.datasets.record import printable
from triton_letterbox.cli import calling, coco, inputs
from triton_letterbox.cli.job import facts, in_process, layouts, ledger, parts, resuming
from triton_letterbox.cli.job.labels import Labels
from triton_letterbox.cli.job.model import JobModel, Outcome
from triton_letterbox.cli.job.readers import Readers
from triton_letterbox.cli.job.served import served_model
from triton_letterbox.cli.job.writer import Writer
from triton_letterbox.cli.options import chosen_settings, make_folder
from triton_letterbox.cli.progress import Progress
from triton_letterbox.core.selection import PER_REQUEST, as_parameters
from triton_letterbox.decode.factory import usable_cores
from triton_letterbox.modelspec import onnx_detector, repository

log = logging.getLogger(__name__)

_MOST_WRITERS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `run` to its parser."""
    inputs.add_inputs(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="where to write")
    flag = functools.partial(parser.add_argument, action="store_true")
    flag("--resume", help="go on from what DIR holds, if it is of the same job")
    inputs.add_part(parser)
    flag("--no-previews", help="write no DIR/previews, which is much faster")
    flag("--no-tensors", help="write no DIR/tensors")
    flag("--save-crops", help="save each detection's crop as a PNG in DIR/crops")
    coco.add_arguments(parser)
    calling.add_arguments(parser)


def _take_labels(options: argparse.Namespace) -> Labels:
    """Read --labels here, since a server that is not started for an ONNX file may not see it."""
    labels = Labels(Path(options.labels) if options.labels else None)
    options.classes = labels.numbered(options.classes)
    if not options.detector:
        options.labels = None
    return labels


def _take_overrides(options: argparse.Namespace) -> dict[str, str]:
    """Remove the options that a server at --url takes with each request, and return those."""
    names = PER_REQUEST if options.url else ()
    return as_parameters({name: vars(options).pop(name) for name in names})


@contextmanager
def _model(options: argparse.Namespace, overrides: Mapping[str, str]) -> Iterator[JobModel]:
    """Yield the model to work with. It is in this process unless only a server can have it."""
    is_here, chosen = not (options.url or options.model_repository), chosen_settings(options)
    file = options.detector and onnx_detector.file_for(options.detector, None)
    if is_here and options.model == (repository.DETECT if file else repository.LETTERBOX):
        calling.warn_of_no_server(options)
        yield in_process.onnx_model(file, chosen) if file else in_process.letterbox_model(chosen)
        return
    with calling.connected(options) as connection:
        yield served_model(connection, options, overrides)


def _manifest(options: argparse.Namespace, model: JobModel, labels: Labels) -> dict[str, Any]:
    """Return what a job must have in common with the one that it resumes."""
    flags = "no_previews", "no_tensors", "save_crops"
    own = {f"--{n.replace('_', '-')}": "given" if getattr(options, n) else "absent" for n in flags}
    own["--key"] = "none" if options.key is None else repr(options.key)
    own |= {"--shard": str(options.shard), "--labels": facts.of_names(labels.names)}
    own["max_bytes"] = str(inputs.max_bytes(options, model.max_bytes))
    return {"inputs": [*map(facts.of_input, options.inputs)], "facts": {**model.facts, **own}}


def _report(progress: Progress, outcomes: list[Outcome]) -> None:
    for record, error, _, _ in outcomes:
        if error:
            progress.say(inputs.complaint(record, error), sys.stderr)
        progress.step(record)


def _work_through(
    model: JobModel, layout: layouts.Layout, records: Iterator[Record], writer: Writer
) -> None:
    """Take the records through the model. If the store fails, finish those that were read."""
    failures = []

    def until_a_failure() -> Iterator[Record]:
        try:
            yield from records
        except StorageError as error:
            failures.append(error)

    # With nothing left to do, the network is never loaded.
    if first := [*itertools.islice(readable := until_a_failure(), 1)]:
        with closing(model.outcomes(itertools.chain(first, readable), layout.arrays)) as runs:
            writer.write(runs)
    if failures:
        raise failures[0]


def _run(
    options: argparse.Namespace, files: Files, model: JobModel, labels: Labels
) -> ledger.Finished:
    """Finish the job's lines and files, print the totals, and return them."""
    out, threads = options.out, min(usable_cores(), _MOST_WRITERS)
    wanted = layouts.Wanted(not options.no_tensors, not options.no_previews, options.save_crops)
    manifest = _manifest(options, model, labels)
    max_bytes = inputs.max_bytes(options, model.max_bytes)
    # Each reading worker gets a copy of this, and `files` may hold a million names.
    read = functools.partial(files.of_records.read, key=options.key, max_bytes=max_bytes)
    rest, is_complete = resuming.Rest(ledger.Finished(), files), False
    with ExitStack() as stack:
        layout = stack.enter_context(closing(layouts.layout_for(model, wanted, labels, threads)))
        readers = stack.enter_context(closing(Readers(read)))
        if options.resume:
            rest = resuming.rest_of(out, manifest, files, readers.read)
        if done := rest.finished.records:
            print(f"Resuming after {inputs.counted(done, 'finished record')}", file=sys.stderr)
            if gone := [name for name in layout.folders if not (out / name).is_dir()]:
                log.warning(
                    "%s/ is gone, and the finished records' files are not made again", gone[0]
                )
            if options.url:
                log.warning("a server does not show its weights, so they are taken to be the same")
        lines = stack.enter_context(closing(ledger.Ledger(out, manifest, rest.finished)))
        try:
            with (
                closing(Progress(files, done)) as progress,
                closing(read_ahead(rest.files, readers.read, readers.read_run)) as ahead,
            ):
                report = functools.partial(_report, progress)
                records = itertools.chain(rest.begun, ahead)
                _work_through(model, layout, records, Writer(out, layout, lines, threads, report))
            lines.open()  # There may have been no record left.
            is_complete = True
        finally:
            count, bad, *_ = lines.finished
            if count or is_complete:
                totals = inputs.totals_line(f"{count - bad:,} done", bad, files, is_complete)
                print(f"{totals}: see {printable(out / ledger.LINES)}")
    return lines.finished


def main(options: argparse.Namespace) -> int:
    """Write every image's results to --out. Return 1 if some were bad, and otherwise 0."""
    calling.resolve_model(options)
    labels, overrides = _take_labels(options), _take_overrides(options)
    if not options.detector and any(each.lower().endswith(".onnx") for each in options.inputs):
        log.warning("an ONNX file among the inputs is taken for an image: give it as --model FILE")
    out: Path = options.out
    written = layouts.TENSORS, layouts.PREVIEWS, *[layouts.CROPS] * options.save_crops
    files = Files(options.inputs, [out / name for name in written], options.shard)
    export = coco.export_for(options)
    if options.shard != WHOLE:
        has_pictures = options.save_crops or not options.no_previews
        parts.require_its_own_folder(out, options.shard, options.inputs if has_pictures else ())
    make_folder(out)
    with ledger.locked(out):
        with _model(options, overrides) as model:
            if export:
                export.check(model.format, labels.names or model.names)
            finished = _run(options, files, model, labels)
        if export:
            export.write(out / ledger.LINES)
    return 1 if finished.bad else 0
