"""Say how much memory serving will need at most, and which server flags."""

import argparse
import logging
import sys
from pathlib import Path

import numpy as np

from triton_letterbox import cuda, jobs
from triton_letterbox.cli import inputs
from triton_letterbox.cli.options import add_settings, chosen_settings
from triton_letterbox.decoders import Job
from triton_letterbox.decoders.lineup import thread_count
from triton_letterbox.decoders.routing import MOST_ON_THE_CPU
from triton_letterbox.errors import ImageError, SetupError
from triton_letterbox.memory import Share, context, forecast, split
from triton_letterbox.render.gpu import kept_bytes
from triton_letterbox.settings import MB, Settings
from triton_letterbox.triton import hazards, repository, server

log = logging.getLogger(__name__)

Section = tuple[str, dict[str, int]]

_OUTPUTS = frozenset({"images"})
_NVIMGCODEC_CODE_BYTES = 160 * MB  # its kernels and engines, beyond a context of ours
_CPU_WORKER_BYTES = 100 * MB  # the interpreter, the codecs, and freed memory that is kept


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 65536:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 65536, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images",
        metavar="IMAGE",
        type=Path,
        nargs="*",
        help="files or folders with the largest images to expect (default: any images)",
    )
    for option, default, meaning in (
        ("--instances", repository.INSTANCES, "the count in instance_group"),
        ("--max-batch-size", repository.MAX_BATCH_SIZE, "as in config.pbtxt"),
    ):
        parser.add_argument(
            option,
            metavar="N",
            type=_count,
            default=default,
            help=f"{meaning} (default: {default})",
        )
    add_settings(parser)


def _read_jobs(paths: list[Path], settings: Settings) -> tuple[list[Job], bool]:
    """The jobs of the good images, and whether all were good."""
    found = inputs.find(paths, [])[0]
    good: list[Job] = []
    for path in found:
        data = inputs.read(path, settings.max_bytes)
        error: inputs.Problem | ImageError | None = None
        if isinstance(data, bytes):
            read, (error,), _ = jobs.plan([memoryview(data)], settings)
            for job in read:  # only its length counts, and a data set would not fit in memory
                job.data = np.broadcast_to(np.uint8(0), len(job.data)).data
                good.append(job)
        else:
            error = data
        if error:
            print(f"{str(path)!r}: {error.code}: {error.message}", file=sys.stderr)
    if not good:
        raise ValueError("none of the images can be decoded")
    return good, len(good) == len(found)


def _context_bytes(settings: Settings) -> tuple[int, str]:
    try:
        if not cuda.gpu_count():
            raise SetupError("there is no GPU here")
        return context.measure(settings.device_index or 0), "as measured on this GPU"
    except SetupError as error:
        return context.ON_AN_H200, f"as on an H200, since {error}"


def _gpu_sections(
    settings: Settings, images: list[Job], instances: int, batch: int
) -> list[Section]:
    rows = split.output_rows(settings, instances, batch, _OUTPUTS)
    outputs = split.output_bytes(settings, rows, _OUTPUTS)
    limit = split.working_bytes(settings, Share(on_this_gpu=instances, output_bytes=outputs))
    if images:
        passes = forecast.for_passes(settings, images, rows, limit)
    else:
        passes = forecast.for_any_images(settings, limit)
    if rows < batch:
        log.warning("batches of over %d would go through host memory: raise gpu_memory_mb", rows)
    one, source = _context_bytes(settings)
    one += context.GROWTH
    workers = min(instances, settings.max_decoders_per_gpu) * passes.uses_nvimgcodec
    gpu = {
        "Outputs": instances * outputs,
        "Decoding": instances * (kept_bytes(settings) + passes.gpu_bytes),
        f"{instances + 1} CUDA contexts, {source}": (instances + 1) * one,
        f"{workers} nvImageCodec workers' contexts": workers * (one + _NVIMGCODEC_CODE_BYTES),
        "Triton's CUDA pool": _pool_bytes(settings, batch),
    }
    pinned = {
        "Files on their way to the GPU": instances * passes.pinned_bytes,
        "Outputs": instances * outputs * (settings.output_memory == "host"),
    }
    return [("GPU memory", gpu), ("Pinned memory", pinned)]


def _pool_bytes(settings: Settings, batch: int) -> int:
    return server.pool_bytes(4 * 3 * settings.width * settings.height * batch)


def _host_sections(
    settings: Settings, images: list[Job], instances: int, batch: int
) -> list[Section]:
    on_cpu = settings.device == "cpu"
    workers = instances * thread_count(settings.decoder_threads) * ("cpu" in settings.decoders)
    decoding = settings.host_memory_mb * MB
    if images:
        decoding = min(decoding, forecast.for_the_cpu(settings, images, workers))
    outputs = instances * split.output_bytes(settings, batch, _OUTPUTS)
    longest = max((len(job.data) for job in images), default=settings.max_bytes)
    host = {
        "Pictures being decoded": decoding * (workers > 0),
        "Resized pictures": instances
        * min(batch, MOST_ON_THE_CPU)
        * 3
        * settings.width
        * settings.height,
        f"{workers} worker processes": workers * _CPU_WORKER_BYTES,
        "Outputs": outputs * on_cpu,
    }
    shared = {
        f"Batches of files of {longest:,} bytes": instances * (batch * longest + 2 * MB),
        "Outputs that are sent to clients or to the host": outputs,
    }
    return [("Host memory of the CPU decoder", host), ("Shared memory (--shm-size)", shared)]


def main(options: argparse.Namespace) -> int:
    settings = Settings.parse(chosen_settings(options))
    images, all_good = _read_jobs(options.images, settings) if options.images else ([], True)
    case = settings, images, options.instances, options.max_batch_size
    on_gpu = settings.device != "cpu"
    sections = [*(_gpu_sections(*case) if on_gpu else []), *_host_sections(*case)]
    kind = f"these {len(images):,} images" if images else "any images"
    print(
        f"At most, for {options.instances} instances on {'one GPU' if on_gpu else 'the CPU'} and "
        f"batches of {options.max_batch_size} from {kind}:"
    )
    for title, parts in sections:
        megabytes = {name: -(-size // MB) for name, size in parts.items() if size}
        print(f"\n{title}: {sum(megabytes.values()):,} MB")
        for name, size in megabytes.items():
            print(f"{size:>9,}  {name}")
    flags = [hazards.SAFE_FLAG]
    if on_gpu:
        pool = _pool_bytes(settings, options.max_batch_size)
        flags.append(server.pool_flag(settings.device_index or 0, pool))
    print("\nServer flags:", *flags)
    return 0 if all_good else 1
