"""The promise on CUDA: `make test-gpu`."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import samestep as ss
from support.processes import agreed_on
from support.workloads import build, classification_loss, course, mlp, points

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="there is no CUDA device")]
needs_two = pytest.mark.skipif(GPUS < 2, reason="NCCL needs a device for each process")
PRECISIONS = ["fp32", "bf16", "fp16"]


def train(precision, *, mode="eager", workers=0, **options):
    with ss.init(seed=5, device="cuda", mode=mode, **options):
        assert ("nccl" in dist.get_backend_config()) == (options.get("backend") != "gloo")
        names = ["vision", "language"] if mode == "eager" else ["language"]
        return [course(*build(name, precision=precision, workers=workers)) for name in names]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nccl_alone_and_processes_that_share_a_gpu(precision):
    expected = agreed_on(1, train, precision)
    for size in (1, 2, 3):
        assert agreed_on(size, train, precision, backend="gloo", workers=size - 1) == expected


@needs_two
@pytest.mark.parametrize("precision", PRECISIONS)
def test_nccl_on_every_gpu(precision):
    assert agreed_on(min(GPUS, 8), train, precision) == agreed_on(1, train, precision)


def test_graph_mode():
    assert agreed_on(2, train, "bf16", mode="graph", backend="gloo") == agreed_on(
        1, train, "bf16", mode="graph"
    )


def train_until(steps, folder):
    with ss.init(seed=5, device="cuda", backend="gloo"):
        step, loader = build("vision", precision="fp16")
        with ss.Checkpoints(folder, step, loader, every=2):
            return course(step, loader, steps)[0]


def test_a_resume_on_another_size(tmp_path):
    agreed_on(2, train_until, 3, tmp_path / "cut")
    assert agreed_on(3, train_until, 7, tmp_path / "cut") == agreed_on(1, train_until, 7, tmp_path / "whole")


def waits_in_a_step(precision):
    with ss.init(device="cuda"):
        step, loader = build("language", precision=precision, scaler=ss.Scaler(init_scale=16))
        course(step, loader, 2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            course_of_one = [step(batch) for batch in loader.repeat(steps=3)]
            torch.cuda.set_sync_debug_mode("default")
        assert not course_of_one[0].skipped
        return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_step_waits_for_the_device_once(precision):
    assert agreed_on(1, waits_in_a_step, precision) == 1


def use_a_nondeterministic_operation():
    def loss_fn(model, micro_batch):
        micro_batch[0].histc()
        return classification_loss(model, micro_batch)

    def one_step(**options):
        with ss.init(device="cuda", **options):
            model = mlp()
            step = ss.Step(model, optim.SGD(model.parameters()), loss_fn)
            course(step, ss.Loader(points(), batch_size=8, micro_batches=2), 1)
            return step.updates

    with pytest.raises(RuntimeError, match=r"(?s)histc.*init\(deterministic=False\)"):
        one_step()
    return one_step(deterministic=False)


def test_a_nondeterministic_operation_is_named():
    assert agreed_on(1, use_a_nondeterministic_operation) == 1


def synchronised_statistics(micro_batches):
    with ss.init(device="cuda", backend="gloo"):
        model = nn.Sequential(nn.SyncBatchNorm(8), mlp())
        step = ss.Step(model, optim.SGD(model.parameters()), classification_loss, reduction="ddp")
        course(step, ss.Loader(points(64), batch_size=32, micro_batches=micro_batches), 2)
        return model[0].running_mean.tolist()


def test_sync_batch_norm_sees_the_whole_batch():
    expected = agreed_on(1, synchronised_statistics, 1)
    assert agreed_on(2, synchronised_statistics, 2) == pytest.approx(expected, abs=1e-6)
