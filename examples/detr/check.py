"""Compare the served DETR with the same model in process, fed by Pillow and by Transformers.

Pillow's pixels, normalised as (byte - mean) / std, must give the same outputs to the bit, one image
at a time. Transformers normalises as (byte / 255 - mean) / std, and the server batches as it likes,
so those boxes and scores may differ by rounding.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from run import CHECKPOINT, CONFIDENCE, DETECTOR, init, pictures
from transformers import DetrForObjectDetection, DetrImageProcessorPil, logging

from letterbox_client import Client
from letterbox_client.connection import Connection
from letterbox_client.datasets import Files
from triton_letterbox.deploy.address import Address
from triton_letterbox.deploy.server import Server, safe_flags

_SIDE = 800
_MEAN = np.array([123.675, 116.28, 103.53], np.float32)
_STD = np.array([58.395, 57.12, 57.375], np.float32)
_OUTPUTS = ("logits", "pred_boxes")
_TOLERANCE = 1e-4  # of a score, and of a corner as a fraction of the picture's side

Array = NDArray[Any]


class _Reference:
    """Uses nothing of triton-letterbox."""

    def __init__(self) -> None:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        torch.backends.cudnn.allow_tf32 = False
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = DetrForObjectDetection.from_pretrained(CHECKPOINT).to(device)
        size = {"height": _SIDE, "width": _SIDE}
        self._processor = DetrImageProcessorPil.from_pretrained(CHECKPOINT, size=size)

    def _infer(self, pixels: Any) -> Any:
        with torch.inference_mode():
            return self._model(pixels.contiguous().to(self._model.device))

    def outputs(self, picture: Image.Image) -> dict[str, Array]:
        resized = np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), np.float32)
        outputs = self._infer(torch.from_numpy((resized - _MEAN) / _STD).permute(2, 0, 1)[None])
        return {name: outputs[name][0].cpu().numpy() for name in _OUTPUTS}

    def detections(self, picture: Image.Image) -> tuple[Array, Array, Array]:
        """Every query's box, score and class. Transformers leaves the boxes unclipped."""
        outputs = self._infer(self._processor(picture, return_tensors="pt").pixel_values)
        (found,) = self._processor.post_process_object_detection(outputs, 0, [picture.size[::-1]])
        boxes, scores, classes = (found[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
        return boxes.clip(0, picture.size * 2), scores, classes


@contextmanager
def _server() -> Iterator[str]:
    """Yields the URL of `detect` and of `raw`, which returns the detector's own outputs."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        models = Path(shutil.copytree(DETECTOR, Path(scratch, "models")))
        init(models, "--detector-format=detr")
        init(models, "--detector-format=raw", "--name=raw")
        with Server(models, Address(), safe_flags(models), log) as server:
            if not server.wait_until_ready():
                log.seek(0)
                sys.exit(f"Triton did not start:\n{log.read().decode(errors='replace')}")
            yield server.address.url("grpc")


def _compare(
    reference: _Reference, picture: Image.Image, raw: dict[str, Array], served: tuple[Array, ...]
) -> tuple[bool, str]:
    """Whether they agree, and the figures."""
    expected = reference.outputs(picture)
    identical = all(raw[name].tobytes() == expected[name].tobytes() for name in _OUTPUTS)
    boxes, scores, classes = served
    their_boxes, their_scores, their_classes = reference.detections(picture)
    # Rounding can reorder close scores, so each box is paired with the query nearest to it.
    apart = np.abs(boxes[:, None] - their_boxes).max(axis=2) / max(picture.size)
    pairs = (apart + np.abs(scores[:, None] - their_scores)).argmin(axis=1)
    missed = np.delete(their_scores, pairs) > CONFIDENCE + _TOLERANCE
    same = (
        len(set(pairs)) == len(pairs)
        and not missed.any()
        and (classes == their_classes[pairs]).all()
    )
    corners, score = np.abs(boxes - their_boxes[pairs]), np.abs(scores - their_scores[pairs])
    close = (corners / (picture.size * 2)).max(initial=score.max(initial=0)) <= _TOLERANCE
    return bool(identical and same and close), (
        f"outputs {'identical' if identical else 'NOT identical'}; {len(boxes)} found, "
        f"{'the same as' if same else 'NOT the same as'} by Transformers, within "
        f"{corners.max(initial=0):.1e} pixels and {score.max(initial=0):.1e} in score"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", default="", help="a folder (default: five photographs)")
    parser.add_argument("--most", type=int, help="check only so many pictures")
    options = parser.parse_args()
    try:
        paths = list(Files([pictures(options.images)]))[: options.most]
    except ValueError as error:
        sys.exit(str(error))
    files = [path.read_bytes() for path in paths]
    with _server() as url, Client(url) as client, closing(Connection(url)) as connection:
        found, model = client.detect(files), connection.model("raw")
        replies = [next(connection.ask(model, [file], _OUTPUTS))[1] for file in files]
    reference, verdicts = _Reference(), []
    for row, path in enumerate(paths):
        try:
            picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        except OSError as error:
            print(f"{path.name}: skipped, as Pillow cannot read it: {error}")
            continue
        if refusal := found.errors[row]:
            agrees, figures = False, f"read by Pillow, but NOT by the server: {refusal}"
        else:
            served = found.boxes[row], found.scores[row], found.classes[row]
            agrees, figures = _compare(reference, picture, replies[row].arrays, served)
        print(f"{path.name}: {figures}", flush=True)
        verdicts.append(agrees)
    print(f"{sum(verdicts)} of {len(verdicts)} pictures agree with the reference")
    sys.exit(0 if verdicts and all(verdicts) else 1)


if __name__ == "__main__":
    main()
