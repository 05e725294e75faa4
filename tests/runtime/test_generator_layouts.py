"""Where a generator's memory is not laid out as expected, the public calls take over."""

import numpy as np
import pytest
import torch

from samestep.runtime.rng import streams
from samestep.runtime.rng.streams import Streams


@pytest.fixture
def unknown_layouts(monkeypatch):
    checks = streams._knows_torch_layout, streams._knows_numpy_layout
    assert all(check() for check in checks)
    monkeypatch.setattr(streams, "_TWISTER_OFFSET", 32)
    monkeypatch.setattr(streams, "_NUMPY_TWISTER_BYTES", 2496)
    for check in checks:
        check.cache_clear()
    yield checks
    for check in checks:
        check.cache_clear()


def draws(number):
    with Streams(1) as borrowed:
        borrowed.key("model", number)
        return torch.rand(()).item(), np.random.randn()


def test_streams_stay_keyed_and_the_users_come_back(unknown_layouts):
    np.random.randn(311)
    before = np.random.get_state(legacy=False), torch.get_rng_state().numpy()
    with pytest.warns(UserWarning, match="other random streams"):
        assert draws(0) == draws(0) != draws(1)
    assert not any(check() for check in unknown_layouts)
    np.testing.assert_equal((np.random.get_state(legacy=False), torch.get_rng_state().numpy()), before)
