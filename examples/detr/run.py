"""Serve DETR behind the `detect` model, and draw what it finds."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

from transformers import AutoConfig

CHECKPOINT = "facebook/detr-resnet-50"
CONFIDENCE = 0.9
OUT = Path("demo/detr")
DETECTOR = os.path.relpath(Path(__file__).parent / "models")

# A stretch with Pillow's bilinear filter, then ImageNet's normalisation.
_SETTINGS = (
    "--preset=rtdetr",
    "--mean=123.675,116.28,103.53",
    "--std=58.395,57.12,57.375",
    "--exif=true",
    f"--confidence={CONFIDENCE}",
)
# Files in scikit-image, with the credit that it gives.
_PHOTOGRAPHS = {
    "astronaut.png": "NASA, public domain",
    "camera.png": "Lav Varshney, CC0",
    "chelsea.png": "Stefan van der Walt, CC0",
    "coffee.png": "Rachel Michetti, CC0",
    "motorcycle_left.png": "Scharstein and others, Middlebury 2014 stereo benchmark",
}


def _command(*words: str) -> int:
    print("$ triton-letterbox", shlex.join(words), flush=True)
    return subprocess.call([sys.executable, "-m", "triton_letterbox", *words])


def init(models: Path, *options: str) -> None:
    """Write a model in front of the detector."""
    if status := _command("init", str(models), "--detector=detr", *options, *_SETTINGS):
        sys.exit(status)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", default="", help="a folder (default: five photographs)")
    folder = pictures(parser.parse_args().images)
    models, labels, previews = OUT / "models", OUT / "labels.txt", OUT / "previews"
    for earlier in models, previews:
        shutil.rmtree(earlier, ignore_errors=True)
    print("$ cp -r", shlex.join([DETECTOR, str(models)]), flush=True)
    shutil.copytree(DETECTOR, models)
    init(models, "--detector-format=detr")
    names = AutoConfig.from_pretrained(CHECKPOINT).id2label
    labels.write_text("".join(f"{names[number]}\n" for number in range(len(names))))
    options = f"--out={OUT}", "--model=detect", f"--model-repository={models}", f"--labels={labels}"
    status = _command("run", *options, "--", str(folder))
    if status not in (0, 1) or not previews.exists():  # 1 reports a bad image
        sys.exit(status)
    print(f"Look at {previews}")


if __name__ == "__main__":
    main()
