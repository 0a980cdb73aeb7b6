"""Peak memory of `codecs.picture`, in a fresh process.

`python -m tests.decode.cpu.peak 4000 3000 [KIND...]` prints it beside `host_bytes` for that size.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
from PIL import Image

from tests.decode.cpu import files
from tests.decode.cpu.files import deepened, pnm, tiff
from tests.support import encode, scene
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu.decoder import need_of
from triton_letterbox.decode.cpu.needs import host_bytes
from triton_letterbox.pipeline.plan import plan_letterbox

BACKGROUND = (1, 2, 3)
_CHILD = """
import json, re, sys
from triton_letterbox import formats
from triton_letterbox.core import geometry
from triton_letterbox.decode.cpu import codecs
from triton_letterbox.core.settings import Settings

def kib(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

before = kib("VmRSS")
data = memoryview(open(sys.argv[1], "rb").read())
header = formats.peek(data, 10**9, 10**9)
settings = Settings(**json.loads(sys.argv[2]))
placement = geometry.Geometry(settings).place(*header.upright_size)
result = codecs.picture(data[: header.length], header, placement, settings)
assert not isinstance(result, Exception), result
print(1024 * (kib("VmHWM") - before))
"""


def measure(file, with_background, **resizing):
    """The bytes that were used, and the bound. That counts the resizing only if it is given."""
    chosen = {"width": 320, "height": 320, "background": BACKGROUND if with_background else None}
    chosen |= resizing
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "image"
        path.write_bytes(file)
        used = subprocess.check_output([sys.executable, "-c", _CHILD, path, json.dumps(chosen)])
    settings = Settings(**chosen)
    (image,) = plan_letterbox([memoryview(file)], settings).images
    bound = need_of(image, settings) if resizing else host_bytes(image.header, settings.background)
    return int(used), bound


def _rgba(rgb):
    return np.dstack([rgb, rgb[..., 0]])


def _grey(rgb):
    return rgb[..., 0].copy()


def _png(samples):
    return cv2.imencode(".png", samples)[1].tobytes()


def _avif(samples, bits=8):
    options = {"bitspersample": bits, "pixelformat": "444", "speed": 10}
    return bytes(imagecodecs.avif_encode(samples, 60, **options))


def _in_mode(rgb, mode):
    return Image.fromarray(rgb).convert(mode, dither=Image.Dither.NONE)


# Name: the file for these RGB pixels.
KINDS = {
    "JPEG": lambda rgb: encode(rgb, orientation=6),
    "JPEG mirrored": lambda rgb: encode(rgb, orientation=3, quality=100),
    "JPEG odd": lambda rgb: encode(rgb, quality=100).replace(b"\xff\xdb", b"x\xff\xdb", 1)[:-2],
    "JPEG and junk": lambda rgb: encode(rgb[1:], quality=100)[:-2] + b"junk\xff\xd8\xff\xd9",
    "JPEG-LS": lambda rgb: bytes(imagecodecs.jpegls_encode(rgb)),
    "JPEG grey": lambda rgb: encode(_grey(rgb)),
    "JPEG progressive": lambda rgb: encode(rgb, progressive=True, subsampling=0),
    "JPEG CMYK": lambda rgb: encode(_in_mode(rgb, "CMYK")),
    "JPEG 12-bit": lambda rgb: files.jpeg_of_depth(deepened(rgb, 12), 12),
    "JPEG lossless": lambda rgb: files.jpeg_of_depth(deepened(_grey(rgb), 16), 16, True),
    "PNG": _png,
    "PNG grey": lambda rgb: _png(_grey(rgb)),
    "PNG RGBA": lambda rgb: _png(_rgba(rgb)),
    "PNG 16-bit RGBA": lambda rgb: _png(_rgba(rgb).astype("u2") << 8),
    "PNG palette": lambda rgb: encode(_in_mode(rgb, "P"), "PNG", transparency=0),
    "PNG grey and alpha": lambda rgb: encode(rgb[..., :2], "PNG", compress_level=1),
    "PNG CgBI": lambda rgb: files.cgbi(_rgba(rgb)),
    "WebP": lambda rgb: encode(rgb, "WEBP", method=0),
    "WebP with alpha": lambda rgb: encode(_rgba(rgb), "WEBP", method=0),
    "WebP lossless": lambda rgb: encode(_rgba(rgb), "WEBP", lossless=True, method=0, quality=0),
    "BMP": lambda rgb: encode(rgb, "BMP"),
    "BMP 1-bit": lambda rgb: encode(_in_mode(rgb, "1"), "BMP"),
    "GIF": lambda rgb: encode(_in_mode(rgb, "P"), "GIF", transparency=0, disposal=2),
    "PNM": lambda rgb: encode(rgb, "PPM"),
    "PNM 16-bit": lambda rgb: pnm(deepened(rgb, 10), 1023),
    "PNM bitmap": lambda rgb: encode(_in_mode(rgb, "1"), "PPM"),
    "PNM text": lambda rgb: pnm(_grey(rgb), 255, text=True),
    "TIFF": tiff,
    "TIFF Lab": lambda rgb: tiff(rgb, "cielab"),
    "TIFF strips": lambda rgb: encode(rgb, "TIFF", 6, compression="tiff_lzw"),
    "TIFF one strip": lambda rgb: tiff(
        _rgba(rgb).astype(">u2"), compression="lzw", predictor=True, rowsperstrip=len(rgb)
    ),
    "TIFF 1-bit": lambda rgb: tiff(_grey(rgb) > 99, "miniswhite", compression="packbits"),
    "TIFF fax": lambda rgb: encode(_in_mode(rgb, "1"), "TIFF", 7, compression="group4"),
    "TIFF JPEG": lambda rgb: encode(rgb, "TIFF", 7, compression="jpeg"),
    "TIFF YCbCr": lambda rgb: encode(
        _in_mode(rgb, "YCbCr"), "TIFF", 6, compression="packbits", strip_size=1 << 30
    ),
    "JPEG 2000": files.jpeg2000,
    "JPEG 2000 grey": lambda rgb: files.jpeg2000(_grey(rgb)),
    "JPEG 2000 deep": lambda rgb: files.jpeg2000(_rgba(rgb >> 4).astype("u2"), 12),
    "JPEG 2000 tiles": lambda rgb: encode(rgb >> 4, "JPEG2000", tile_size=(2048, 2048)),
    "AVIF": lambda rgb: encode(rgb, "AVIF", speed=10),
    "AVIF deep": lambda rgb: _avif(_rgba(rgb).astype("u2") << 4, 12),
}

if __name__ == "__main__":
    pixels = scene(int(sys.argv[1]), int(sys.argv[2]))
    for name in sys.argv[3:] or KINDS:
        file = KINDS[name](pixels)
        figures = (f"{n / 2**20:7.1f}" for over in (False, True) for n in measure(file, over))
        print(
            f"{name:20}{len(file) / 2**20:7.1f} MiB; used, bound, and with a background:", *figures
        )
