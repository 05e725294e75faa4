import os
import signal
from contextlib import suppress

import pytest

os.environ.update(
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    AWS_EC2_METADATA_DISABLED="true",
    OMP_NUM_THREADS="1",
)
# A shell starts a background job with interrupts ignored, which every process of a test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
with suppress(ModuleNotFoundError):  # The GPU tests run without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
    settings.load_profile("seeded")


@pytest.fixture
def run():
    """A world of one, in the test's own process."""
    import samestep as ss

    with ss.init(seed=7, device="cpu") as run:
        yield run
