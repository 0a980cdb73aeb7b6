import pytest

from tests.support.served.detectors import add_detect, add_detector
from tests.support.served.harness import APIS, add_model, serving

_PREVIEW = '{ name: "preview" data_type: TYPE_UINT8 dims: [ 96, 160, 3 ] },\n  { name: "shift"'


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    add_model(models)
    add_detector(models)
    add_detect(models)
    add_model(
        models,
        "strings",
        [
            ('"image_bytes" data_type: TYPE_UINT8', '"file" data_type: TYPE_STRING'),
            ("[ -1 ] allow_ragged_batch: true", "[ 1 ]"),
            ('{ name: "shift"', _PREVIEW),
        ],
        width=160,
        height=96,
        dtype="fp16",
        on_error="mark",
    )
    # Holds requests back until they make a batch of 6.
    waits = "dynamic_batching { preferred_batch_size: 6 max_queue_delay_microseconds: 20000000 }"
    add_model(
        models, "sixes", [("dynamic_batching { }", waits)], dtype="uint8", decoder_threads=128
    )
    with serving(models) as triton:
        yield triton


@pytest.fixture(params=APIS)
def scheme(request):
    return request.param


@pytest.fixture
def models(tmp_path):
    return tmp_path / "models"
