"""A command that starts its own Triton says why that failed."""

import re

import pytest

from tests.support.served.harness import add_model
from triton_letterbox.core.errors import SetupError
from triton_letterbox.deploy import server_log
from triton_letterbox.deploy.launch import own_server

TENSORS = """
input { name: "a" data_type: TYPE_FP32 dims: 1 }
output { name: "b" data_type: TYPE_FP32 dims: 1 }
"""
PYTHON = f'backend: "python" {TENSORS} instance_group {{ kind: KIND_CPU }}'
ENSEMBLE = f"""platform: "ensemble" {TENSORS} ensemble_scheduling {{ step {{
  model_name: "gone" model_version: -1
  input_map {{ key: "a" value: "a" }} output_map {{ key: "b" value: "b" }} }} }}"""
PROGRAM = """import os, resource
class TritonPythonModel:
    def execute(self, requests): pass
    def initialize(self, args):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print("last words", flush=True)
        %s
"""


def add_other(models, name, config, program="", version="1"):
    (models / name / version).mkdir(parents=True)
    (models / name / "config.pbtxt").write_text(config)
    (models / name / version / "model.py").write_text(program)


def failure(models, model, **chosen):
    with pytest.raises(SetupError) as caught, own_server(models, model, chosen):
        pass
    return str(caught.value).removeprefix("Triton did not start: ")


def test_mistakes_in_files_are_named_by_the_users_own_paths(models):
    add_model(models, edits=[("backend:", "dynamic_batchng { }\nbackend:")])
    add_other(models, "renamed", f'{PYTHON} name: "old"')
    assert sorted(failure(models, "letterbox", max_pixels="1000000").split("\n")) == [
        f"cannot read '{models}/letterbox/config.pbtxt': 1:17: "
        'Message type "inference.ModelConfig" has no field named "dynamic_batchng".',
        "the model 'renamed': unexpected directory name 'renamed' for model 'old', "
        "directory name must equal model name",
    ]


def test_each_model_that_does_not_load_has_a_line(models):
    add_other(models, "network", PYTHON.replace("python", "absent"))
    add_other(models, "unversioned", PYTHON, version="latest")
    add_other(models, "imports", PYTHON, "import torchh")
    add_other(models, "raises", PYTHON, PROGRAM % "{}['é']")
    add_other(models, "chain", ENSEMBLE)
    lines = sorted(failure(models, "chain").split("\n"))
    expected = [
        "ensemble chain contains models that are not available.*: gone",
        rf"the model 'imports': ModuleNotFoundError: .*'torchh', at {models}/imports/1/model.py\(1",
        "the model 'network': unable to find backend library for backend 'absent'",
        r"the model 'raises': KeyError: 'é', at .*model.py\(7\): initialize",
        "the model 'unversioned': at least one version must be available",
    ]
    assert len(lines) == len(expected) and all(map(re.match, expected, lines)), lines


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("os.abort()", "the model 'crashes': Stub process .* is not healthy"),
        ("os.kill(os.getppid(), 9)", r"it was ended by signal 9 \(Killed\)"),
    ],
    ids=["of a model", "of the server"],
)
def test_a_crash_comes_with_the_last_words(models, statement, reason):
    add_other(models, "crashes", PYTHON, PROGRAM % statement)
    assert re.match(f"{reason}.*\n  last words", failure(models, "crashes"), re.S)


def test_an_unknown_failure_shows_the_logs_unusual_lines():
    log = "I0101 0:0:0.0 1 server.cc:1] routine\n| a table |\nlibx.so: cannot open\n"
    assert server_log.why_it_failed(log, 127) == "it exited with status 127\n  libx.so: cannot open"
