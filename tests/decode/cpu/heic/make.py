"""Writes the HEIC files beside it. Needs pillow-heif, whose GPL encoder is not a dependency."""

from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image

ramp = np.arange(64) * 4
RGBA = np.dstack(np.broadcast_arrays(ramp, ramp[:48, None], 200, ramp[::-1])).astype(np.uint8)


def save(name, mode, samples, **options):
    file = pillow_heif.from_bytes(mode, (64, 48), samples.tobytes())
    path = Path(__file__).with_name(f"{name}.heic")
    if samples.ndim == 3:
        options |= {"chroma": 444, "matrix_coefficients": 0}
    file.save(path, quality=-1, **options)


turn = Image.Exif()
turn[274] = 7
premultiplied = RGBA.copy()
premultiplied[..., :3] = RGBA[..., :3].astype(int) * RGBA[..., 3:] // 255
save("rgba", "RGBA", RGBA)
save("rgba-10-bit", "RGBA;16", RGBA.astype(np.uint16) * 257)
save("premultiplied", "RGBa", premultiplied)
save("orientation-7", "RGB", RGBA[..., :3], exif=turn.tobytes())
save("grey", "L", RGBA[..., 0])
save("grey-10-bit", "I;16", RGBA[..., 0].astype(np.uint16) * 257)
save("grey-alpha", "LA", RGBA[..., ::3])
