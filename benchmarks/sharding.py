"""`samestep.shard` beside stock FSDP2, on a Llama: `python benchmarks/sharding.py [speed] [memory] [link]`.

Both train with AdamW and clipping. For speed they take turns in the same processes, so drift cancels.
"""

import argparse
import json
import os
import time
import warnings
from statistics import median

from contestant import _link_bytes
from sharded_jobs import launch, llama, loss_fn, peak_bytes, report, token_rows

OURS, STOCK = "samestep", "FSDP2"
# Width, layers and vocabulary.
LARGE, SMALL = (768, 12, 8000), (128, 4, 1000)
MIB = 2**20


def contender(name, size, tokens, micro_batches, run):
    """A function that takes one step."""
    import torch
    from torch.distributed.fsdp import fully_shard

    import samestep as ss

    with torch.device("meta"):
        model = llama(*size)
    if name == OURS:
        ss.shard(model)
    else:
        for module in (*model.model.layers, model):
            fully_shard(module)
        model.to_empty(device=run.device).initialize_weights()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    rows = token_rows(64 * micro_batches, tokens, size[2])
    batches = ss.Loader(rows, batch_size=micro_batches, micro_batches=micro_batches).repeat()
    if name == OURS:
        step = ss.Step(model, optimizer, loss_fn, clip_norm=1.0)
        return lambda: step(next(batches))

    def stock_step():
        for micro_batch in (batch := next(batches)):
            (loss_fn(model, micro_batch) / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return stock_step


def work(names, size, tokens, micro_batches, turns):
    import torch.distributed.fsdp  # noqa: F401

    import samestep as ss

    warnings.simplefilter("ignore")
    with ss.init(device="cpu") as run:
        llama(64, 1, 64)  # So that the imports are in the baseline.
        at_rest = peak_bytes()
        steps = {name: contender(name, size, tokens, micro_batches, run) for name in names}
        seconds, sent = ({name: [] for name in names} for _ in range(2))
        for _ in range(turns):
            for name, step in steps.items():
                run.barrier()
                before, started = _link_bytes(), time.perf_counter()
                step()
                run.barrier()
                seconds[name].append(time.perf_counter() - started)
                sent[name].append(_link_bytes() - before)
        report(seconds=seconds, sent=sent, peak=peak_bytes(), at_rest=at_rest)


def print_speed(size):
    warm_up = 4  # A Step watches these.
    found = launch(__file__, [None] * 2, [OURS, STOCK], size, 256, 2, warm_up + 7, tune_allocator=False)
    ours, stock = (found[0]["seconds"][name][warm_up:] for name in (OURS, STOCK))
    ratios = sorted(theirs / own for own, theirs in zip(ours, stock, strict=True))
    print(f"\nSpeed on 2 processes, 256 tokens each: {median(ratios):.2f}x FSDP2's", end=" ")
    print(f"({ratios[0]:.2f} to {ratios[-1]:.2f}); {median(ours):.2f} s a step beside {median(stock):.2f} s.")


def print_memory(size, more):
    print("\nPeak memory of a process, on 4, with 64 tokens in a micro-batch\n")
    print("| Contender | Micro-batches | Peak MiB | Times FSDP2's | Above the imports, times FSDP2's |")
    print("| --- | --- | --- | --- | --- |")
    stock = None
    for name, micro_batches in [(STOCK, 4), (OURS, 4), *[(OURS, 8)] * more]:
        found = launch(__file__, [None] * 4, [name], size, 64, micro_batches, 2)
        peak, grown = max(f["peak"] for f in found), max(f["peak"] - f["at_rest"] for f in found)
        stock = stock or (peak, grown)
        times = f"{peak / stock[0]:.2f} | {grown / stock[1]:.2f}"
        print(f"| {name} | {micro_batches} | {peak / MIB:,.0f} | {times} |", flush=True)


def print_link(more):
    from steps import two_hosts

    print("\nA step's bytes on the link between 2 hosts\n")
    print("| Processes on each | Micro-batches | samestep, MiB | FSDP2, MiB | Times FSDP2's |")
    print("| --- | --- | --- | --- | --- |")
    with two_hosts() as (first, second):
        for each in (2, 3) if more else (2,):
            hosts = [first] * each + [second] * each
            sent = launch(__file__, hosts, [OURS, STOCK], SMALL, 16, 2 * each, 2)[0]["sent"]
            ours, stock = (sent[name][-1] / MIB for name in (OURS, STOCK))
            print(f"| {each} | {2 * each} | {ours:.1f} | {stock:.1f} | {ours / stock:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["speed", "memory", "link"])
    parser.add_argument("--small", action="store_true", help="a model of 1M parameters, not 97M")
    parser.add_argument("--more", action="store_true", help="add 8 micro-batches, and 3 processes a host")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        work(*args.worker)
        return
    size = SMALL if args.small else LARGE
    if "speed" in args.rows:
        print_speed(size)
    if "memory" in args.rows:
        print_memory(size, args.more)
    if "link" in args.rows:
        if os.geteuid() == 0:
            print_link(args.more)
        else:
            print("\nlink: not run, because network namespaces need root.")


if __name__ == "__main__":
    main()
