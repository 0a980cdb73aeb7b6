"""A network is any callable, and it sees each wanted picture once and no other."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_letterbox import ImageError
from triton_letterbox.core import geometry
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.views import frames_of
from triton_letterbox.networks.interface import DetectorSpec
from triton_letterbox.pipeline.detector_calls import call_detector
from triton_letterbox.render.outputs import OutputBuffers

SIZES = [(4, 2), (2, 2)]
ROWS = st.tuples(
    st.sampled_from(["good", "failed", "reserved", "answered"]), st.sampled_from(SIZES)
)


@settings(max_examples=300)
@given(st.lists(ROWS, min_size=1, max_size=12), st.booleans(), st.sampled_from([None, 1, 3]))
def test_rows_are_packed_without_touching_the_reserved_ones(rows, has_frames, batch):
    states, sizes = zip(*rows, strict=True)
    frames = frames_of(sizes) if has_frames else None
    buffers = OutputBuffers(np.zeros((len(rows), 3, 2, 4), np.uint8), None, None, frames=frames)
    for row in range(len(rows)):
        buffers.rows("images", row)[...] = row
    errors = [ImageError("empty", "") if state == "failed" else None for state in states]
    arrays = geometry.shift_scale_size([geometry.NOWHERE] * len(rows))
    metadata = BatchMetadata(*arrays, errors, [], [], frames)
    good, failed, reserved = (
        [row for row, state in enumerate(states) if state == name]
        for name in ("good", "failed", "reserved")
    )

    def network(inputs):
        return {"seen": inputs["x"].copy()}

    spec = DetectorSpec("echo", "x", {}, batch)
    results = [*call_detector(network, spec, buffers, metadata, {*good, *failed}, {*reserved})]
    assert sorted(row for result in results for row in result.rows) == good
    for result in results:
        assert len(result.rows) <= (batch or len(rows))
        for row, seen in zip(result.rows, result.outputs["seen"], strict=True):
            assert (seen == row).all()
            assert seen.shape[:0:-1] == result.canvas == (sizes[row] if has_frames else SIZES[0])
    assert all((buffers.rows("images", row) == row).all() for row in reserved)
    if not (reserved or batch):
        assert len(results) == len({result.canvas for result in results})
