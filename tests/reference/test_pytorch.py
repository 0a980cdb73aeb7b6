"""PyTorch's tensors as frames, and `batch.images` as a tensor of PyTorch's."""

import re

import numpy as np
import pytest

from tests.support import ROOT, assert_row, jpeg, noise, on_host
from triton_letterbox import Letterbox

torch = pytest.importorskip("torch")

PIXELS = noise(131, 77)
SMALL = {"width": 64, "height": 48}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return request.param


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "uint8"])
def test_images_become_a_tensor_without_a_copy_and_outlive_the_letterbox(device, dtype):
    with Letterbox(**SMALL, device=device, dtype=dtype) as letterbox:
        batch = letterbox([jpeg(), PIXELS])
        tensor, expected = torch.from_dlpack(batch.images), on_host(batch.images).copy()
        address = batch.images.ctypes.data if device == "cpu" else batch.images.data.ptr
        del batch
        letterbox([PIXELS, jpeg()])  # which must not get the same memory
    assert (tensor.data_ptr(), tensor.device.type, tensor.is_contiguous()) == (
        address,
        device,
        True,
    )
    np.testing.assert_array_equal(tensor.cpu().numpy(), expected)


def test_tensors_are_frames(device):
    tensor = torch.from_numpy(PIXELS).to(device)
    planes = tensor.permute(2, 0, 1).contiguous()  # as torchvision decodes
    file = torch.frombuffer(bytearray(jpeg()), dtype=torch.uint8)  # as torchvision reads
    with Letterbox(**SMALL, device=device) as letterbox:
        batch = letterbox([tensor, planes.permute(1, 2, 0), tensor[5:60, 9:30], file, tensor[:0]])
        stacked = letterbox(torch.stack([tensor, tensor.flip(0)]))
        for wrong, message in [
            (tensor, "not one frame"),
            ([planes], "move the channels last"),
            ([tensor.float()], "float32"),
            ([tensor.float().requires_grad_()], "float32"),
        ]:
            with pytest.raises(TypeError, match=message):
                letterbox(wrong)
    for row, source in enumerate([PIXELS, PIXELS, PIXELS[5:60, 9:30], jpeg()]):
        assert_row(batch, row, source)
    assert batch.errors[4].code == "empty"
    assert_row(stacked, 1, PIXELS[::-1])


@pytest.mark.gpu
def test_a_tensor_that_is_still_being_written_on_a_side_stream():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    finished = torch.from_numpy(PIXELS).cuda()
    tensor = torch.zeros_like(finished)
    with Letterbox(**SMALL, device="cuda") as letterbox:
        letterbox([tensor])  # a first allocation would wait for the whole GPU
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)
            tensor.copy_(finished)
            assert_row(letterbox([tensor]), 0, PIXELS)


def test_the_manuals_example(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    (code,) = (block for block in blocks if "import torch" in block)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(jpeg())
    names = {}
    exec(code, names)
    assert_row(names["batch"], 0, jpeg())
    np.testing.assert_array_equal(names["images"].cpu().numpy(), on_host(names["batch"].images))
