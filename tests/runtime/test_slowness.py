import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import samestep as ss
from samestep.runtime.monitor import monitor, slowness
from support.processes import STRICT, outcomes_on


def train(haste, slow_in, micro_batches=2):
    """A micro-batch takes 20 ms, and 60 ms more on rank 1. The monitor is `haste` times as quick."""
    slowness._WINDOW_SECONDS /= haste
    monitor._BEAT_SECONDS /= haste

    def spend(place, value):
        time.sleep(0.02 * (place == "compute") + 0.06 * (place == slow_in and run.rank == 1))
        if (place, slow_in) == ("compute", "the device"):  # Its kernels are queued, and hold up no host.
            torch.accelerator.current_stream().put(lambda: time.sleep(0.04 + 0.08 * run.rank))
        return value

    with ss.init(device="cpu") as run:
        model = torch.nn.Linear(4, 1)
        options = {"batch_size": 6, "micro_batches": micro_batches}
        loader = ss.Loader(torch.ones(60, 4), post_process=lambda x, state: spend("data", x), **options)
        step = ss.Step(model, torch.optim.SGD(model.parameters()), lambda m, x: spend("compute", m(x).mean()))
        for batch in loader.repeat(steps=45 if haste > 1 else 250):
            spend("the script's own code", step(batch))


@pytest.mark.parametrize("haste", [10, pytest.param(1, marks=pytest.mark.slow)])
def test_a_slow_process_is_named_with_the_cause_and_one_with_more_work_is_not(haste):
    with ThreadPoolExecutor(5) as pool:
        causes = ("data", "compute", "the script's own code")
        jobs = {cause: pool.submit(outcomes_on, 2, train, haste, cause) for cause in causes}
        on_device = pool.submit(outcomes_on, 2, train, haste, "the device", env=STRICT)
        uneven = pool.submit(outcomes_on, 2, train, haste, None, micro_batches=3)
    for cause, job in [*jobs.items(), ("compute", on_device)]:
        output = "".join(outcome.output for outcome in job.result())
        assert output.count("has been slow") == 1, output
        assert "rank 1 (host " in output
        assert f"The cause is {cause}" in output
    assert all(outcome.status == 0 and "slow" not in outcome.output for outcome in uneven.result())
