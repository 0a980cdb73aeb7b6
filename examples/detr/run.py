"""Export DETR to ONNX, and draw what it finds."""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

from export import CHECKPOINT, export

CONFIDENCE = 0.9
OUT = Path("demo/detr")

# Files in scikit-image, with the credit that it gives.
_PHOTOGRAPHS = {
    "astronaut.png": "NASA, public domain",
    "camera.png": "Lav Varshney, CC0",
    "chelsea.png": "Stefan van der Walt, CC0",
    "coffee.png": "Rachel Michetti, CC0",
    "motorcycle_left.png": "Scharstein and others, Middlebury 2014 stereo benchmark",
}


def pictures(images: str) -> Path:
    """The folder that is named, or else one with the photographs."""
    if images:
        return Path(images).expanduser()
    folder = OUT / "pictures"
    folder.mkdir(parents=True, exist_ok=True)
    for name in _PHOTOGRAPHS:
        (folder / name).write_bytes((files("skimage") / "data" / name).read_bytes())
    credits = "".join(f"{name}: {credit}\n" for name, credit in _PHOTOGRAPHS.items())
    (OUT / "credits.txt").write_text(credits)
    return folder


def draw(folder: Path, out: Path, *options: str) -> None:
    """Export DETR if need be, and run it on the pictures in `folder` with any further options."""
    model, previews = OUT / "model" / "detr.onnx", out / "previews"
    if not model.exists():
        print(f"Exporting {CHECKPOINT} to {model}", flush=True)
        export(model)
    shutil.rmtree(previews, ignore_errors=True)
    options = f"--model={model}", f"--confidence={CONFIDENCE}", *options, f"--out={out}"
    words = "run", *options, "--", str(folder)
    print("$ triton-letterbox", shlex.join(words), flush=True)
    status = subprocess.call([sys.executable, "-m", "triton_letterbox", *words])
    if status not in (0, 1) or not previews.exists():  # 1 reports a bad image
        sys.exit(status)
    print(f"Look at {previews}", flush=True)


def lines(out: Path) -> list[dict[str, Any]]:
    """Return the results that `draw` left in `out`."""
    return [json.loads(text) for text in (out / "results.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", default="", help="a folder (default: five photographs)")
    draw(pictures(parser.parse_args().images), OUT)


if __name__ == "__main__":
    main()
