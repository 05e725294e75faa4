"""The promise on CUDA and real NCCL: `make test-gpu`. One GPU is enough.

SAMESTEP_TEST_DEVICE=cpu runs the same on the CPU, under the strict backend, less what only CUDA has.
"""

import os
import warnings
from functools import cache

import pytest
import torch
import torch.distributed as dist
from features import FEATURES, NATIVE_FEATURES, courses, train_until
from torch import nn, optim

import samestep as ss
from samestep.cli.main import app
from samestep.runtime.devices.host_memory import host_bytes
from samestep.runtime.run import context_of
from support import strict
from support.processes import agreed_on, outcomes_on
from support.workloads import build, classification_loss, course, mlp, points

DEVICE = os.environ.get("SAMESTEP_TEST_DEVICE", "cuda")
GPUS = torch.cuda.device_count()
NAMES = (*FEATURES, *NATIVE_FEATURES)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE == "cuda" and not GPUS, reason="there is no GPU")]
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="only CUDA has this")


def on_one_gpu(function, *args, **kwargs):
    """Every rank takes the first GPU, and NCCL allows it."""
    if DEVICE != "cuda":
        return strict.strictly(function, *args, **kwargs)
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(CUDA_VISIBLE_DEVICES=first, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if torch.cuda.nccl.version() >= (2, 30):
        os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_NVLS_ENABLE="0")
    else:  # Ranks pass for separate hosts, and talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_NET="Socket")
    return function(*args, **kwargs)


@cache
def alone():
    return agreed_on(1, on_one_gpu, courses, DEVICE, NAMES)


@cache
def together(hosts):
    return agreed_on(len(hosts), on_one_gpu, courses, DEVICE, NAMES, hosts=hosts)


def backend_name():
    with ss.init(device=DEVICE) as run:
        return dist.get_backend(context_of(run).group.backend_for(run.device))


@needs_cuda
def test_ranks_that_share_a_gpu_talk_through_nccl():
    assert agreed_on(2, on_one_gpu, backend_name) == "nccl"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_nccl_between_ranks_on_one_gpu(hosts, name):
    assert together(hosts)[name] == alone()[name]


@needs_cuda
def test_gloo_between_ranks_on_one_gpu():
    assert agreed_on(2, on_one_gpu, courses, DEVICE, NAMES, backend="gloo") == alone()


@pytest.mark.skipif(GPUS < 2, reason="there is no second GPU")
def test_nccl_between_gpus():
    assert agreed_on(min(GPUS, 4), courses, DEVICE, NAMES) == alone()


@needs_cuda
def test_graph_mode():
    one, two = (agreed_on(size, on_one_gpu, courses, DEVICE, ["bf16"], mode="graph") for size in (1, 2))
    assert one == two


def test_a_resume_on_another_size(tmp_path):
    def train(size, steps, folder):
        return agreed_on(size, on_one_gpu, train_until, DEVICE, steps, tmp_path / folder, precision="fp16")

    train(2, 3, "cut")
    assert train(3, 5, "cut") == train(1, 5, "whole")


def train_with_transformers(folder):
    from transformers import DataCollatorForLanguageModeling, TrainingArguments

    from samestep.hf import Trainer
    from support.hf_cases import gpt2, table, tokenizer

    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2 // int(os.environ["WORLD_SIZE"]),
        max_steps=3,
        bf16=True,
        use_cpu=DEVICE == "cpu",
    )
    ss.seed_everything(5)
    collator = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    trainer = Trainer(gpt2(0.1), arguments, collator, table(), micro_batches=2)
    start = ss.digest(trainer.model)
    trainer.train()
    assert trainer.model.device.type == DEVICE
    return start, ss.digest(trainer.model)


def test_the_transformers_trainer(tmp_path):
    one, two = (agreed_on(n, on_one_gpu, train_with_transformers, str(tmp_path / str(n))) for n in (1, 2))
    assert one == two
    assert one[0] != one[1]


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


def copies_on_the_device():
    with ss.init(device="cuda") as run:
        model = nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 4)).to(run.device)
        step = ss.Step(model, optim.SGD(model.parameters()), classification_loss)
        course(step, ss.Loader(points(), batch_size=64, micro_batches=2), 1)  # cuBLAS takes its workspaces.
        one_copy = torch.cuda.memory_allocated()
        course(step, ss.Loader(points(), batch_size=64, micro_batches=64), 1)
        assert host_bytes(5 * 2**20, run.device).is_pinned()
        return 1 + (torch.cuda.memory_allocated() - one_copy) / sum(p.nbytes for p in model.parameters())


@needs_cuda
def test_64_micro_batches_hold_two_copies_of_the_gradients():
    assert agreed_on(1, copies_on_the_device) < 2.1


def waits_in_a_step(precision):
    with ss.init(device="cuda"):
        step, loader = build("language", precision=precision, scaler=ss.Scaler(init_scale=16))
        course(step, loader, 10)  # The first steps are watched, which waits more often.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            course_of_one = [step(batch) for batch in loader.repeat(steps=11)]
            torch.cuda.set_sync_debug_mode("default")
        assert not course_of_one[0].skipped
        return sum("called a synchronizing" in str(warning.message) for warning in caught)


@needs_cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_drains_the_devices_queue_once(precision):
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


@needs_cuda
def test_a_nondeterministic_operation_is_named():
    assert agreed_on(1, use_a_nondeterministic_operation) == 1


def synchronised_statistics(micro_batches):
    with ss.init(device="cuda", backend="gloo"):
        model = nn.Sequential(nn.SyncBatchNorm(8), mlp())
        step = ss.Step(model, optim.SGD(model.parameters()), classification_loss, reduction="ddp")
        course(step, ss.Loader(points(64), batch_size=32, micro_batches=micro_batches), 2)
        return model[0].running_mean.tolist()


@needs_cuda
def test_sync_batch_norm_sees_the_whole_batch():
    expected = agreed_on(1, synchronised_statistics, 1)
    assert agreed_on(2, synchronised_statistics, 2) == pytest.approx(expected, abs=1e-6)
