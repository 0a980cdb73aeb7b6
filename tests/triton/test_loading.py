"""Loading and unloading: configurations, decoder slots, and what is left behind."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from tests.support import TOLERANCE, assert_row, faulty, jpeg
from tests.support.served.detectors import add_detect, add_detector, with_rectangle
from tests.support.served.harness import EXPLICIT_LOADING, add_model, serving, wait_for
from triton_letterbox.core.settings import Settings
from triton_letterbox.deploy import install
from triton_letterbox.modelspec import flags
from triton_letterbox.modelspec.config import ModelConfig

CACHED = ("backend:", "response_cache { enable: true }\nbackend:")
WARM_UP = """model_warmup { name: "w" batch_size: 1
  inputs { key: "image_bytes" value { data_type: TYPE_UINT8 dims: 9 %s: true } } }
"""
# Name: an edit to config.pbtxt, and a part of the reason for which it does not load.
MISTAKES = {
    "name": (('key: "preset"', 'key: "prest"'), "unknown setting 'prest'; the settings are preset"),
    "value": (('"fp32"', '"fp64"'), "dtype must be one of fp32, fp16, uint8, not 'fp64'"),
    "dims": (("3, 640, 640", "3, 320, 320"), "it is TYPE_FP32 [3, 640, 640]"),
    "type": (('"fp32"', '"uint8"'), "it is TYPE_UINT8 [3, 640, 640]"),
    "output": (('"scale"', '"ratio"'), "unknown output 'ratio'"),
    "input": (("TYPE_UINT8", "TYPE_FP32"), "declare exactly one input"),
    "zeros": (("backend:", WARM_UP % "zero_data" + "backend:"), "remove model_warmup"),
    "noise": (("backend:", WARM_UP % "random_data" + "backend:"), "remove model_warmup"),
}


def test_a_mistake_in_the_configuration_fails_the_load_and_says_which(models):
    for name, (edit, _) in MISTAKES.items():
        add_model(models, name, [edit])
    with serving(models, EXPLICIT_LOADING) as triton:
        for name, (_, reason) in MISTAKES.items():
            with pytest.raises(InferenceServerException) as caught:
                triton.load(name)
            assert reason in caught.value.message()


def test_a_cached_model_does_not_load_on_a_server_with_a_cache(models):
    add_model(models, edits=[CACHED])
    add_detector(models)
    add_detect(models, edits=[CACHED])
    caches = f"--cache-directory={install.backend_directory().parent / 'caches'}"
    with serving(
        models, EXPLICIT_LOADING, "--cache-config", "local,size=1048576", caches
    ) as triton:
        for name in "letterbox", "detect":
            with pytest.raises(InferenceServerException, match="remove response_cache"):
                triton.load(name)


def test_a_cached_model_does_not_load_in_a_program_that_embeds_triton(monkeypatch):
    monkeypatch.setattr(flags, "parent_arguments", lambda: ["python3", "app.py"])
    with pytest.raises(ValueError, match="remove response_cache"):
        cached = {"max_batch_size": 1, "response_cache": {"enable": True}}
        ModelConfig.parse(cached, Settings, Path())


def test_a_cache_setting_and_a_warm_up_that_do_no_harm_still_load(models):
    add_model(models, edits=[CACHED])
    add_model(models, "marks", [("backend:", WARM_UP % "zero_data" + "backend:")], on_error="mark")
    with serving(models) as triton:
        for name in "shift", "scale":
            assert triton.call([jpeg()], outputs=[name]).as_numpy(name) is not None


def test_a_limit_on_the_queue_that_slows_the_batcher_is_warned_of(models):
    limit = "default_queue_policy { max_queue_size: 9 }"
    add_model(models, "single", [("batching { }", f"batching {{ {limit} }}")], device="cpu")
    delay = "{ default_queue_policy", "{ max_queue_delay_microseconds: 9 default_queue_policy"
    add_model(models, "delayed", [delay], instances=2, device="cpu")
    add_model(models, "usual", instances=2, device="cpu")
    with serving(models) as triton:
        warned = re.findall(r"(\w+)/\w+: with a limit on the queue", triton.log)
    assert set(warned) == {"single", "delayed"}


def test_detect_reads_the_configuration_that_the_server_chose_for_its_detector(models):
    add_detector(models)
    add_detect(models)
    config = models / "finder" / "config.pbtxt"
    (config.parent / "configs").mkdir()
    (config.parent / "configs" / "single.pbtxt").write_text(
        config.read_text().replace("max_batch_size: 32", "max_batch_size: 1")
    )
    file, _ = with_rectangle((320, 200), (10, 20, 90, 80), format="PNG")
    with serving(models, "--model-config-name=single") as triton:
        assert triton.call([file] * 2, model="detect").as_numpy("count").tolist() == [[1], [1]]


def test_unloading_leaves_no_process_and_no_shared_memory(models):
    add_model(models)
    with serving(models, EXPLICIT_LOADING) as triton:
        for _ in range(2):
            triton.load("letterbox")
            assert_row(triton.infer([jpeg()]), 0, jpeg())
            (instance,) = triton.instances()
            family = [instance, *faulty.workers(triton.pid)]
            paths = [Path(m.path.removesuffix(" (deleted)")) for m in instance.memory_maps()]
            regions = [path for path in paths if path.parent == Path("/dev/shm")]
            assert regions
            triton.unload("letterbox")
            wait_for(lambda family=family: all(map(faulty.has_ended, family)))
            assert not any(path.exists() for path in regions)
        assert "Traceback" not in triton.log


@pytest.mark.gpu
def test_eight_instances_and_a_second_model_share_a_cap_of_two(models):
    settings = {"device": "cuda:0", "max_decoders_per_gpu": 2, "dtype": "uint8"}
    settings |= {"decoders": "nvimgcodec,cpu", "decoder_threads": 1}
    add_model(models, instances=8, **settings)
    add_model(models, "second", **settings)
    files = [jpeg(900 + n, 700, seed=n) for n in range(200)]

    def decoder(file, model="letterbox"):
        batch = triton.infer([file], model=model)
        assert_row(batch, 0, file, TOLERANCE["nvimgcodec"])
        return batch.info[0]["decoder"]

    def has_nvjpeg(instance):
        return any("libnvjpeg_ext" in mapping.path for mapping in instance.memory_maps())

    with serving(models, EXPLICIT_LOADING, "--load-model=letterbox") as triton:
        triton.load("second")
        with ThreadPoolExecutor(32) as pool:
            assert set(pool.map(decoder, files)) == {"nvimgcodec", "cpu"}
        assert decoder(files[0], "second") == "cpu"
        assert not any(map(has_nvjpeg, triton.instances()))
        assert sum(map(has_nvjpeg, faulty.workers(triton.pid))) == 2
        assert triton.log.count("started a worker for nvimgcodec") == 2
        assert triton.log.count("no nvImageCodec decoder for now") == 7

        triton.unload("letterbox")
        wait_for(lambda: decoder(files[0], "second") == "nvimgcodec")
