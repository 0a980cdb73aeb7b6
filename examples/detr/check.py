"""Compare what run.py found with the same model in Transformers, fed by its own processor.

ONNX Runtime and PyTorch add in different orders, so boxes and scores may differ by rounding.
"""

import argparse
import sys
from typing import Any

import numpy as np
import torch
from export import CHECKPOINT, SIDE
from numpy.typing import NDArray
from PIL import Image, ImageOps
from run import CONFIDENCE, OUT, lines
from transformers import DetrForObjectDetection, DetrImageProcessorPil, logging

# Of a score, and of a corner as a fraction of the picture's side. A GPU multiplies in TF32.
_TOLERANCE = 1e-2

Array = NDArray[Any]


class _Reference:
    """Uses nothing of triton-letterbox."""

    def __init__(self) -> None:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self._model = DetrForObjectDetection.from_pretrained(CHECKPOINT)
        size = {"height": SIDE, "width": SIDE}
        self._processor = DetrImageProcessorPil.from_pretrained(CHECKPOINT, size=size)

    def detections(self, picture: Image.Image) -> tuple[Array, Array, list[str]]:
        """Return every query's box, score and name. Transformers leaves the boxes unclipped."""
        with torch.inference_mode():
            outputs = self._model(self._processor(picture, return_tensors="pt").pixel_values)
        (found,) = self._processor.post_process_object_detection(outputs, 0, [picture.size[::-1]])
        names = [self._model.config.id2label[number] for number in found["labels"].tolist()]
        return found["boxes"].numpy().clip(0, picture.size * 2), found["scores"].numpy(), names


def _compare(reference: _Reference, picture: Image.Image, line: dict[str, Any]) -> tuple[bool, str]:
    """Return whether a line of results.jsonl agrees with the reference, and the figures."""
    boxes, scores = np.reshape(line["boxes"], (-1, 4)), np.array(line["scores"])
    their_boxes, their_scores, their_names = reference.detections(picture)
    # Rounding can reorder close scores, so each box is paired with the query nearest to it.
    apart = np.abs(boxes[:, None] - their_boxes).max(axis=2) / max(picture.size)
    pairs = (apart + np.abs(scores[:, None] - their_scores)).argmin(axis=1)
    missed = np.delete(their_scores, pairs) > CONFIDENCE + _TOLERANCE
    same = (
        len(set(pairs)) == len(pairs)
        and not missed.any()
        and line["labels"] == [their_names[query] for query in pairs]
    )
    corners, score = np.abs(boxes - their_boxes[pairs]), np.abs(scores - their_scores[pairs])
    close = (corners / (picture.size * 2)).max(initial=score.max(initial=0)) <= _TOLERANCE
    return bool(same and close), (
        f"{len(boxes)} found, {'the same as' if same else 'NOT the same as'} by Transformers, "
        f"within {corners.max(initial=0):.1e} pixels and {score.max(initial=0):.1e} in score"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, help="check only so many pictures")
    most = parser.parse_args().most
    reference, verdicts = _Reference(), []
    for line in lines(OUT)[:most]:
        try:
            picture = ImageOps.exif_transpose(Image.open(line["input"])).convert("RGB")
        except OSError as error:
            print(f"{line['input']}: skipped, as Pillow cannot read it: {error}")
            continue
        if line["error"]:
            agrees, figures = False, f"read by Pillow, but NOT by `run`: {line['error']}"
        else:
            agrees, figures = _compare(reference, picture, line)
        print(f"{line['input']}: {figures}", flush=True)
        verdicts.append(agrees)
    print(f"{sum(verdicts)} of {len(verdicts)} pictures agree with the reference")
    sys.exit(0 if verdicts and all(verdicts) else 1)


if __name__ == "__main__":
    main()
