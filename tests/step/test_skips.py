"""Each skipped step is told with its samples, and a run that skips more than a rare one stops."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import samestep as ss
from support.processes import outcomes_on


def weight_and_loader(samples, **options):
    model = nn.ParameterList([torch.zeros(())])
    step = ss.Step(model, optim.SGD(model.parameters(), 1), lambda m, x: -(m[0] * x).mean(), **options)
    return step, ss.Loader(samples, batch_size=2, micro_batches=2, shuffle=False)


def with_nan(every, steps, folder=None, **options):
    samples = torch.ones(160)
    samples[1 :: 2 * every] = math.nan
    step, loader = weight_and_loader(samples, **options)
    with ss.Checkpoints(folder, step, loader, every=1) if folder else torch.enable_grad() as checkpoints:
        for batch in loader.repeat(steps=steps):
            step(batch)
            if checkpoints:
                checkpoints.maybe_save()
    return step.model[0].item()


def a_quarter_with_nan():
    with ss.init(device="cpu"):
        with_nan(4, 80)


def test_a_quarter_of_the_batches_stops_every_process_and_each_skip_is_told():
    first, second = outcomes_on(2, a_quarter_with_nan)
    assert all("[skipped-steps] 4 steps were skipped, beside 9 updates" in o.error for o in (first, second))
    told = [line for line in first.output.splitlines() if line.startswith("samestep: step")]
    assert [line.rpartition("Samples: ")[2] for line in told] == ["1", "9", "17", "25"]
    assert "is skipped" not in second.output


def test_a_rare_batch_is_skipped(run, caplog):
    assert with_nan(40, 80) == 78
    assert caplog.text.count("is skipped") == 2


def test_a_resume_keeps_the_count(run, tmp_path):
    with_nan(4, 10, tmp_path)
    with pytest.raises(FloatingPointError, match="At step 12"):
        with_nan(4, 80, tmp_path)


@pytest.mark.filterwarnings("ignore::samestep.PromiseWarning")
def test_the_user_may_allow_more_and_a_scaler_is_not_counted():
    with ss.init(device="cpu"):
        assert with_nan(4, 80, max_skips=20) == 60
        assert with_nan(4, 40, scaler=ss.Scaler()) == 30
    with ss.init(device="cpu", allow=["skipped-steps"]):
        assert with_nan(4, 80) == 60


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(context, value, fails):
        context.fails = fails
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        if context.fails:
            raise torch.OutOfMemoryError("out of memory")
        return gradient, None


def loss_of(step, x, where):
    if where == "forward" and x == 4:
        raise torch.OutOfMemoryError("out of memory")
    return Fails.apply(-(step.model[0] * x).mean(), x == 4)


def around_the_pass(step, batch, where):
    for x in step.micro_batches(batch):
        try:
            step.backward(loss_of(step, x, where))
        except torch.OutOfMemoryError:
            continue
    step.update()


def around_the_step(step, batch, where):
    try:
        for x in step.micro_batches(batch):
            step.backward(loss_of(step, x, where))
        step.update()
    except torch.OutOfMemoryError:
        return


def out_of_memory():
    dist.init_process_group("gloo")
    found = []
    for loop in (around_the_pass, around_the_step):
        for where in ("forward", "backward"):
            for samples in ([1.0, 1, 4, 2, 8, 8], [2.0, 4, 1, 1, 8, 8]):
                with ss.init(device="cpu"):
                    step, loader = weight_and_loader(torch.tensor(samples))
                    for batch in loader:
                        loop(step, batch, where)
                    found.append(step.model[0].item())
    return found


@pytest.mark.parametrize("size, exchange", [(1, "auto"), (2, "auto"), (2, "backend")])
def test_a_loop_that_catches_out_of_memory_trains_on(size, exchange):
    outcomes = outcomes_on(size, out_of_memory, env={"SAMESTEP_EXCHANGE": exchange})
    # Only a forward that fails leaves the other micro-batch's gradient whole.
    assert [o.error or o.value for o in outcomes] == [[11, 11, *[9] * 6]] * size
    assert outcomes[0].output.count("is skipped") == 8
    assert "Warning" not in outcomes[0].output


def test_a_loop_without_a_backward_stops(run):
    step, loader = weight_and_loader(torch.ones(20))
    with pytest.raises(ss.PromiseError, match=r"without step\.backward"):
        for batch in loader:
            list(step.micro_batches(batch))
            step.update()


def test_running_out_of_memory_suggests_more_micro_batches(run):
    model = nn.Linear(1, 1)
    step = ss.Step(model, optim.SGD(model.parameters()), lambda *_: torch.empty(2**58))
    with pytest.raises(RuntimeError, match=r"micro_batches=\.\.\.\) with a larger number"):
        step(next(iter(ss.Loader(torch.ones(2), batch_size=2, micro_batches=1))))
