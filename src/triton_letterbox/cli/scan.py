"""Find the bad images in a data set."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import closing

from letterbox_client.connection import Connection
from letterbox_client.datasets import Files, Record
from letterbox_client.datasets.record import printable
from triton_letterbox.cli import calling, inputs
from triton_letterbox.cli.progress import Progress
from triton_letterbox.cli.summary import Summary
from triton_letterbox.core.errors import ImageError

# Every image is decoded whole whatever the canvas, and nobody looks at this one.
_SMALL_CANVAS = {"width": "32", "height": "32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `scan` to its parser."""
    inputs.add_inputs(parser)
    inputs.add_part(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    calling.add_arguments(parser)
    parser.epilog = "A server of its own gets a canvas of 32 x 32, unless one is set."


def _as_json(record: Record, error: ImageError) -> str:
    place = {"file": str(record.file), "index": record.index, "offset": record.offset}
    return json.dumps({**place, "name": record.name, "code": error.code, "message": error.message})


def _scan(
    connection: Connection,
    files: Files,
    options: argparse.Namespace,
    summary: Summary,
    line_for: Callable[[Record, ImageError], str],
) -> None:
    model = connection.model(options.model)
    outputs = [name for name in ("info", "source_size") if name in model.outputs]
    records = inputs.records(files, options, model)
    with closing(records), closing(Progress(files)) as progress:
        for record, (arrays, error) in connection.ask(model, records, outputs, together=True):
            if error:
                progress.say(line_for(record, error), sys.stdout)
                summary.codes[error.code] += 1
            else:
                format = json.loads(arrays["info"][0])["format"] if "info" in arrays else None
                size = arrays["source_size"].tolist() if "source_size" in arrays else None
                summary.add(len(record.data), format, size)
            progress.step(record)


def main(options: argparse.Namespace) -> int:
    """Print each bad image and then a summary. Return 1 if some were bad, and otherwise 0."""
    files, summary, is_complete = Files(options.inputs, part=options.shard), Summary(), False
    canvas = {} if options.width or options.height or options.stride else _SMALL_CANVAS

    def json_line(record: Record, error: ImageError) -> str:
        return (", " if summary.codes else "  ") + _as_json(record, error)

    with calling.connected(options, unless_chosen=canvas) as connection:
        connection.model(options.model).require(())
        if options.json:
            print('{"bad": [')
        try:
            line_for = json_line if options.json else inputs.complaint
            _scan(connection, files, options, summary, line_for)
            is_complete = True
        finally:  # what was found stands, even if the server or the user ends the scan
            facts = summary.facts() | {
                "skipped": files.skipped.total(),
                "complete": is_complete,
            }
            if options.json:
                print(f'], "summary": {json.dumps(facts)}}}')
            else:
                done = f"{inputs.counted(facts['records'], 'record')}: {summary.good:,} good"
                print(inputs.totals_line(done, facts["bad"], files, is_complete))
                print("".join(f"{printable(line)}\n" for line in summary.lines()), end="")
    return 1 if summary.codes else 0
