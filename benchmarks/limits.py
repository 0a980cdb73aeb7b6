"""What refusals and large or intricate files cost, on the CPU: python -m benchmarks.limits"""

import base64
import contextlib
import multiprocessing
import re
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import crafted
from benchmarks.report import Table
from triton_letterbox import ImageError, Letterbox, formats
from triton_letterbox.core import geometry
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu import codecs
from triton_letterbox.formats.jpeg_scans import scans_of

_DEFAULTS = Settings.parse({})
_SIZES = (632, 474), (2000, 1500)


def _peek(file: bytes, max_bytes: int = _DEFAULTS.max_bytes) -> formats.Header:
    return formats.peek(memoryview(file), _DEFAULTS.max_pixels, max_bytes)


def _ms(call: Callable[[], object], repeat: int = 5) -> float:
    return 1000 * min(timeit.repeat(call, number=1, repeat=repeat))


def _traced_kb(call: Callable[[], object]) -> float:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1000


def _refusal(file: bytes, max_bytes: int = _DEFAULTS.max_bytes) -> tuple[float, float]:
    def refuse() -> None:
        try:
            if _peek(file, max_bytes).format == "JPEG":
                scans_of(memoryview(file))  # as a worker does before it decodes
        except ImageError as error:
            if error.code == "too_large":
                return
        raise RuntimeError("the file was not refused as too large")

    return _ms(refuse), _traced_kb(refuse)


def refusals() -> Iterator[Table]:
    claims = {}
    for format in crafted.FORMATS:
        file = crafted.huge(format) + b"x" * (8 << 20)
        (pixels_ms, pixels_kb), (bytes_ms, bytes_kb) = _refusal(file), _refusal(file, 1 << 20)
        claims[format] = {
            "max_pixels, us": 1000 * pixels_ms,
            "max_bytes, us": 1000 * bytes_ms,
            "peak kB": max(pixels_kb, bytes_kb),
        }
    yield Table("Refusing an 8 MiB file that is over a limit. HEIC has AVIF's reader.", claims)
    floods = {}
    for name, (make, count) in crafted.MANY_PARTS.items():
        file = make(20 * count)
        ms, kb = _refusal(file)
        floods[name] = {"file MB": len(file) / 1e6, "ms": ms, "peak kB": kb}
    ms, kb = _refusal(file := crafted.many_scans(15_811, 499))
    floods["JPEG scans of 250 megapixels"] = {"file MB": len(file) / 1e6, "ms": ms, "peak kB": kb}
    yield Table("Refusing a file of too many tiny parts", floods)


def _status_kb(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _decode_kb(file: bytes) -> int:
    """How far one decode raises this process's resident memory."""
    header = _peek(file)
    settings = Settings(width=64, height=64)
    placement = geometry.Geometry(settings).place(*header.upright_size)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = _status_kb("VmRSS")
    outcome = codecs.picture(memoryview(file), header, placement, settings)
    if isinstance(outcome, ImageError):
        raise outcome
    return _status_kb("VmHWM") - before


def _costs(letterbox: Letterbox, file: bytes) -> dict[str, float]:
    if error := letterbox([file]).errors[0]:
        raise error
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        decode_kb = fresh.apply(_decode_kb, [file])
    return {
        "peek ms": _ms(lambda: _peek(file)),
        "peek kB": _traced_kb(lambda: _peek(file)),
        "Letterbox ms": _ms(lambda: letterbox([file]), repeat=3),
        "decode MB": max(decode_kb, 100) / 1000,  # less than that is noise
    }


def _with_ratios(small: dict[str, float], large: dict[str, float]) -> dict[str, float]:
    row = {}
    for name, cost in large.items():
        row[name], row[f"{name} ratio"] = cost, cost / small[name]
    return row


def growth(letterbox: Letterbox) -> Iterator[Table]:
    parts = {
        f"{count:,} {name}": (make(count // 10), make(count))
        for name, (make, count) in crafted.MANY_PARTS.items()
    }
    pixels = {
        format: (crafted.picture(format, *_SIZES[0]), crafted.picture(format, *_SIZES[1]))
        for format in crafted.FORMATS
    }
    for title, pairs in (
        ("Files of many parts, and the ratio to a tenth as many", parts),
        ("3 megapixels, and the ratio to 0.3", pixels),
    ):
        rows = {
            name: _with_ratios(_costs(letterbox, small), _costs(letterbox, large))
            for name, (small, large) in pairs.items()
        }
        yield Table(title, rows)


def text() -> Table:
    def costs(size: int) -> dict[str, float]:
        data = memoryview(base64.encodebytes(crafted.picture("JPEG").ljust(size, b"x")))
        return {
            "ms": _ms(lambda: formats.unwrap(data)),
            "peak kB": _traced_kb(lambda: formats.unwrap(data)),
        }

    row = _with_ratios(costs(10**6), costs(10**7))
    return Table("Unwrapping a 10 MB file, and the ratio to 1 MB", {"base64 in lines": row})


def main() -> None:
    with Letterbox(device="cpu", width=64, height=64) as letterbox:
        for part in refusals(), [text()], growth(letterbox):
            for table in part:
                print(table.markdown(), flush=True)


if __name__ == "__main__":
    main()
