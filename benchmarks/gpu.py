"""A GPT-2-sized bf16 step on one GPU, beside a plain loop with and without deterministic kernels."""

import argparse
import os
import sys
import time
from itertools import cycle
from statistics import median

import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

import samestep as ss
from contenders import adamw
from steps import spread
from works import Logits, loss_fn, tokens

MICRO_BATCHES = 4
OURS, DETERMINISTIC, FREE = "samestep", "Plain loop, deterministic", "Plain loop"


def ours(model, data, args, micro_batches=MICRO_BATCHES):
    loader = ss.Loader(data, batch_size=args.micro_batch * micro_batches, micro_batches=micro_batches)
    step, batches = ss.Step(model, adamw(model), loss_fn, precision="bf16"), loader.repeat()
    return lambda: step(next(batches))


def plain(model, data, args, device, mode):
    optimizer = adamw(model.to(device))
    loader = cycle(DataLoader(data, args.micro_batch, drop_last=True, pin_memory=device.type == "cuda"))
    compute = torch.compile(loss_fn) if mode == "graph" else loss_fn

    def step():
        for _ in range(MICRO_BATCHES):
            micro_batch = [tensor.to(device, non_blocking=True) for tensor in next(loader)]
            with torch.autocast(device.type, torch.bfloat16):
                loss = compute(model, micro_batch)
            (loss / MICRO_BATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def milliseconds(step, device, steps):
    wait = torch.get_device_module(device).synchronize
    wait()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    return 1000 * (time.perf_counter() - started) / steps


def race(mode, args):
    with ss.init(device=args.device, mode=mode) as run:
        config = GPT2Config(n_layer=args.layers)
        models = (Logits(GPT2LMHeadModel(config)) for _ in range(3))
        data = tokens(args.tokens, config.vocab_size)
        steps = {OURS: ours(next(models), data, args)}
        steps |= {name: plain(next(models), data, args, run.device, mode) for name in (DETERMINISTIC, FREE)}
        times = {name: [] for name in steps}
        for _ in range(args.turns + 1):
            for name, step in steps.items():
                torch.use_deterministic_algorithms(name != FREE)
                times[name].append(milliseconds(step, run.device, args.steps))
    times = {name: values[1:] for name, values in times.items()}  # The first turn compiles and warms up.
    for name, values in times.items():
        speed = median(theirs / own for theirs, own in zip(values, times[OURS], strict=True))
        print(f"| {mode} | {name} | {spread(values, 1)} | {speed:.3f} |", flush=True)


def waiting_sums(args):
    """What it costs that partial sums wait in host memory."""
    with ss.init(device=args.device) as run:
        config = GPT2Config(n_layer=args.layers)
        data, times = tokens(args.tokens, config.vocab_size), {}
        for place in "host", "device":
            os.environ["SAMESTEP_WAITING_SUMS"] = place
            step = ours(Logits(GPT2LMHeadModel(config)), data, args, args.many)
            times[place] = median([milliseconds(step, run.device, 1) for _ in range(args.turns + 1)][1:])
    print(
        f"\nWith {args.many} micro-batches, a step takes {times['host']:.0f} ms with sums in host memory, "
        f"and {times['device']:.0f} ms with SAMESTEP_WAITING_SUMS=device."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--modes", nargs="+", default=["eager", "graph"])
    sizes = {"layers": 12, "tokens": 1024, "micro-batch": 8, "many": 16, "turns": 9, "steps": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("Not run: there is no CUDA device.")
    print("The target is 0.97x the deterministic loop.\n")
    print("| Mode | Contender | Step, ms | samestep's speed, times this |\n| --- | --- | --- | --- |")
    for mode in args.modes:
        race(mode, args)
    waiting_sums(args)


if __name__ == "__main__":
    main()
