"""Say how much memory serving will need at most, and which server flags."""

import argparse
import logging
import sys
from typing import NamedTuple

import numpy as np

from letterbox_client import read_records
from triton_letterbox.cli import inputs
from triton_letterbox.cli.options import add_settings, chosen_settings, count
from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.resizing import pixel_bytes
from triton_letterbox.core.settings import MB, DetectSettings, Settings
from triton_letterbox.decode.cpu import decoder as cpu
from triton_letterbox.decode.factory import thread_count
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.decode.nvimgcodec.remote import MAX_FILE_BYTES
from triton_letterbox.deploy import server
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import templates
from triton_letterbox.networks import footprint
from triton_letterbox.networks.inference import Described, describe
from triton_letterbox.networks.runtime import cpu_spec
from triton_letterbox.pipeline import context_size, forecast, memory_split
from triton_letterbox.pipeline.plan import plan_letterbox
from triton_letterbox.render.uploads import kept_bytes
from triton_letterbox.runtime.share import Share
from triton_letterbox.triton import workarounds

log = logging.getLogger(__name__)

Sections = dict[str, dict[str, int]]

_GPU, _PINNED = "GPU memory", "Pinned memory"
_HOST, _SHARED = "Host memory for decoding", "Shared memory (--shm-size)"
_NVIMGCODEC_CODE_BYTES = 160 * MB  # its kernels and engines, beyond a context of ours
_NVIMGCODEC_WORKER_BYTES = 300 * MB
_NUMBA_BYTES = 150 * MB  # in an instance that has compiled the host's part of a GPU decoder
_CPU_WORKER_BYTES = 100 * MB  # the interpreter, the codecs, and freed memory that is kept


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images",
        metavar="IMAGE",
        nargs="*",
        help="files, folders or shards with the largest images to expect (default: any images)",
    )
    inputs.add_key(parser)
    parser.add_argument("--model", metavar="FILE", help="an ONNX file, to count its memory too")
    parser.add_argument(
        "--instances",
        metavar="N",
        type=count,
        help=f"the count in instance_group, which with --model is {templates.ONNX_INSTANCES} "
        f"unless given (default: {templates.INSTANCES})",
    )
    parser.add_argument(
        "--max-batch-size",
        metavar="N",
        type=count,
        default=templates.MAX_BATCH_SIZE,
        help="as in config.pbtxt (default: %(default)s)",
    )
    add_settings(parser, DetectSettings)


class Images(NamedTuple):
    """The images to plan for. If none is `good`, the plan is for any images."""

    good: list[EncodedImage]
    longest_file: int
    all_good: bool = True


def _read(options: argparse.Namespace, settings: Settings) -> Images:
    good: list[EncodedImage] = []
    longest, all_good = 0, True
    for record in read_records(*options.images, key=options.key, max_bytes=settings.max_bytes):
        if not (error := record.error):
            longest = max(longest, len(record.data))
            plan = plan_letterbox([memoryview(record.data)], settings)
            (error,) = plan.errors
            for image in plan.images:
                # Only its length counts, and a data set would not fit in memory.
                image.data = np.broadcast_to(np.uint8(0), len(image.data)).data
                good.append(image)
        if error:
            print(inputs.complaint(record, error), file=sys.stderr)
            all_good = False
    if not good:
        raise ValueError("none of the images can be decoded")
    return Images(good, longest, all_good)


def _context_bytes(settings: Settings) -> tuple[int, str]:
    try:
        if not cuda.gpu_count():
            raise SetupError("there is no GPU here")
        return context_size.measure(settings.device_index or 0), "as measured on this GPU"
    except SetupError as error:
        return context_size.ON_AN_H200, f"as on an H200, since {error}"


def _kinds(settings: Settings) -> frozenset[str]:
    """Return the kinds of `OutputBuffers` behind the outputs that `init` declares."""
    has_bgr = settings.preset == "dali" and not isinstance(settings, DetectSettings)
    return frozenset({"images", "bgr"} if has_bgr else {"images"})


def _pool_bytes(settings: Settings, batch: int) -> int:
    if isinstance(settings, DetectSettings):  # no tensor leaves an instance that has the network
        return server.pool_bytes(0)
    per_value = 4 + ("bgr" in _kinds(settings))
    return server.pool_bytes(per_value * 3 * settings.width * settings.height * batch)


def _for_the_gpu(settings: Settings, images: Images, instances: int, batch: int) -> Sections:
    rows = memory_split.output_rows(settings, instances, batch, _kinds(settings))
    outputs = memory_split.output_bytes(settings, rows, _kinds(settings))
    limit = memory_split.working_bytes(settings, Share(on_this_gpu=instances, output_bytes=outputs))
    decoding = forecast.for_the_gpu(settings, images.good or None, batch, limit)
    if rows < batch:
        log.warning("batches of over %d would go through host memory: raise gpu_memory_mb", rows)
    one, source = _context_bytes(settings)
    one += context_size.GROWTH
    workers = min(instances, settings.max_decoders_per_gpu) * decoding.has_gpu_worker
    files = min(batch * images.longest_file, MAX_FILE_BYTES)
    uses_numba = not {"cuda_jpeg", "cuda_png"}.isdisjoint(settings.decoders)
    return {
        _GPU: {
            "Outputs": instances * outputs,
            "Decoding": instances * (kept_bytes(settings) + decoding.gpu_bytes),
            f"{instances + 1} CUDA contexts, {source}": (instances + 1) * one,
            f"{workers} nvImageCodec workers' contexts": workers * (one + _NVIMGCODEC_CODE_BYTES),
            "Triton's CUDA pool": _pool_bytes(settings, batch),
        },
        _PINNED: {
            "Files on their way to the GPU": instances * decoding.pinned_bytes + workers * files,
            "Outputs": instances * outputs * (settings.output_memory == "host"),
        },
        _HOST: {
            f"{workers} nvImageCodec workers": workers * (_NVIMGCODEC_WORKER_BYTES + files),
            f"Numba, in {instances} instances": instances * _NUMBA_BYTES * uses_numba,
        },
    }


def _for_the_host(settings: Settings, images: Images, instances: int, batch: int) -> Sections:
    each = thread_count(settings.decoder_threads)
    workers = instances * each * ("cpu" in settings.decoders)
    decoding = settings.host_memory_mb * MB
    if images.good:
        decoding = min(decoding, forecast.for_the_cpu(settings, images.good, workers))
    picture = pixel_bytes(settings) * settings.width * settings.height
    waiting = min(batch, cpu.max_in_flight(settings, each)) * picture
    outputs = instances * memory_split.output_bytes(settings, batch, _kinds(settings))
    longest, sends_tensors = images.longest_file, not isinstance(settings, DetectSettings)
    return {
        _HOST: {
            "Pictures being decoded": decoding * (workers > 0),
            "Resized pictures": instances * waiting,
            f"{workers} CPU workers": workers * _CPU_WORKER_BYTES,
            "Outputs, when they are not on a GPU": outputs,
        },
        _SHARED: {
            f"Batches of files of {longest:,} bytes": instances * (batch * longest + 2 * MB),
            "Outputs that are sent to clients or to the host": outputs * sends_tensors,
        },
    }


def _for_the_network(described: Described, instances: int, batch: int) -> Sections:
    name = f"The network, in {instances} instances (estimated)"
    if described.settings.device == "cpu":
        spec = cpu_spec(described)
        at_once = spec.size_for(min(spec.batch or batch, batch))
        return {_HOST: {name: instances * footprint.cpu_bytes(described, at_once)}}
    return {
        _GPU: {name: instances * footprint.gpu_bytes(described, batch)},
        _HOST: {f"ONNX Runtime, in {instances} instances": instances * footprint.HOST_BYTES},
    }


def _describe(options: argparse.Namespace) -> Described | None:
    """Describe the ONNX file that the options name, if they do, with the settings of `serve`."""
    chosen = chosen_settings(options)
    if not (path := options.model or chosen.get("detector")):
        return None
    return describe(path, templates.memory_for(templates.ONNX_INSTANCES) | chosen)


def main(options: argparse.Namespace) -> int:
    described = _describe(options)
    settings = described.settings if described else Settings.parse(chosen_settings(options))
    instances = options.instances or (
        templates.ONNX_INSTANCES if described else templates.INSTANCES
    )
    images = _read(options, settings) if options.images else Images([], settings.max_bytes)
    case = settings, images, instances, options.max_batch_size
    on_gpu = settings.device != "cpu"
    sections = _for_the_gpu(*case) if on_gpu else {}
    for title, parts in _for_the_host(*case).items():
        sections[title] = parts | sections.get(title, {})
    network = _for_the_network(described, instances, options.max_batch_size) if described else {}
    for title, parts in network.items():
        sections[title] |= parts
    kind = f"these {len(images.good):,} images" if images.good else "any images"
    print(
        f"At most, for {instances} instances on {'one GPU' if on_gpu else 'the CPU'} and "
        f"batches of {options.max_batch_size} from {kind}:"
    )
    for title, parts in sections.items():
        megabytes = {name: -(-size // MB) for name, size in parts.items() if size}
        print(f"\n{title}: {sum(megabytes.values()):,} MB")
        for name, size in megabytes.items():
            print(f"{size:>9,}  {name}")
    flags = [workarounds.SAFE_FLAG]
    if on_gpu:
        pool = _pool_bytes(settings, options.max_batch_size)
        flags.append(server.pool_flag(settings.device_index or 0, pool))
    print("\nServer flags:", *flags)
    return 0 if images.all_good else 1
