"""Time and memory at ten times the parameters and tensors, and over 100,000 steps, on 2 processes.

samestep launch -n 2 benchmarks/growth.py
"""

import gc
import tempfile
import time
from statistics import median

import psutil
import torch
from torch import nn

import samestep as ss
from contenders import adamw
from works import loss_fn, mlp, vectors

PROCESS = psutil.Process()


def resident_mib():
    gc.collect()
    return PROCESS.memory_info().rss / 2**20


def measure(tensors, size):
    """Seconds to set up, seconds a step and MiB. The loss is trivial, so that the step's own work shows."""
    start, started = resident_mib(), time.perf_counter()
    model = nn.ParameterList(torch.zeros(size) for _ in range(tensors))
    step = ss.Step(model, adamw(model), lambda m, x: torch.stack([p.sum() for p in m]).sum() * x.mean())
    times = []
    for batch in ss.Loader(torch.rand(40), batch_size=4, micro_batches=4):
        step(batch)
        times.append(time.perf_counter() - started)
        started = time.perf_counter()
    return times[0], median(times[1:]), resident_mib() - start, step


def compare(run, title, small, large):
    # The first is kept alive, so that the second cannot reuse its memory.
    (*before, _kept), (*after, _) = measure(*small), measure(*large)
    run.print(f"| {title} |", *(f"{b / a:.1f}x |" for a, b in zip(before, after, strict=True)))


def long_run(run, folder, steps=100_000):
    model = mlp()
    step, loader = ss.Step(model, adamw(model), loss_fn), ss.Loader(vectors(), batch_size=64, micro_batches=4)
    with ss.Checkpoints(folder, step, loader, every=1000) as checkpoints:
        for end in (steps // 10, steps):
            first, started = loader.step, time.perf_counter()
            for batch in loader.repeat(steps=end):
                step(batch)
                checkpoints.maybe_save()
            each = 1000 * (time.perf_counter() - started) / (end - first)
            checkpoints.wait()
            memory, objects = resident_mib(), len(gc.get_objects())
            run.print(f"| {end:,} | {each:.2f} | {memory:.1f} | {objects:,} | {PROCESS.num_fds()} |")


def main():
    with ss.init(device="cpu") as run, tempfile.TemporaryDirectory() as folder:
        run.print("| After steps | Step, ms | Resident MiB | Python objects | Open files |")
        run.print("| --- | --- | --- | --- | --- |")
        long_run(run, run.broadcast(folder))
        run.print("\n| Ten times the | Set-up | Step | Memory |\n| --- | --- | --- | --- |")
        compare(run, "tensors, 1,000 to 10,000", (1000, 256), (10_000, 256))
        compare(run, "parameters, 10M to 100M", (20, 500_000), (20, 5_000_000))


if __name__ == "__main__":
    main()
