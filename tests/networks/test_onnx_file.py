"""Reading ONNX files, and the files that are mistaken for them."""

import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.support import jpeg, onnx_models
from triton_letterbox.core.errors import SetupError
from triton_letterbox.networks import onnx_file


def test_the_tensors_operators_and_weights(tmp_path):
    graph = onnx_models.Graph((None, 48), dtype=np.float16)
    graph.output("scores", graph.linear(np.zeros(5)), [5])
    graph.input("w0", np.float32, [3, 5])  # Old exporters list the weights among the inputs.
    file = onnx_file.read(graph.save(tmp_path / "a.onnx", {"key": "value"}))
    assert file.inputs == {"images": (np.float16, ("batch", 3, 48, None))}
    assert file.outputs == {"scores": (np.float16, ("batch", 5))}
    assert file.operators == {"Cast", "ReduceMean", "MatMul", "Reshape", "Add"}
    assert (file.weight_bytes, file.metadata) == (4 * 15 + 8 * 2 + 4 * 5, {"key": "value"})


def test_operators_in_a_subgraph_count(tmp_path):
    graph = onnx_models.Graph()
    inner = helper.make_graph([helper.make_node("NonMaxSuppression", [], ["x"])], "inner", [], [])
    graph.output("y", graph.node("If", np.array(True), then_branch=inner, else_branch=inner), [3])
    assert onnx_file.read(graph.save(tmp_path / "a.onnx")).nms_nodes == 2


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.onnx", b"", "is empty"),
        ("a.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "git lfs pull"),
        ("a.onnx", b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "is a web page"),
        ("a.onnx", b"PK\x03\x04\0\0", "a PyTorch checkpoint"),
        ("best.pt", b"anything", "export it to ONNX"),
        ("a.onnx", b"ftrt\0\0\0\0", "is a TensorRT engine"),
        ("a.engine", b"\x20\0\0\0{}", "put it in a model repository"),
        ("a.onnx", b"Entry not found", "is not an ONNX file"),
        ("a.onnx", jpeg(), "is not an ONNX file"),
    ],
    ids=range(9),
)
def test_another_kind_of_file_is_named(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=reason):
        onnx_file.read(tmp_path / name)


def test_a_file_that_is_cut_before_its_metadata_is_refused_at_every_length(tmp_path):
    path = onnx_models.classifier(tmp_path / "a.onnx")
    whole = path.read_bytes()
    for length in range(1, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(SetupError, match="cut short"):
            onnx_file.read(path)


def test_a_missing_file_and_a_folder(tmp_path):
    for path, reason in (tmp_path / "a.onnx", "is not there"), (tmp_path, "is a folder"):
        with pytest.raises(SetupError, match=reason):
            onnx_file.read(path)


def test_external_data_must_be_there_and_whole(tmp_path):
    path, data = onnx_models.yolo(tmp_path / "a.onnx", external_data="a.data"), tmp_path / "a.data"
    assert [tmp_path / each for each in onnx_file.read(path).data_files] == [data]
    data.write_bytes(b"x" + data.read_bytes()[2:])
    with pytest.raises(SetupError, match=r"'a\.data', which is cut short"):
        onnx_file.read(path)
    data.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SetupError, match="which is a Git LFS pointer"):
        onnx_file.read(path)
    data.unlink()
    with pytest.raises(SetupError, match=r"'a\.data', which is missing"):
        onnx_file.read(path)


def test_external_data_outside_the_models_folder_is_refused(tmp_path):
    model = onnx.load(
        onnx_models.yolo(tmp_path / "a.onnx", external_data="a.data"), load_external_data=False
    )
    for entry in (each for weight in model.graph.initializer for each in weight.external_data):
        entry.value = "../a.data" if entry.key == "location" else entry.value
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/a.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(SetupError, match="outside its own folder"):
        onnx_file.read(tmp_path / "inner/a.onnx")


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    path = onnx_models.yolo(tmp_path / "a.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(SetupError, match=r"\[server,onnx\]"):
        onnx_file.read(path)
