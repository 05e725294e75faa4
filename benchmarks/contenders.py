"""Each contender sets up one way to train, and returns a function that loads a batch and takes a step.

All have the same model, micro-batches, fused AdamW and threads. The peers read a micro-batch with one
indexing operation, as samestep does.
"""

import os
from contextlib import nullcontext
from functools import partial
from itertools import count

import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_gather
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import samestep as ss
from works import contrast, encode, loss_fn

LEARNING_RATE = 1e-4


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)


def feed(work, size=None):
    data = work.data()
    sampler = DistributedSampler(data, dist.get_world_size(), dist.get_rank())
    batches = BatchSampler(sampler, size or work.micro_batch, drop_last=True)
    loader = DataLoader(data, batch_size=None, sampler=batches)
    for epoch in count():
        sampler.set_epoch(epoch)
        yield from loader


def accumulating(model, optimizer, data, turns, hold_back=nullcontext, backward=torch.Tensor.backward):
    def step():
        for turn in range(turns):
            with hold_back() if turn < turns - 1 else nullcontext():
                backward(loss_fn(model, next(data)) / turns)
        optimizer.step()
        optimizer.zero_grad()

    return step


def turns_of(work):
    return work.micro_batches // dist.get_world_size()


def samestep(work, cleanup, *, own_loop=False):
    """With stall reports, which are always on, and the step record."""
    cleanup.enter_context(ss.init(device="cpu"))
    model = work.build()
    size = work.micro_batch * work.micro_batches
    loader = ss.Loader(work.data(), batch_size=size, micro_batches=work.micro_batches)
    step = ss.Step(model, adamw(model), ss.BatchLoss(encode, contrast) if work.contrastive else loss_fn)
    checkpoints = cleanup.enter_context(ss.Checkpoints("checkpoints", step, loader, every=10**9))
    batches = loader.repeat()

    def take():
        if own_loop:
            for micro_batch in step.micro_batches(next(batches)):
                step.backward(loss_fn(model, micro_batch))
            step.update()
        else:
            step(next(batches))
        checkpoints.maybe_save()

    return take


def passes_alone(work, cleanup):
    model, data, turns = work.build(), feed(work), turns_of(work)

    def step():
        for _ in range(turns):
            (loss_fn(model, next(data)) / turns).backward()
        model.zero_grad()

    return step


def plain_loop(work, cleanup):
    model = work.build()
    return accumulating(model, adamw(model), feed(work), turns_of(work))


def ddp(work, cleanup):
    model = DistributedDataParallel(work.build(), gradient_as_bucket_view=True)
    return accumulating(model, adamw(model), feed(work), turns_of(work), model.no_sync)


def ddp_one_batch(work, cleanup):
    model = DistributedDataParallel(work.build(), gradient_as_bucket_view=True)
    return accumulating(model, adamw(model), feed(work, work.micro_batch * turns_of(work)), 1)


def ddp_gathering(work, cleanup):
    """With a differentiable all-gather. Each process scores its own rows against all, as OpenCLIP can."""
    model, data = DistributedDataParallel(work.build(), gradient_as_bucket_view=True), feed(work)
    optimizer = adamw(model)

    def step():
        own = encode(model, next(data))
        everyone = torch.cat(all_gather(own))
        targets = torch.arange(len(own)) + dist.get_rank() * len(own)
        cross_entropy(own[:, 0] @ everyone[:, 1].T, targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ddp_zero(work, cleanup):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(work.build(), gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, lr=LEARNING_RATE, fused=True
    )
    return accumulating(model, optimizer, feed(work), turns_of(work), model.no_sync)


def accelerate(work, cleanup):
    from accelerate import Accelerator, DistributedDataParallelKwargs

    options = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    accelerator = Accelerator(cpu=True, kwargs_handlers=[options])
    assert accelerator.num_processes == dist.get_world_size()
    bare = work.build()
    model, optimizer = accelerator.prepare(bare, adamw(bare))
    assert isinstance(model, DistributedDataParallel)
    turns = turns_of(work)
    return accumulating(
        model, optimizer, feed(work), turns, lambda: accelerator.no_sync(model), accelerator.backward
    )


def fabric(work, cleanup):
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import DDPStrategy

    strategy = DDPStrategy(gradient_as_bucket_view=True)
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    hosts = dist.get_world_size() // devices
    fabric = Fabric(accelerator="cpu", devices=devices, num_nodes=hosts, strategy=strategy)
    fabric.launch()
    bare = work.build()
    model, optimizer = fabric.setup(bare, adamw(bare))
    turns = turns_of(work)
    return accumulating(
        model, optimizer, feed(work), turns, lambda: fabric.no_backward_sync(model), fabric.backward
    )


def deepspeed_zero2(work, cleanup):
    import deepspeed

    model, data, turns = work.build(), feed(work), turns_of(work)
    config = {
        "train_micro_batch_size_per_gpu": work.micro_batch,
        "gradient_accumulation_steps": turns,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e6, "allgather_bucket_size": 5e7},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)

    def step():
        for _ in range(turns):
            engine.backward(loss_fn(engine, next(data)))
            engine.step()

    return step


OURS, OWN_LOOP, PLAIN, GATHERING = "samestep", "samestep, own loop", "Plain loop", "DDP with all-gather"
LIMIT, ONE_BATCH = "Forward and backward alone", "DDP, one large local batch"
PEERS = {
    "DDP": ddp,
    "DDP with ZeRO": ddp_zero,
    "Accelerate": accelerate,
    "Fabric": fabric,
    "DeepSpeed ZeRO-2": deepspeed_zero2,
}
CONTENDERS = {OURS: samestep, LIMIT: passes_alone, **PEERS, PLAIN: plain_loop, ONE_BATCH: ddp_one_batch}
CONTENDERS |= {OWN_LOOP: partial(samestep, own_loop=True), GATHERING: ddp_gathering}
