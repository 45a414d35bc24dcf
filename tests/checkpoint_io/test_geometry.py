"""The geometry, checked against brute force on small tensors."""

from math import prod

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from booster.checkpoint_io.core.geometry import Box, chunk_box, chunk_slices, covers_exactly, range_boxes

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


@st.composite
def boxes_in(draw, shape):
    offset = tuple(draw(st.integers(0, size - 1)) for size in shape)
    return Box(offset, tuple(draw(st.integers(1, size - start)) for size, start in zip(shape, offset, strict=True)))


@st.composite
def tilings(draw, box, depth=3):
    dims = [dim for dim, size in enumerate(box.shape) if size > 1]
    if not depth or not dims or not draw(st.integers(0, 3)):
        return [box]
    dim = draw(st.sampled_from(dims))
    at = draw(st.integers(1, box.shape[dim] - 1))

    def along(values, value):
        return (*values[:dim], value, *values[dim + 1 :])

    low = Box(box.offset, along(box.shape, at))
    high = Box(along(box.offset, box.offset[dim] + at), along(box.shape, box.shape[dim] - at))
    return draw(tilings(low, depth - 1)) + draw(tilings(high, depth - 1))


def elements(shape, box):
    return np.arange(prod(shape)).reshape(shape)[box.slices(Box.whole(shape))].ravel().tolist()


@given(st.data(), shapes)
def test_intersection_is_the_common_elements(data, shape):
    a, b = data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    common = a.intersect(b)
    assert (elements(shape, common) if common else []) == sorted({*elements(shape, a)} & {*elements(shape, b)})


@given(st.data(), shapes)
def test_span_is_tight(data, shape):
    box = data.draw(boxes_in(shape))
    assert box.span(Box.whole(shape)) == (elements(shape, box)[0], elements(shape, box)[-1] + 1)


@given(st.data(), shapes)
def test_a_flat_range_becomes_few_boxes_in_order(data, shape):
    outer = data.draw(boxes_in(shape))
    start = data.draw(st.integers(0, outer.numel))
    stop = data.draw(st.integers(start, outer.numel))
    boxes = range_boxes(outer, start, stop)
    assert [element for box in boxes for element in elements(shape, box)] == elements(shape, outer)[start:stop]
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@given(st.data(), shapes)
def test_coverage_agrees_with_counting(data, shape):
    boxes = data.draw(tilings(Box.whole(shape)))
    assert covers_exactly(shape, tuple(boxes))
    boxes = boxes[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(boxes_in(shape), max_size=2))
    covered = sorted(element for box in boxes for element in elements(shape, box))
    assert covers_exactly(shape, tuple(boxes)) == (covered == list(range(prod(shape))))


def test_coverage_refuses_what_has_the_right_volume():
    assert not covers_exactly((4,), (Box((0,), (2,)), Box((1,), (2,))))
    assert not covers_exactly((4,), (Box((1,), (4,)),))
    assert not covers_exactly((2, 2), (Box((0,), (4,)),))


@given(st.integers(1, 12), st.integers(1, 5), st.integers(1, 3))
def test_chunks_are_those_of_torch(size, outer, inner):
    for i in range(outer):
        for j in range(inner):
            rows = [*torch.arange(size).chunk(outer), *[torch.arange(0)] * outer][i]
            rows = [*rows.chunk(inner), *[torch.arange(0)] * inner][j]
            assert elements((size,), chunk_box((size,), (0, None, 0), (outer, 2, inner), (i, 1, j))) == rows.tolist()


@given(st.data(), shapes, st.sampled_from([1, 2, 8]), st.integers(0, 9), st.integers(1, 9))
def test_windows_deliver_each_wanted_element_once(data, shape, itemsize, skipped, per_window):
    stored, wanted = data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    stream, found = [-1] * skipped + elements(shape, stored), []
    for number, cut in chunk_slices(skipped * itemsize, itemsize, stored, wanted, per_window * itemsize):
        window = stream[number * per_window : (number + 1) * per_window]
        slab = np.array(window[cut.position // itemsize :][: cut.slab.numel]).reshape(cut.slab.shape)
        assert slab[cut.part.slices(cut.slab)].ravel().tolist() == elements(shape, cut.part)
        found += elements(shape, cut.part)
    assert found == sorted({*elements(shape, stored)} & {*elements(shape, wanted)})
