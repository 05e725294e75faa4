"""A MODEL, not a measurement: how busy the exchange of gradients keeps the links between GPUs.

It takes the real owners, lanes and routes. NCCL runs calls one after another, so each lasts as long as its
busiest GPU needs to send or to receive. Every GPU has one link inside its host and one to the network. The
figure is the sum over calls, divided by the time of a reduce-scatter that keeps every such link busy.
Latency, compute and overlap are left out.
"""

from collections import Counter

import torch

from samestep.step.exchange.lanes import Legs, cut_lanes
from samestep.step.exchange.layout import Layout
from samestep.step.exchange.routes import Routes
from samestep.step.pieces import assign_owners, cut

HOST = 8
TARGET = 1.2


def gpt2(width=768):
    sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [(width,)] * 4 + [shape for size in sizes for shape in (size, size[1:])]
    return [(50257, width), (1024, width), *block * 12, (width,), (width,)]


def llama(width=2048):
    attention = [(width, width), (256, width), (256, width), (width, width)]
    block = [*attention, *[(5632, width)] * 3, (width,), (width,)]
    return [(32000, width), *block * 22, (width,), (32000, width)]


MODELS = {"GPT-2, 124M": gpt2(), "Llama, 1.1B": llama()}


def collective_calls(pieces, hosts, micro_batches):
    """An accelerator's calls: how often each is made, and its messages as (sender, receiver, elements)."""
    ranks, legs = range(sum(map(len, hosts))), Legs(hosts, micro_batches)
    for lanes in cut_lanes(pieces, len(ranks), legs.rows):
        for leg in zip(*map(legs.of, ranks), strict=True):
            messages = [(a, b, rows * lanes.cell) for a in ranks for b, rows in enumerate(leg[a].rows_sent)]
            yield len(lanes.rounds), messages
        yield 1, [(a, b, span.stop - span.start) for a in ranks for span, b in lanes.summed_for_others(a)]


def direct_calls(pieces, hosts, micro_batches):
    """The same for the route of CPU processes, which sends each bucket straight to its few owners."""
    ranks, routes = range(sum(map(len, hosts))), Routes(hosts, micro_batches)
    for bucket in Layout(pieces).buckets:
        for leg in routes.inside, routes.across:
            yield (
                1,
                [(a, b, part.size) for part in bucket for a in ranks for _, b in leg(a, part.owner).sends],
            )


def link_times(calls, shapes, gpus):
    """Inside hosts and, if there are several, between them. Each GPU computes one micro-batch."""
    pieces = [piece for shape in shapes for piece in cut(torch.empty(shape, device="meta"), divisible=True)]
    assign_owners(pieces, [], gpus)
    hosts = [list(range(first, min(first + HOST, gpus))) for first in range(0, gpus, HOST)]
    times = Counter()
    for count, messages in calls(pieces, hosts, gpus):
        loads = {False: Counter(), True: Counter()}
        for sender, receiver, size in messages:
            if sender != receiver:
                loads[sender // HOST != receiver // HOST].update(
                    {("out", sender): size, ("in", receiver): size}
                )
        times.update({crosses: count * max(load.values(), default=0) for crosses, load in loads.items()})
    total, local = sum(piece.size for piece in pieces), len(hosts[0])
    ideals = total * (1 - 1 / local), total / local * (1 - 1 / len(hosts))
    return [times[crosses] / ideal for crosses, ideal in zip((False, True), ideals, strict=True) if ideal]


def main():
    print(f"Modelled time, as a multiple of that with all links busy. The target is {TARGET}x or less.\n")
    print("| Model | GPUs | Leg | Accelerators' route | Straight to the owners |\n|" + " --- |" * 5)
    for name, shapes in MODELS.items():
        for gpus in 2, 8, 16, 64:
            times = (link_times(calls, shapes, gpus) for calls in (collective_calls, direct_calls))
            for leg, ours, direct in zip(("inside a host", "between hosts"), *times, strict=False):
                print(f"| {name} | {gpus} | {leg} | {ours:.2f}x | {direct:.2f}x |")


if __name__ == "__main__":
    main()
