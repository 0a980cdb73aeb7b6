"""The model's tensors and errors, through tritonclient."""

import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.support import (
    CORPUS,
    HAS_GPU,
    LOSSLESS,
    assert_failed_row,
    assert_row,
    bad_files,
    jpeg,
    lossless,
    needs_corpus,
    normalised,
    scene,
)
from tests.support.served.harness import as_batch, wait_for

BAD = bad_files()
GOOD = [jpeg(500, 300, seed=1), jpeg(90, 700, seed=2, orientation=6), jpeg(33, 31, seed=3)]
STATUS = {
    "empty": 1,
    "unknown_format": 2,
    "unsupported": 3,
    "corrupt": 4,
    "truncated": 5,
    "too_large": 6,
}


def refused(call, *arguments, **options):
    """The message of a request that fails through the sender's fault."""
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")
    return caught.value.message()


def test_one_image(triton, scheme):
    batch = triton.infer(GOOD[:1], scheme)
    assert (batch.images.shape, batch.images.dtype) == ((1, 3, 640, 640), np.float32)
    assert_row(batch, 0, GOOD[0])
    assert (batch.status.tolist(), batch.status.dtype) == ([[0]], np.int32)
    decoder = "cuda_jpeg" if HAS_GPU else "cpu"
    assert batch.info == [{"format": "JPEG", "decoder": decoder, "code": None, "message": None}]


def test_zero_padded_rows_of_every_format(triton, scheme):
    pixels = scene(150, 130)
    batch = triton.infer(GOOD + [lossless(kind, pixels) for kind in LOSSLESS], scheme)
    for row, source in enumerate(GOOD + [pixels] * len(LOSSLESS)):
        assert_row(batch, row, source)


@needs_corpus
def test_photographs(triton):
    for path in CORPUS.glob("photos/*.jpg"):
        assert_row(triton.infer([path.read_bytes()]), 0, path.read_bytes())


def test_bytes_under_another_name_with_a_preview(triton, scheme):
    files = np.array([[file] for file in [*GOOD, b""]], object)
    batch = triton.infer(files, scheme, "strings", "file")
    assert (batch.images.shape, batch.images.dtype) == ((4, 3, 96, 160), np.float16)
    for row, file in enumerate(GOOD):
        assert_row(batch, row, file)
    assert_failed_row(batch, 3, "empty")
    planes = batch.preview.transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(normalised(planes, np.float16), batch.images)


@pytest.mark.parametrize("model", ["letterbox", "strings"])
def test_a_file_as_the_http_body(triton, model):
    length = "Inference-Header-Content-Length"
    url = f"{triton.address.url('http')}/v2/models/{model}/infer"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, GOOD[0], {length: "0"})) as response:
        result = tritonclient.http.InferenceServerClient.parse_response_body(
            response.read(), header_length=int(response.headers[length])
        )
    assert_row(as_batch(result), 0, GOOD[0])


def test_every_image_is_decoded_whichever_outputs_are_requested(triton):
    batch = triton.infer(
        [GOOD[0], BAD["PNG with a flipped bit"][0]], outputs=["status"], on_error="mark"
    )
    assert (batch.images, batch.status.tolist()) == (None, [[0], [STATUS["corrupt"]]])


def test_ragged_requests_share_a_batch_in_which_a_bad_one_fails_alone(triton):
    def executions():
        with triton.client() as client:
            return client.get_inference_statistics("sixes").model_stats[0].execution_count

    def together(requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            return [pool.submit(triton.infer, files, model="sixes") for files in requests]

    before = executions()
    clean = together([GOOD[:1], GOOD, GOOD[1:]])
    mixed = together([GOOD[:1], GOOD, [GOOD[1], BAD["half a JPEG"][0]]])
    assert refused(mixed[2].result).startswith("image 1: truncated: JPEG data ends at byte ")
    for row, file in enumerate(GOOD):
        assert_row(clean[1].result(), row, file)
    for was, now in zip(clean[:2], mixed, strict=False):
        np.testing.assert_array_equal(now.result().images, was.result().images)
    wait_for(lambda: executions() == before + 2)


@pytest.mark.parametrize("name", BAD)
def test_a_bad_image_fails_its_request_and_the_next_succeeds(triton, scheme, name):
    file, code = BAD[name]
    assert refused(triton.infer, [file], scheme).startswith(f"image 0: {code}: ")
    assert_row(triton.infer(GOOD[:1], scheme), 0, GOOD[0])


def test_mark_costs_only_the_slots(triton, scheme):
    files, codes = zip(*BAD.values(), strict=True)
    batch = triton.infer([GOOD[0], *files, GOOD[1]], scheme, on_error="mark")
    assert batch.status.ravel().tolist() == [0, *(STATUS[code] for code in codes), 0]
    for row, code in enumerate(codes, start=1):
        assert_failed_row(batch, row, code)
    np.testing.assert_array_equal(batch.images[[0, -1]], triton.infer(GOOD[:2]).images)


def test_responses_that_were_built_ahead_give_way_to_the_decoders_status(triton):
    cut = BAD["half a JPEG"][0] + b"\xff\xd9"
    batch = triton.infer([GOOD[0], cut], on_error="mark")
    assert_row(batch, 0, GOOD[0])
    assert_failed_row(batch, 1, "truncated")
    assert refused(triton.infer, [cut]).startswith("image 0: truncated: ")


def test_a_request_can_override_mark(triton):
    files = np.array([[b""]], object)
    assert "empty" in refused(triton.infer, files, model="strings", name="file", on_error="fail")


def test_mark_is_refused_without_status(triton, scheme):
    assert "'status'" in refused(triton.infer, GOOD, scheme, outputs=["images"], on_error="mark")


@pytest.mark.parametrize("value", ["skip", 1, True])
def test_a_bad_on_error_names_the_choices(triton, value):
    assert "fail, mark" in refused(triton.infer, GOOD, on_error=value)


def test_128_decoder_threads_are_cut_with_a_warning(triton):
    assert triton.log.count("decoder_threads=128 is cut to") == 1
