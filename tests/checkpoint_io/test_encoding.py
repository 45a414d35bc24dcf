import json
import math
from collections import Counter, OrderedDict, deque
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from booster import CheckpointError
from booster.checkpoint_io.formats.json_codec import decode, encode


def round_trip(value):
    return decode(json.loads(json.dumps(encode(value, "value"), allow_nan=False)))


keys = st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from(["$tuple", "$"]) | st.binary()
values = st.recursive(
    keys | st.floats() | st.complex_numbers(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys | st.tuples(keys), inner),
    max_leaves=12,
)


@given(values)
def test_values_keep_their_types(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        Counter({30: 1, 80: 2}),
        OrderedDict(b=1, a=-math.inf),
        deque([1, 2], maxlen=5),
        {frozenset({1})},
        torch.Size([2, 3]),
        torch.bfloat16,
        torch.device("cpu"),
        Path("a/b"),
        datetime(2026, 1, 2, 3, 4),
        timedelta(days=1, microseconds=2),
        np.float32(0.1),
        np.float64(0.1),
        np.arange(6, dtype=np.uint32).reshape(2, 3).T,
        torch.tensor(0.1, dtype=torch.bfloat16),
        torch.arange(6).view(2, 3).t(),
        torch.zeros(0, 2),
        torch.tensor([True, False]),
    ],
    ids=repr,
)
def test_library_types(value):
    assert type(round_trip(value)) is type(value) and repr(round_trip(value)) == repr(value)


def test_sparse_indices_are_checked():
    data = encode(torch.eye(3).to_sparse(), "value")
    assert torch.equal(decode(data).to_dense(), torch.eye(3))
    data["$sparse"][2] = [2, 2]
    with pytest.raises(ValueError, match="size is inconsistent"):
        decode(data)


def test_what_cannot_be_stored_is_named():
    with pytest.raises(CheckpointError, match=r"value\['a'\]\[1\] is a object"):
        encode({"a": [0, object()]}, "value")
    loop = []
    loop.append(loop)
    with pytest.raises(CheckpointError, match="contains itself"):
        encode(loop, "value")
