"""The files for Docker and Kubernetes follow their schemas, and agree with a real server."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import urllib3
import yaml

from tests.cli.test_serve import serve
from tests.support import ROOT
from tests.support.served.harness import Triton, command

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


@pytest.mark.parametrize("words", [COMPOSE["command"], CONTAINER["args"]], ids=["compose", "pod"])
def test_the_command_serves_safely_and_answers_the_probes(words):
    assert words[:2] == ["triton-letterbox", "serve"]
    here = {"=/models": f"={ROOT}/model_repository", "0.0.0.0": "127.0.0.1"}
    words = [re.sub("|".join(here), lambda found: here[found[0]], word) for word in words[2:]]
    with serve(*words) as (_, server, _):
        assert "--pinned-memory-pool-byte-size=0" in server.cmdline()
        address = Triton.of(server).address
        ports = f"--http-port={address.http_port}", f"--metrics-port={address.metrics_port}"
        for probe in "readinessProbe", "livenessProbe":
            assert command(*CONTAINER[probe]["exec"]["command"][1:], *ports).returncode == 0
        with urllib3.PoolManager() as http:
            started = address.url("http") + CONTAINER["startupProbe"]["httpGet"]["path"]
            assert http.request("GET", started, headers={"Connection": "close"}).status == 200
            metrics = http.request("GET", f"{address.url('metrics')}/metrics").data.decode()
    needed = set(re.findall(r"nv_\w+", (KUBERNETES / "prometheus-adapter.yaml").read_text()))
    assert needed and needed <= set(re.findall(r"^nv_\w+", metrics, re.M))
