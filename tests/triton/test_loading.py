"""Loading and unloading: configurations, decoder slots, and what is left behind."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from tests.support import TOLERANCE, assert_row, faulty, jpeg
from tests.support.served.harness import EXPLICIT_LOADING, add_model, serving, wait_for

# Name: an edit to config.pbtxt, and a part of the reason for which it does not load.
MISTAKES = {
    "name": (('key: "preset"', 'key: "prest"'), "unknown setting 'prest'; the settings are preset"),
    "value": (('"fp32"', '"fp64"'), "dtype must be one of fp32, fp16, uint8, not 'fp64'"),
    "dims": (("3, 640, 640", "3, 320, 320"), "it is TYPE_FP32 [3, 640, 640]"),
    "type": (('"fp32"', '"uint8"'), "it is TYPE_UINT8 [3, 640, 640]"),
    "output": (('"scale"', '"ratio"'), "unknown output 'ratio'"),
    "input": (("TYPE_UINT8", "TYPE_FP32"), "declare exactly one input"),
}


def test_a_mistake_in_the_configuration_fails_the_load_and_says_which(models):
    for name, (edit, _) in MISTAKES.items():
        add_model(models, name, [edit])
    with serving(models, EXPLICIT_LOADING) as triton:
        for name, (_, reason) in MISTAKES.items():
            with pytest.raises(InferenceServerException) as caught:
                triton.load(name)
            assert reason in caught.value.message()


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
