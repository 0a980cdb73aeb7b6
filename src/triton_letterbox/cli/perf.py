"""Load-test a model with perf_analyzer, on your own images."""

import argparse
import csv
import itertools
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from letterbox_client import ImageError, ServerError
from letterbox_client.connection import Connection
from letterbox_client.datasets import Files, Record
from letterbox_client.datasets.record import printable
from letterbox_client.model import Model
from triton_letterbox.cli import calling, inputs
from triton_letterbox.cli.options import count, make_folder
from triton_letterbox.cli.plot import plot
from triton_letterbox.core.errors import STATUS
from triton_letterbox.core.settings import MB
from triton_letterbox.deploy import perf_analyzer
from triton_letterbox.deploy.perf_analyzer import Measurement

_MOST_BYTES = 128 * MB  # perf_analyzer reads all of them anew for each level
_MOST_BAD = 100
_IMAGE_ERROR = re.compile(rf"image 0: ({'|'.join(STATUS)}): (.*)")
_LARGE_REPLIES = (
    "Each reply carries {:.1f} MB, and sending that can cost more than making it. To see the "
    "model's own speed, test `detect`, or without --url add --shared-memory cuda (or system)."
)
_NO_CHART = (
    "There is no chart, because matplotlib does not import ({}). To get one next time, run "
    "pip install '.[plot]' in the project's folder."
)
_TLS_FILES = {  # for gRPC, and for HTTP
    True: ("grpc-root-certifications", "grpc-certificate-chain", "grpc-private-key"),
    False: ("https-ca-certificates", "https-client-certificate", "https-private-key"),
}


def _levels(text: str) -> list[int]:
    return sorted({count(word.strip()) for word in text.split(",")})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `perf` to its parser."""
    inputs.add_inputs(parser)
    add, default = parser.add_argument, " (default: %(default)s)"
    levels = "requests in flight, for each measurement" + default
    add("--concurrency", metavar="N,N", type=_levels, default="1,2,4,8,16,32,64", help=levels)
    add(
        "--seconds",
        metavar="N",
        type=count,
        default=3,
        help="of each measurement, at least" + default,
    )
    add("--images", metavar="N", type=count, default=256, help="the most to use" + default)
    add("--protocol", choices=("grpc", "http"), help="without --url (default: grpc)")
    add("--shared-memory", choices=("system", "cuda"), help="in place of sending the tensors")
    add("--out", metavar="DIR", type=Path, default="perf", help="where to write" + default)
    add("--perf-analyzer", metavar="FILE", help="(default: the first that runs here)")
    calling.add_arguments(parser)


def _image_error(connection: Connection, model: Model, record: Record) -> ImageError | None:
    """Send one record, and return its image's error or None.

    This is for a model without `status`, such as an ensemble, where a bad image fails the request.
    """
    try:
        if not record.error:
            connection.call(model, record.data, [*model.outputs][-1:])
    except ServerError as refusal:
        if not (named := _IMAGE_ERROR.search(str(refusal))):
            raise
        return ImageError(*named.groups())  # type: ignore[arg-type]
    return record.error


def _sample(
    connection: Connection, model: Model, files: Files, options: argparse.Namespace
) -> list[bytes]:
    """Return the first files that the model can decode, since perf_analyzer stops at an error.

    Trying them also starts the decoders before the measurement.
    """
    records = inputs.records(files, options, model)
    if "status" in model.outputs:
        outcomes = ((r, reply.error) for r, reply in connection.ask(model, records, ()))
    else:
        outcomes = ((record, _image_error(connection, model, record)) for record in records)
    good: list[bytes] = []
    bad = size = 0
    for record, error in outcomes:
        if error:
            print(f"Left out {inputs.complaint(record, error)}", file=sys.stderr)
            bad += 1
        else:
            good.append(record.data)
            size += len(record.data)
        if len(good) == options.images or size >= _MOST_BYTES or (bad == _MOST_BAD and not good):
            break
    records.close()
    if not good:
        raise ValueError("none of the images that were tried can be decoded")
    return good


def _arguments(connection: Connection, model: Model) -> list[str]:
    url, client_options = connection.url, connection.options
    address = str(url) if url.scheme == "https" else url.address
    arguments = ["-m", model.name, "-i", "grpc" if url.is_grpc else "http", "-u", address]
    for name, value in client_options.headers.items():
        arguments += ["-H", f"{name.lower()}:{value}"]
    pems = (
        client_options.ca_cert,
        client_options.client_cert,
        client_options.client_key or client_options.client_cert,
    )
    for option, file in zip(_TLS_FILES[url.is_grpc], pems, strict=True):
        arguments += [f"--ssl-{option}-file={file}"] * bool(file)
    return arguments + ["--ssl-grpc-use-ssl"] * (url.scheme == "grpcs")


def _prepare(
    connection: Connection, files: Files, options: argparse.Namespace, data: Path
) -> tuple[str, list[str]]:
    """Write the requests to `data`, and return a title and perf_analyzer's arguments."""
    model = connection.model(options.model)
    sample, arguments = _sample(connection, model, files, options), _arguments(connection, model)
    perf_analyzer.write_inputs(data, model.input["name"], model.input["data_type"], sample)
    # perf_analyzer asks for every output. Under `stride`, their size depends on the image.
    replies = (connection.call(model, file, model.outputs) for file in sample)
    is_fixed = all("-1" not in map(str, output["dims"]) for output in model.outputs.values())
    largest = max(
        reply.as_numpy(name).nbytes
        for reply in itertools.islice(replies, 1 if is_fixed or not options.shared_memory else None)
        for name in model.outputs
    )
    title = f"{model.name} over {connection.url.scheme}"
    if kind := options.shared_memory:
        arguments += [f"--shared-memory={kind}", f"--output-shared-memory-size={largest + 4096}"]
        title += f" and {kind} shared memory"
    elif largest > MB:
        print(_LARGE_REPLIES.format(largest / 1e6), file=sys.stderr)
    mean_kb = sum(map(len, sample)) / len(sample) / 1000
    title += f", {inputs.counted(len(sample), 'image')} of {mean_kb:,.0f} kB"
    return printable(title + " on average" * (len(sample) > 1)), arguments


def _save(folder: Path, title: str, results: list[Measurement]) -> None:
    """Write perf.csv, and also perf.png if matplotlib is installed."""
    table, chart = folder / "perf.csv", folder / "perf.png"
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([Measurement._fields, *results])
    try:
        plot(chart, title, results)
    except ImportError as error:
        chart.unlink(missing_ok=True)  # an earlier run's chart would pass for this one's
        print(printable(f"See {table}"))
        print(printable(_NO_CHART.format(error)), file=sys.stderr)
    else:
        print(printable(f"See {chart} and {table}"))


def main(options: argparse.Namespace) -> int:
    """Measure each level of concurrency, print and save the results, and return 0."""
    if options.url and options.protocol:
        raise ValueError(f"the URL says which protocol: leave out --protocol {options.protocol}")
    if options.url and options.shared_memory:
        raise ValueError(
            "perf_analyzer would unregister the shared memory of the server's other clients: "
            "give --model-repository in place of --url"
        )
    files = Files(options.inputs, excluded=[options.out / "perf.png"])
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="triton-letterbox-")))
        analyzer, data = perf_analyzer.find(scratch, options.perf_analyzer), scratch / "inputs.json"
        make_folder(options.out)
        shares = bool(options.shared_memory)
        server = calling.connected(options, options.protocol or "grpc", shares_memory=shares)
        title, arguments = _prepare(stack.enter_context(server), files, options, data)
        print(f"{title}, by perf_analyzer {analyzer.version}")
        print(f"{'In flight':>9} {'Images/s':>10} {'p50 ms':>9} {'p99 ms':>9}", flush=True)
        results = []
        try:
            for result in analyzer.sweep(arguments, data, options.concurrency, options.seconds):
                results.append(result)
                print("{:>9} {:>10,.1f} {:>9.1f} {:>9.1f}".format(*result), flush=True)
        finally:  # if a level fails, the earlier levels are still saved
            if results:
                _save(options.out, title, results)
    return 0
