"""Compare the second model's outputs from tiles.py with timm's own, on the crops that were saved.

The reference uses nothing of triton-letterbox.
"""

import sys

import numpy as np
import timm
import torch
from export import CLASSIFIER
from PIL import Image
from run import lines
from tiles import TILED, WHOLE

_TOLERANCE = 5e-2  # of a logit. A GPU multiplies in TF32.


def main() -> None:
    model = timm.create_model(f"hf-hub:{CLASSIFIER}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    differences = []
    for out in WHOLE, TILED:
        for line in (line for line in lines(out) if not line["error"]):
            for crop, ours in zip(
                line["crops"], np.load(out / line["second"]["logits"]), strict=True
            ):
                if crop:
                    with torch.inference_mode():
                        (theirs,) = model(transform(Image.open(out / crop))[None]).numpy()
                    differences.append(np.abs(ours - theirs).max())
    agreeing = sum(difference <= _TOLERANCE for difference in differences)
    print(
        f"{agreeing} of {len(differences)} crops agree with timm, and no logit differs by more "
        f"than {max(differences, default=0):.1e}"
    )
    sys.exit(0 if agreeing == len(differences) else 1)


if __name__ == "__main__":
    main()
