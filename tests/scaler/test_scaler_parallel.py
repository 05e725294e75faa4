"""An overflow on one rank, under each kind of parallelism: all skip it, and all keep one scale."""

import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import samestep as ss
from samestep.runtime.run import context_of
from support.processes import agreed_on, errors_on, run_on

INF = float("inf")
STEPS, BAD_STEP = 4, 1
# Whether the weights moved, and the scale afterwards.
EXPECTED = [(True, 1024), (False, 512), (True, 512), (True, 1024)]
DATA = torch.randn(STEPS, 4, 8, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def loss_of(outputs):
    return outputs.square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def train(model, optimizer, backward=None, scaler=None, culprit=-1):
    scaler = scaler or ss.Scaler(1024, growth_interval=2)
    course = []
    for step, inputs in enumerate(DATA):
        optimizer.zero_grad()
        if backward:
            backward(scaler, inputs)
        else:
            scaler.scale(loss_of(model(inputs))).backward()
        if step == BAD_STEP and dist.get_rank() == culprit % dist.get_world_size():
            local(next(model.parameters()).grad).view(-1)[0] = INF
        before = [local(weight).clone() for weight in model.parameters()]
        scaler.step(optimizer)
        scaler.update()
        course.append((not all(map(torch.equal, before, map(local, model.parameters()))), scaler.get_scale()))
    return course


def assert_trained_as_without_scaling(model):
    """Replicas see the same data, so one plain process that leaves out the bad step is the reference."""
    reference = network()
    optimizer = sgd(reference)
    for inputs in [*DATA[:BAD_STEP], *DATA[BAD_STEP + 1 :]]:
        optimizer.zero_grad()
        loss_of(reference(inputs)).backward()
        optimizer.step()
    for name, weight in model.named_parameters():
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        torch.testing.assert_close(whole, reference.get_parameter(name))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model, sgd(model)


def tensor_parallel():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(network(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    return model, sgd(model)


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank = dist.get_rank()
    model = network()[2:] if rank else network()[:2]
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    scalers = []
    schedule = ScheduleGPipe(stage, 2, loss_fn=lambda outputs, _: scalers[-1].scale(loss_of(outputs)))

    def backward(scaler, inputs):
        scalers.append(scaler)
        schedule.step(target=inputs) if rank else schedule.step(inputs)

    return model, sgd(model), backward


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = network()
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5, momentum=0.9)
    return model, optimizer, lambda scaler, inputs: scaler.scale(loss_of(wrapped(inputs))).backward()


def joined(with_init):
    if with_init:
        return ss.init(device="cpu")
    dist.init_process_group("gloo")
    return nullcontext()


def train_with_each_culprit(build, with_init):
    courses = []
    with joined(with_init):
        for culprit in (0, -1):
            model, *rest = build()
            courses.append(train(model, *rest, culprit=culprit))
            assert_trained_as_without_scaling(model)
        dist.barrier()
    return courses


@pytest.mark.parametrize(
    ("build", "size", "with_init"),
    [(fsdp2, 2, True), (fsdp2, 3, False), (tensor_parallel, 4, True), (pipeline, 2, False), (zero, 2, True)],
)
def test_one_ranks_overflow_makes_all_skip(build, size, with_init):
    assert agreed_on(size, train_with_each_culprit, build, with_init) == [EXPECTED] * 2


def pipeline_with_grad_scaler():
    with joined(True):
        scaler = torch.amp.GradScaler("cpu", 1024, growth_interval=2)
        scaler.scale(torch.ones(()))
        return train(*pipeline(), scaler=scaler)


def test_grad_scaler_fails_the_same_trial():
    first, last = run_on(2, pipeline_with_grad_scaler)
    assert first != last == EXPECTED


def train_in_pairs():
    with joined(True):
        pair, _ = dist.new_subgroups(2)
        model = network()
        return train(model, sgd(model), scaler=ss.Scaler(1024, growth_interval=2, group=pair))


def test_a_given_group_agrees_within_itself():
    clean = [(True, 1024), (True, 2048), (True, 2048), (True, 4096)]
    assert run_on(4, train_in_pairs) == [clean, clean, EXPECTED, EXPECTED]


def train_with_idle_ranks():
    with joined(True) as run:
        model = network()
        optimizer = torch.optim.SGD([{"params": []}]) if run.rank == 0 else sgd(model)
        return train(model, optimizer, None if run.rank == 2 else lambda scaler, inputs: None)


def test_ranks_without_parameters_or_gradients_keep_the_scale():
    idle = [(False, scale) for _, scale in EXPECTED]
    assert run_on(3, train_with_idle_ranks) == [idle, idle, EXPECTED]


def step_during_reduction(kind, value):
    from torch.distributed._functional_collectives import all_reduce
    from torch.distributed.tensor import DTensor, Partial, Replicate

    scaler, weight = ss.Scaler(4), nn.Parameter(torch.zeros(2))
    gradient = scaler.scale(torch.full((2,), value))
    mesh = dist.init_device_mesh("cpu", (2,))
    time.sleep(0.1 * dist.get_rank())  # Rank 0's reduction is surely unfinished when it steps.
    if kind == "partial":
        weight = nn.Parameter(DTensor.from_local(weight.detach(), mesh, [Replicate()]))
        weight.grad = DTensor.from_local(gradient, mesh, [Partial()])
    elif kind == "functional":
        weight.grad = all_reduce(gradient, "sum", mesh)
    else:
        weight.grad = gradient
        work = dist.all_reduce(gradient, async_op=True)
        scaler.wait_for({"work": work, "future": work.get_future(), "function": work.wait}[kind])
    scaler.step(torch.optim.SGD([{"params": [weight]}], lr=1))
    scaler.update()
    return local(weight)[0].item(), scaler.get_scale()


def step_during_each_reduction():
    with joined(True):
        kinds = ["work", "future", "function", "functional", "partial"]
        # Four times 5e37 fits float32, and the sum of two does not.
        return [[step_during_reduction(kind, value) for value in (1.0, 5e37)] for kind in kinds]


def test_reductions_in_flight_finish_first():
    assert agreed_on(2, step_during_each_reduction) == [[(-2, 4), (0, 2)]] * 5


def two_optimizers():
    with joined(False):
        scaler, weights = ss.Scaler(4), [nn.Parameter(torch.zeros(())) for _ in range(2)]
        optimizers = [torch.optim.SGD([weight], lr=1) for weight in weights]
        scaler.scale(weights[0] * (INF if dist.get_rank() else 1) + weights[1]).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        flags = list(map(scaler.overflowed, optimizers))
        scaler.update()
        scaler.unscale_(optimizers[0])  # Never stepped, and rank 1's gradient still counts.
        scaler.update()
        return [weight.item() for weight in weights], flags, scaler.get_scale()


def test_each_optimizers_flag_is_agreed():
    assert agreed_on(2, two_optimizers) == ([0, -1], [True, False], 1)


def misuse(mistake):
    with joined(True) as run:
        model, scaler = network(), ss.Scaler(2 + run.rank if mistake == "scales" else 2)
        loss = loss_of(model(DATA[0]))
        (loss if mistake == "unscaled" else scaler.scale(loss)).backward()
        if mistake == "absent" and run.rank:
            context_of(run).group.gather("something else")
        scaler.step(sgd(model))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("scales", "scales differ, from 2 to 3"), ("unscaled", "No loss has been"), ("absent", "scaler.step()")],
)
def test_mistakes_are_named_on_every_rank(mistake, message):
    assert all(message in output for output in errors_on(2, misuse, mistake))
