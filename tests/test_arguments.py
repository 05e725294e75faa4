"""The checks that every public argument goes through."""

import math

import numpy as np
import pytest
import torch

from samestep.arguments import flag, number, positive_number, stated_flag


def test_a_flag_is_what_python_reads_rightly():
    assert all(flag("shuffle", value) is True for value in (True, 1, np.True_, torch.tensor(True)))
    assert all(flag("shuffle", value) is False for value in (False, 0, None, np.False_, np.int64(0)))


@pytest.mark.parametrize("value", ["false", "true", "", b"0", np.str_("no"), 2, math.nan, [], np.ones(2)])
def test_anything_else_is_no_flag(value):
    with pytest.raises(TypeError, match="shuffle must be true or false"):
        flag("shuffle", value)


def test_a_forgotten_value_is_no_stated_flag():
    with pytest.raises(TypeError, match="resume must be true or false, not None"):
        stated_flag("resume", None)


def test_numbers():
    assert [positive_number("clip_norm", value) for value in (2, np.float32(2), torch.tensor(2.0))] == [2] * 3
    assert positive_number("clip_norm", math.inf, infinite=True) == math.inf
    assert number("decay", 0, 0, 1) == 0
    for value in ("1", True, None, [1]):
        with pytest.raises(TypeError, match="clip_norm must be a number"):
            positive_number("clip_norm", value)
    for value in (0, -1, math.nan, math.inf):
        with pytest.raises(ValueError, match="clip_norm must be a positive, finite number"):
            positive_number("clip_norm", value)
