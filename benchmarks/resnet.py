"""Write an untrained ResNet-18 in FP16, for the part `second`: python -m benchmarks.resnet FILE"""

import importlib
import sys


def export(path: str) -> None:
    torch, torchvision = map(importlib.import_module, ("torch", "torchvision"))
    torch.manual_seed(0)
    torch.onnx.export(
        torchvision.models.resnet18().eval().half(),
        torch.zeros(1, 3, 224, 224).half(),
        path,
        input_names=["images"],
        output_names=["logits"],
        dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
        dynamo=False,
    )


if __name__ == "__main__":
    export(sys.argv[1])
