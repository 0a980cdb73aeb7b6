"""Run pictures and one broken file through `triton-letterbox run`, and draw a contact sheet."""

import argparse
import io
import json
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps

from letterbox_client.datasets import Files

_MOST_PICTURES = 23
_COLUMNS, _TILE, _CAPTION, _GAP = 4, 256, 54, 12
# File name: upright size, and the colour of the sky.
_PICTURES = {
    "wide.jpg": ((1920, 1080), "#2a6fdb"),
    "phone-exif-6.jpg": ((1500, 2000), "#e8590c"),
    "square.png": ((800, 800), "#0b7285"),
    "panorama.webp": ((3000, 600), "#7048e8"),
    "tiny.bmp": ((64, 48), "#c2255c"),
    "tall.tiff": ((500, 1400), "#1864ab"),
    "scan.jp2": ((1200, 900), "#5c940d"),
}


def _landscape(size: tuple[int, int], sky: str) -> Image.Image:
    """The sun shows any stretching, and the hills which way is up."""
    width, height = size
    picture = ImageOps.colorize(Image.linear_gradient("L").resize(size), sky, "white")
    draw = ImageDraw.Draw(picture)
    draw.circle((0.7 * width, 0.3 * height), min(size) / 6, fill="#ffd43b")
    hills = [(0, 1), (0, 0.7), (0.25, 0.45), (0.55, 0.8), (0.8, 0.65), (1, 0.8), (1, 1)]
    draw.polygon([(x * width, y * height) for x, y in hills], fill="#2b5d3a")
    return picture


def _draw_pictures(folder: Path) -> list[Path]:
    for name, (size, sky) in _PICTURES.items():
        picture = _landscape(size, sky)
        if "exif-6" in name:  # stored on its side, as a phone does
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = 6
            picture.transpose(Image.Transpose.ROTATE_90).save(folder / name, exif=exif)
        else:
            picture.save(folder / name)
    return [folder / name for name in _PICTURES]


def _write_half_a_jpeg(path: Path) -> Path:
    file = io.BytesIO()
    _landscape((640, 480), "black").save(file, "JPEG")
    path.write_bytes(file.getvalue()[: file.tell() // 2])
    return path


def _tile(result: dict[str, Any], out: Path) -> Image.Image:
    tile = Image.new("RGB", (_TILE, _TILE + _CAPTION), "white")
    draw, font = ImageDraw.Draw(tile), ImageFont.load_default(14)
    caption = ascii(Path(result["input"]).name)[1:-1]
    if error := result["error"]:
        draw.rectangle((0, 0, _TILE, _TILE - 1), fill="#ffe3e3")
        reason = textwrap.fill(f"{error['code']}: {error['message']}", 32)
        draw.text((_TILE / 2, _TILE / 2), reason, "#c92a2a", font, anchor="mm", align="center")
    else:
        tile.paste(ImageOps.contain(Image.open(out / result["preview"]), (_TILE, _TILE)))
        caption += "\n{} x {}".format(*result["source_size"])
        caption += "\nshift ({:g}, {:g}), scale {:.3g}".format(*result["shift"], result["scale"][0])
    draw.text((0, _TILE + 3), caption, "black", font, spacing=2)
    return tile


def _contact_sheet(out: Path) -> Image.Image:
    lines = (out / "results.jsonl").read_text().splitlines()
    step_x, step_y = _TILE + _GAP, _TILE + _CAPTION + _GAP
    rows = -(-len(lines) // _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * step_x + _GAP, rows * step_y + _GAP), "white")
    for index, line in enumerate(lines):
        row, column = divmod(index, _COLUMNS)
        sheet.paste(_tile(json.loads(line), out), (_GAP + column * step_x, _GAP + row * step_y))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", default="", help="a folder (default: pictures drawn here)")
    parser.add_argument("--out", type=Path, default=Path("demo"))
    options = parser.parse_args()
    out, folder = options.out, options.out / "pictures"
    folder.mkdir(parents=True, exist_ok=True)
    if options.images:
        try:
            files = Files([options.images], excluded=[out])
            pictures = [file if isinstance(file, Path) else file.url for file in files]
        except (ValueError, OSError) as error:
            sys.exit(str(error))
        if len(pictures) > _MOST_PICTURES:
            print(f"Taking the first {_MOST_PICTURES} of {len(pictures)} images", flush=True)
            del pictures[_MOST_PICTURES:]
    else:
        pictures = [*_draw_pictures(folder)]
    pictures.insert(len(pictures) // 2, _write_half_a_jpeg(folder / "broken-on-purpose.jpg"))
    (out / "results.jsonl").unlink(missing_ok=True)
    run = [sys.executable, "-m", "triton_letterbox", "run", f"--out={out}", "--"]
    status = subprocess.run([*run, *pictures], check=False).returncode
    if status != 1 or not (out / "results.jsonl").exists():  # 1 reports the broken file
        sys.exit(f"triton-letterbox run ended with status {status}")
    _contact_sheet(out).save(out / "contact-sheet.png")
    print(f"Look at {out / 'contact-sheet.png'}")


if __name__ == "__main__":
    main()
