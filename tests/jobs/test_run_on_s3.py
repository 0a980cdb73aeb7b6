"""`run` on a real S3 server, where there is no Triton."""

import importlib.util
import random

import pytest

from letterbox_client.datasets import StorageError
from letterbox_client.datasets.stores import store
from tests.cli.jobs import contents, pictures, run, tar_of
from tests.cli.test_run import lines
from tests.support import onnx_models


def test_a_job_outlives_dropped_connections_and_is_resumed_after_an_outage(
    s3, tmp_path, monkeypatch, caplog
):
    assert not importlib.util.find_spec("pytriton")
    monkeypatch.setattr(store, "_PATIENCE_S", 20)
    s3.put({f"shard-{n}.tar": tar_of(pictures(40, seed=n)) for n in range(4)})
    model, out = onnx_models.finder(tmp_path / "a.onnx"), tmp_path / "out"
    words = f"{s3.bucket}/shard-{{0..3}}.tar", f"--model={model}", "--no-previews"
    run(*words, "--out", tmp_path / "unbroken")

    chance = random.Random(0)

    def cut(request):
        if request.startswith("GET") and "shard-2" in request:
            return 0
        return chance.choice([None, None, 9000])

    s3.cut = cut
    with pytest.raises(StorageError, match=f"cannot read {s3.bucket}/shard-2.tar"):
        run(*words, "--out", out)
    assert f"trying {s3.bucket}/shard-2.tar again" in caplog.text
    assert lines(out) == lines(tmp_path / "unbroken")[:80]

    s3.cut = lambda request: None
    s3.requests.clear()
    run(*words, "--out", out, "--resume")
    assert contents(out) == contents(tmp_path / "unbroken")
    assert not [each for each in s3.requests if each.startswith("GET") and "shard-0" in each]

    s3.put({"shard-0.tar": tar_of(pictures(40, seed=9))})
    with pytest.raises(ValueError, match=r"shard-0\.tar' has changed"):
        run(*words, "--out", out, "--resume")
