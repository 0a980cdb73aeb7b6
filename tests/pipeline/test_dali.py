"""The preset `dali` against DALI's own CPU operators. `make test-dali` installs those."""

import numpy as np
import pytest

from tests.pipeline.test_presets import running
from tests.support import CORPUS, emulation, encode, needs_corpus, noise, on_host
from triton_letterbox.core.geometry import Geometry
from triton_letterbox.core.settings import Settings

dali = pytest.importorskip("nvidia.dali", reason="needs DALI: `make test-dali` runs this")
EVERYWHERE = pytest.mark.parametrize("where", ["cpu", *emulation.EMULATED_AND_REAL])


def through_dali(files, device="cpu"):
    from benchmarks.dali import four_outputs

    gpu = None if device == "cpu" else 0
    with (pipeline := dali.Pipeline(len(files), 2, gpu, prefetch_queue_depth=1)):
        source = dali.fn.external_source(name="files", dtype=dali.types.UINT8)
        pipeline.set_outputs(*four_outputs(source, device))
    outputs = pipeline.run(files=[np.frombuffer(file, np.uint8) for file in files])
    return [output.as_cpu().as_array() for output in outputs]


def assert_as_dali(where, files):
    bgr, tensor, shift, ratio = through_dali(files)
    with running(where, preset="dali", dtype="uint8") as letterbox:
        batch = letterbox(files)
    np.testing.assert_array_equal(batch.shift, shift)
    geometry = Geometry(Settings(preset="dali"))
    ratios = [[geometry.ratio(*size)] for size in batch.source_size.tolist()]
    np.testing.assert_array_equal(np.float32(ratios), ratio)
    for ours, picture, values in zip(on_host(batch.images), bgr, tensor, strict=True):
        assert np.abs(ours.astype(int) - picture.transpose(2, 0, 1)[::-1]).max() <= 1
        assert np.abs(ours - values * 255).max() <= 1.001


@needs_corpus
@EVERYWHERE
def test_the_photographs(where):
    assert_as_dali(where, [path.read_bytes() for path in sorted(CORPUS.glob("photos/*.jpg"))])


@EVERYWHERE
def test_a_sweep_of_sizes_and_orientations(where):
    random = np.random.default_rng(0)
    sizes = [(1, 1), (1280, 721), (640, 427), (3000, 9), (5, 700), (641, 640)]
    sizes += [*random.integers(1, 30, (8, 2)).tolist(), *random.integers(2, 1600, (34, 2)).tolist()]
    files = [
        encode(noise(*size), subsampling=n % 3, orientation=n % 8 + 1)
        for n, size in enumerate(sizes)
    ]
    assert_as_dali(where, files)


def test_every_tie_is_rounded_as_dali_does():
    """Where the short side comes to a half, only float32's own error decides."""
    sizes = [(w, h) for w in range(256, 5000, 256) for h in range(1, w) if h * 1280 % (2 * w) == w]
    sizes = sizes[:: len(sizes) // 150]
    geometry = Geometry(Settings(preset="dali"))
    for start in range(0, len(sizes), 10):
        part = sizes[start : start + 10]
        bgr, _, shift, _ = through_dali([encode(np.zeros(s[::-1], np.uint8)) for s in part])
        placed = [geometry.place(*size) for size in part]
        assert [[at.left, at.top] for at in placed] == shift.tolist()
        assert [at.height for at in placed] == (bgr[:, :, 0, 0] == 0).sum(axis=1).tolist()
