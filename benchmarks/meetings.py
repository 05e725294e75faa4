"""Micro-batches that meet, beside DDP with the same collectives and one process on the whole batch.

All take the same batch and compute the same step. With 8 micro-batches, DDP's 2 ranks take 4 of them as one.
"""

import sys
from contextlib import ExitStack
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import samestep as ss
from contenders import adamw, feed
from contestant import Contestant, turns
from samestep.runtime.heap import Heap
from samestep.step.meet.batch_norm import synchronised_forward
from samestep.step.meet.calls import Meeting
from steps import spread, take_turns, warmed
from works import WORKS, encode, loss_fn

OURS, DDP, WHOLE = "samestep", "DDP", "whole batch"
TITLES = {"resnet18": "ResNet-18 with SyncBatchNorm", "contrastive": "Two towers with gathered negatives"}


def negatives(model, micro_batch):
    own = encode(model, micro_batch)
    everyone = torch.cat(all_gather(own)) if dist.get_world_size() > 1 else own
    return cross_entropy(own[:, 0] @ everyone[:, 1].T, torch.arange(len(own)) + dist.get_rank() * len(own))


def through_gloo(call):
    everyone = [torch.empty_like(call.tensors[0]) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, call.tensors[0])
    return Meeting([call._replace(tensors=[tensor]) for tensor in everyone])


class GlooNorm(nn.BatchNorm2d):
    """torch's SyncBatchNorm takes no CPU tensor, so DDP gets samestep's kernels, over gloo."""

    process_group = None
    forward = synchronised_forward(
        SimpleNamespace(view=SimpleNamespace(meet=through_gloo, is_first=True)), None, None
    )


def contender(name, work, micro_batches, cleanup):
    loss, size = negatives if work.contrastive else loss_fn, work.micro_batch * micro_batches
    if name == OURS:
        cleanup.enter_context(ss.init(device="cpu"))
        model = nn.SyncBatchNorm.convert_sync_batchnorm(work.build())
        step = ss.Step(model, adamw(model), loss)
        batches = ss.Loader(work.data(), batch_size=size, micro_batches=micro_batches).repeat()
        return lambda: step(next(batches))
    dist.init_process_group("gloo")
    heap, model = Heap(holds_gradients=True), work.build()
    if name == DDP:
        for layer in model.modules():
            if type(layer) is nn.BatchNorm2d:
                layer.__class__ = GlooNorm
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    optimizer, data = adamw(model), feed(work, size // dist.get_world_size())

    def take():
        loss(model, next(data)).backward()
        optimizer.step()
        optimizer.zero_grad()
        heap.release_holes()

    return take


def serve(name, work, micro_batches, descriptor):
    with ExitStack() as cleanup:
        step = contender(name, WORKS[work], int(micro_batches), cleanup)
        for _ in turns(descriptor, 1):
            step()


def main():
    print("| Workload | Micro-batches | Over DDP | Over one process | Peak MiB: samestep, DDP, one process |")
    print("| --- | --- | --- | --- | --- |")
    for work, title in TITLES.items():
        for micro_batches in 2, 8:
            speeds, peaks = [], []
            with Contestant(OURS, work, [None] * 2, micro_batches, __file__) as ours:
                warmed(ours)
                for name, processes in (DDP, 2), (WHOLE, 1):
                    with Contestant(name, work, [None] * processes, micro_batches, __file__) as other:
                        pairs = take_turns(ours, warmed(other), 10 if name == DDP else 0)
                    speeds.append(spread([theirs.seconds / own.seconds for own, theirs in pairs], 2))
                    peaks.append(pairs[-1][1].peak_bytes)
            shown = ", ".join(f"{peak / 2**20:.0f}" for peak in (pairs[-1][0].peak_bytes, *peaks))
            print(f"| {title} | {micro_batches} | {' | '.join(speeds)} | {shown} |", flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:]) if sys.argv[1:] else main()
