"""Detect with DETR, without tiles and with them, and classify each crop with ResNet-18."""

import argparse
import shutil
from pathlib import Path

from export import CLASSIFIER, SIDE, export_classifier
from PIL import Image
from run import OUT, draw, lines, pictures

WHOLE, TILED = OUT / "whole", OUT / "tiled"

_CELL_WH, _COLUMNS, _ROWS = (760, 560), 3, 2


def _contact_sheet() -> Path:
    """Return a folder with one large picture, which has the photographs side by side."""
    (width, height), folder = _CELL_WH, OUT / "sheet"
    sheet = Image.new("RGB", (_COLUMNS * width, _ROWS * height), "white")
    for number, path in enumerate(sorted(pictures("").iterdir())):
        row, column = divmod(number, _COLUMNS)
        sheet.paste(Image.open(path), (column * width, row * height))
    folder.mkdir(exist_ok=True)
    sheet.save(folder / "sheet.png")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", default="", help="a folder (default: a sheet of photographs)")
    parser.add_argument("--tile-size", default=SIDE, help="N or WxH (default: %(default)s)")
    options = parser.parse_args()
    folder = pictures(options.images) if options.images else _contact_sheet()
    classifier = OUT / "classifier" / "resnet18.onnx"
    if not classifier.exists():
        print(f"Exporting {CLASSIFIER} to {classifier}", flush=True)
        export_classifier(classifier)
    for out, tiles in (WHOLE, []), (TILED, [f"--tile-size={options.tile_size}"]):
        shutil.rmtree(out, ignore_errors=True)
        draw(folder, out, *tiles, f"--second-model={classifier}", "--save-crops")
    for whole, tiled in zip(lines(WHOLE), lines(TILED), strict=True):
        counts = [
            line["error"]["code"] if line["error"] else len(line["boxes"])
            for line in (whole, tiled)
        ]
        print(f"{whole['input']}: {counts[0]} without tiles, and {counts[1]} with them")


if __name__ == "__main__":
    main()
