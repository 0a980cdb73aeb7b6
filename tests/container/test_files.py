"""The files for Docker and Kubernetes follow their schemas, and agree with each other."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import ROOT

KUBERNETES = ROOT / "kubernetes"
COMPOSE = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]["letterbox"]
FILES = {path.stem: yaml.safe_load(path.read_text()) for path in KUBERNETES.glob("*.yaml")}
POD = FILES["deployment"]["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]


def tool(name, *arguments):
    words = [Path(sys.executable).with_name(name), *arguments]
    return subprocess.run(words, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("checker", "file", "mistake"),
    [
        (["hadolint"], "docker/Dockerfile", ("USER 1000:1000", "USER root")),
        (
            ["check-jsonschema", "--builtin-schema=vendor.compose-spec"],
            "docker/compose.yaml",
            ("shm_size", "shm"),
        ),
        *(
            (
                ["kubernetes-validate", "--strict"],
                f"kubernetes/{name}",
                ("\nspec:", "\nspec:\n  x: 1"),
            )
            for name in FILES["kustomization"]["resources"]
        ),
    ],
)
def test_each_file_passes_a_check_that_a_mistake_fails(tmp_path, checker, file, mistake):
    done = tool(*checker, file)
    assert done.returncode == 0, done.stdout + done.stderr
    broken = tmp_path / Path(file).name
    broken.write_text((ROOT / file).read_text().replace(*mistake))
    assert tool(*checker, broken).returncode != 0


def test_the_manifests_agree_with_each_other():
    service, scaler = FILES["service"]["spec"], FILES["autoscaler"]["spec"]
    ports = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    assert service["selector"] == POD["metadata"]["labels"]
    assert all(ports[port["targetPort"]] == port["port"] for port in service["ports"])
    assert int(POD["metadata"]["annotations"]["prometheus.io/port"]) == ports["metrics"]
    assert scaler["scaleTargetRef"]["name"] == FILES["deployment"]["metadata"]["name"]
    (rule,) = FILES["prometheus-adapter"]["rules"]["custom"]
    assert scaler["metrics"][0]["pods"]["metric"]["name"] == rule["name"]["as"]
    assert CONTAINER["image"] == COMPOSE["image"] == FILES["kustomization"]["images"][0]["name"]


def test_the_image_has_the_onnx_runtime_of_the_extras():
    extras = re.findall(r'onnxruntime-gpu\[.*?\](.*?)"', (ROOT / "pyproject.toml").read_text())
    assert re.findall("echo '(.*?)'", (ROOT / "docker/Dockerfile").read_text()) == extras != []


def test_cuda_picks_nvidias_image_unless_another_is_named():
    text = (ROOT / "docker/Dockerfile").read_text()
    assert re.findall("^ARG (.*=.*)", text, re.M) == ["CUDA=12", "BASE_IMAGE=cuda${CUDA}"]
    assert re.findall(r"^FROM.* (\S+)$", text, re.M) == ["cuda12", "cuda13", "${BASE_IMAGE}"]
    assert COMPOSE["build"]["args"] == {"CUDA": "${CUDA:-12}", "BASE_IMAGE": None}
