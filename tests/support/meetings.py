"""Code as people write it for DDP, each case a model and a loss, and three ways to train it."""

from argparse import Namespace
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.nn import functional as differentiable
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import samestep as ss

M, ROWS, STEPS = 4, 3, 3


def data(length=M * ROWS * STEPS):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(
        torch.randn(length, 8, generator=generator), torch.randn(length, 8, generator=generator)
    )


def net(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 8))


def scores(own, everyone):
    return F.cross_entropy(
        own @ everyone.T, torch.arange(len(own), device=own.device) + dist.get_rank() * len(own)
    )


def negatives(gather):
    def loss_fn(model, batch):
        first, second = model(torch.cat(batch)).chunk(2)
        return scores(first, gather(second))

    return lambda: (net(), loss_fn)


def without_gradient(rows):
    everyone = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, rows.detach(), async_op=True).wait()
    everyone[dist.get_rank()] = rows
    return torch.cat(everyone)


def centred(model, batch):
    """Every differentiable form but the gathers."""
    outputs, size = model(batch[0]), dist.get_world_size()
    outputs = outputs - differentiable.all_reduce(outputs.mean(0)) / size
    outputs = outputs + differentiable.broadcast(outputs.std(0), size - 1)
    parts = [outputs.sum(0) * rank / 9 for rank in range(size)]
    outputs = outputs + differentiable.reduce_scatter(torch.empty(8), parts).tanh()
    outputs = (
        outputs + differentiable.all_to_all_single(torch.empty(size), outputs[0, :size].contiguous()).mean()
    )
    return F.mse_loss(outputs, batch[1])


class Queue(nn.Module):
    """MoCo's. It is used, and so saved for backward, after it is written."""

    def __init__(self):
        super().__init__()
        self.net = net()
        self.register_buffer("queue", torch.zeros(4 * M * ROWS, 8))
        self.register_buffer("at", torch.zeros((), dtype=torch.int64))
        self.calls = 0

    def forward(self, inputs):
        self.calls += 1
        self.outputs = self.net(inputs)
        keys = without_gradient(self.outputs.detach())
        self.queue[int(self.at) : int(self.at) + len(keys)] = keys
        self.at.copy_((self.at + len(keys)) % (3 * M * ROWS))
        product = self.outputs @ self.queue.T
        dist.barrier()
        return product.logsumexp(1).mean() + self.outputs.square().mean() * self.calls


class Balanced(nn.Module):
    """As a mixture of experts is, by the whole batch's load."""

    def forward(self, hidden):
        load = differentiable.all_reduce(hidden.softmax(1).sum(0))
        return hidden * load / load.sum()


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, hidden):
        return checkpoint(self.inner, hidden, use_reentrant=self.reentrant)


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, hidden):
        return hidden.clone()

    @staticmethod
    def backward(_, gradient):
        dist.all_reduce(total := gradient.sum(0))
        return gradient - total / 8


class KeepsItsRank(nn.Module):
    """As open_clip's losses do, with labels that are cached."""

    def __init__(self, rank, world_size):
        super().__init__()
        self.rank, self.world_size, self.labels = rank, world_size, {}

    def forward(self, first, second):
        everyone = torch.cat(differentiable.all_gather(second)) if self.world_size > 1 else second
        labels = self.labels.setdefault(len(first), torch.arange(len(first)) + self.rank * len(first))
        return F.cross_entropy(first @ everyone.T, labels)


def kept_rank():
    criterion = KeepsItsRank(*((dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)))
    return net(), lambda model, batch: criterion(*model(torch.cat(batch)).chunk(2))


def kept_group():
    world = dist.group.WORLD
    return negatives(lambda rows: torch.cat(differentiable.all_gather(rows, group=world)))()


def hooked():
    """A distillation, with features and a term that hooks keep from before a meeting."""
    model, teacher, features, terms = net(Balanced()), net().requires_grad_(False), {}, []
    teacher[0].register_forward_hook(lambda *call: features.update(teacher=call[2]))
    model[0].register_forward_hook(lambda *call: features.update(student=call[2]))
    model[0].register_forward_hook(lambda *call: terms.append(call[2].abs().mean()))

    def loss_fn(model, batch):
        terms.clear()
        teacher(batch[0])
        return regression(model, batch) + F.mse_loss(features["student"], features["teacher"]) + sum(terms)

    return model, loss_fn


def switching():
    """Blocks that a meeting falls into: a choice of kernels, a frozen layer and lent parameters."""
    args = Namespace(world_size=dist.get_world_size() if dist.is_initialized() else 1)

    def loss_fn(model, batch):
        inner = getattr(model, "module", model)
        was_on = torch.backends.cuda.flash_sdp_enabled()
        with sdpa_kernel(SDPBackend.MATH):
            outputs = model(batch[0])
            assert was_on and not torch.backends.cuda.flash_sdp_enabled()
        inner.requires_grad_(False)
        outputs = inner(outputs)
        inner.requires_grad_(True)
        doubled = {name: 2 * parameter for name, parameter in inner.named_parameters()}
        return F.mse_loss(torch.func.functional_call(inner, doubled, outputs), batch[1]) / args.world_size

    return net(Balanced()), loss_fn


def regression(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def wide(*middle):
    """Its large gradients are summed as they come."""
    return nn.Sequential(
        nn.Linear(8, 4096), nn.Linear(4096, 8), *middle, nn.Linear(8, 4096), nn.Linear(4096, 8)
    )


class Through(nn.Module):
    def forward(self, hidden):
        return InBackward.apply(hidden)


CASES = {
    "negatives": negatives(lambda rows: torch.cat(differentiable.all_gather(rows))),
    "negatives without gradient": negatives(without_gradient),
    "functional": negatives(
        lambda rows: functional.all_gather_tensor_autograd(rows.contiguous(), 0, dist.group.WORLD)
    ),
    "kept group": kept_group,
    "kept rank": kept_rank,
    "hooks": hooked,
    "switches": switching,
    "differentiable": lambda: (net(), centred),
    "queue": lambda: (Queue(), lambda model, batch: model(batch[0])),
    "balance": lambda: (wide(Balanced()), regression),
    "checkpointed": lambda: (net(Checkpointed(net(Balanced()), False)), regression),
    "reentrant": lambda: (net(Checkpointed(net(Balanced()), True)), regression),
    "only in backward": lambda: (wide(Through()), regression),
}


def weights(model):
    whole = (getattr(tensor, "full_tensor", tensor.detach)() for tensor in model.state_dict().values())
    return torch.cat([tensor.flatten().float().cpu() for tensor in whole])


def built(make):
    torch.manual_seed(0)
    model, loss_fn = make()
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.5), loss_fn


def loader_of(dataset, rows=ROWS):
    return ss.Loader(dataset, batch_size=M * rows, micro_batches=M, shuffle=False)


def trained(make, dataset=None, steps=STEPS, **options):
    """Its digest and weights. Call `init` first."""
    step = ss.Step(*built(make), **options)
    for batch in loader_of(dataset or data()).repeat(steps=steps):
        assert not step(batch).skipped
    return ss.digest(step.model), weights(step.model).tolist()


def under_ddp(cases, dataset=None):
    """On M real ranks."""
    dist.init_process_group("gloo")
    found, tensors = {}, (dataset or data()).tensors
    for name, make in cases.items():
        model, optimizer, loss_fn = built(make)
        wrapped = DistributedDataParallel(model)
        for step in range(STEPS):
            start = (step * M + dist.get_rank()) * ROWS
            loss_fn(wrapped, [tensor[start : start + ROWS] for tensor in tensors]).backward()
            optimizer.step()
            optimizer.zero_grad()
        found[name] = weights(model).tolist()
    return found


def synchronised(*, reentrant=None, **options):
    def make(sync=True):
        block = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.BatchNorm2d(2, **options), nn.Flatten())
        model = net(
            block if reentrant is None else Checkpointed(block, reentrant), nn.Linear(8, 8), nn.BatchNorm1d(8)
        )
        return nn.SyncBatchNorm.convert_sync_batchnorm(model) if sync else model, regression

    return make


NORMS = {
    "default": synchronised(),
    "cumulative": synchronised(momentum=None),
    "bare": synchronised(affine=False, track_running_stats=False),
    "checkpointed": synchronised(reentrant=False, track_running_stats=False),
}


def on_the_whole_batch(make, dataset, steps):
    model, optimizer, loss_fn = built(partial(make, sync=False))
    for batch in list(zip(*(tensor.split(M * ROWS) for tensor in dataset.tensors), strict=True))[:steps]:
        loss_fn(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model).tolist()
