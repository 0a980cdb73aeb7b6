"""Preprocess images, or detect in them, and write the results to a folder."""

import argparse
import logging
import sys
from contextlib import closing
from pathlib import Path

from letterbox_client.datasets import Files
from letterbox_client.datasets.record import printable
from triton_letterbox.cli import calling, inputs, results
from triton_letterbox.cli.labels import Labels
from triton_letterbox.cli.options import make_folder
from triton_letterbox.core.selection import PER_REQUEST, as_parameters

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `run` to its parser."""
    inputs.add_inputs(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="where to write")
    parser.add_argument(
        "--save-crops", action="store_true", help="save each detection's crop as a PNG in DIR/crops"
    )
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


def main(options: argparse.Namespace) -> int:
    """Write every image's results to --out. Return 1 if some were bad, and otherwise 0."""
    calling.resolve_model(options)
    labels, overrides = _take_labels(options), _take_overrides(options)
    if not options.detector and any(each.lower().endswith(".onnx") for each in options.inputs):
        log.warning("an ONNX file among the inputs is taken for an image: give it as --model FILE")
    out: Path = options.out
    written = *results.FOLDERS, *[results.CROPS] * options.save_crops
    files = Files(options.inputs, excluded=[out / name for name in written])
    make_folder(out)
    good, bad, is_complete = 0, 0, False
    try:
        with results.locked(out), calling.connected(options) as connection:
            model = connection.model(options.model)
            with (
                closing(results.folder_for(model, out, labels, options.save_crops)) as folder,
                closing(inputs.Progress(files)) as progress,
            ):
                records = inputs.records(files, options, model)
                replies = connection.ask(model, records, folder.outputs, overrides=overrides)
                for record, reply in replies:
                    if reply.error:
                        folder.add_failure(record, reply.error)
                        progress.say(inputs.complaint(record, reply.error), sys.stderr)
                        bad += 1
                    else:
                        folder.add(record, reply)
                        good += 1
                    progress.step()
        is_complete = True
    finally:
        if good or bad:
            line = inputs.totals_line(f"{good:,} done", bad, files, is_complete)
            print(f"{line}: see {printable(out / results.LINES)}")
    return 1 if bad else 0
