"""Whole jobs on a GPU: starting, resuming and failing."""

import os

import pytest
import torch
import torch.distributed as dist
from features import courses, train_until
from on_gpu import DEVICE, marks, needs_cuda, on_one_gpu
from torch import nn, optim

import samestep as ss
from samestep.cli.main import app
from samestep.runtime.run import context_of
from support.processes import agreed_on, outcomes_on
from support.workloads import build, classification_loss, course, mlp, points

pytestmark = marks


def backend_name():
    with ss.init(device=DEVICE) as run:
        return dist.get_backend(context_of(run).group.backend_for(run.device))


@needs_cuda
def test_ranks_that_share_a_gpu_talk_through_nccl():
    assert agreed_on(2, on_one_gpu, backend_name) == "nccl"


def in_the_scripts_own_group():
    del os.environ["GLOO_SOCKET_IFNAME"]
    dist.init_process_group("nccl")
    return courses(DEVICE, ["vision", "sharded"])


@needs_cuda
def test_a_group_that_the_script_made_with_nccl():
    assert agreed_on(2, on_one_gpu, in_the_scripts_own_group) == agreed_on(
        1, courses, DEVICE, ["vision", "sharded"]
    )


def test_a_resume_on_another_size(tmp_path):
    def train(size, steps, folder):
        return agreed_on(size, on_one_gpu, train_until, DEVICE, steps, tmp_path / folder, precision="fp16")

    train(2, 3, "cut")
    assert train(3, 5, "cut") == train(1, 5, "whole")


def test_the_doctor_trains(tmp_path):
    first, second = outcomes_on(2, on_one_gpu, doctor, tmp_path)
    assert (first.status, second.status) == (0, 0), first.output + second.output
    assert "The digests agree" in first.output


def doctor(folder):
    app(["doctor", f"--device={DEVICE}", "--train", f"--folder={folder}"])


def run_out_of_memory():
    with ss.init(device=DEVICE) as run:
        step, loader = build("language")
        if run.rank == 1:
            step.model.register_forward_hook(lambda *_: torch.empty(2**50, device=run.device))
        course(step, loader, 1)


def test_running_out_of_memory_in_the_first_step_ends_the_job():
    healthy, guilty = outcomes_on(2, on_one_gpu, run_out_of_memory)
    assert healthy.status and guilty.status
    assert "Traceback" in guilty.output
    assert "raised an exception at step 0" in healthy.output


def synchronised_statistics(micro_batches):
    with ss.init(device="cuda", backend="gloo"):
        model = nn.Sequential(nn.SyncBatchNorm(8), mlp())
        step = ss.Step(model, optim.SGD(model.parameters()), classification_loss, reduction="ddp")
        course(step, ss.Loader(points(64), batch_size=32, micro_batches=micro_batches), 2)
        return model[0].running_mean.tolist()


@needs_cuda
def test_under_the_real_ddp_sync_batch_norm_sees_the_whole_batch():
    expected = agreed_on(1, synchronised_statistics, 1)
    assert agreed_on(2, synchronised_statistics, 2) == pytest.approx(expected, abs=1e-6)


def test_graph_mode():
    one, two = (agreed_on(size, on_one_gpu, courses, DEVICE, ["bf16"], mode="graph") for size in (1, 2))
    assert one == two
