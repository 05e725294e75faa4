"""Time and memory over 100,000 steps, and at ten times the parameters and tensors, on 2 processes.

python benchmarks/growth.py
"""

import gc
import json
import subprocess
import sys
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


def sum_of_weights(model, inputs):
    """Trivial, so that the step's own work shows."""
    return torch.stack([weights.sum() for weights in model]).sum() * inputs.mean()


def seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def measure(tensors, size):
    """Seconds to set up, with the first step, and seconds a step, each beside a plain loop's; then MiB."""

    def build():
        model = nn.ParameterList(torch.zeros(size) for _ in range(tensors))
        return model, adamw(model)

    def plain_step(batch):
        for inputs in batch:
            sum_of_weights(model, inputs).backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second, *batches = ss.Loader(torch.rand(48), batch_size=4, micro_batches=4)
    before, started = resident_mib(), time.perf_counter()
    step = ss.Step(*build(), sum_of_weights)
    step(first)
    set_up = time.perf_counter() - started
    step(second)
    memory = resident_mib() - before
    started = time.perf_counter()
    model, optimizer = build()
    plain_step(first)
    plain_set_up = time.perf_counter() - started
    turns = [(seconds(step, batch), seconds(plain_step, batch)) for batch in batches]
    return set_up, plain_set_up, *map(median, zip(*turns, strict=True)), memory


def launch(*arguments, **options):
    """In fresh processes, so that no measurement reuses the memory of another."""
    command = [sys.executable, "-m", "samestep", "launch", "-n", "2", __file__, *map(str, arguments)]
    return subprocess.run(command, check=True, **options).stdout


def compare(title, small, large):
    def measured(shape):
        return json.loads(launch("measure", *shape, capture_output=True))

    growth = [
        [after / before for before, after in zip(measured(small), measured(large), strict=True)]
        for _ in range(3)
    ]
    print(f"| {title} |", *(f"{median(each):.1f}x |" for each in zip(*growth, strict=True)), flush=True)


def long_run(run, folder, steps=100_000):
    run.print("| After steps | Step, ms | Resident MiB | Python objects | Open files |")
    run.print("| --- | --- | --- | --- | --- |")
    model = mlp()
    step, loader = ss.Step(model, adamw(model), loss_fn), ss.Loader(vectors(), batch_size=64, micro_batches=4)
    # Saves this often fill PyTorch's flight recorder in the first half, so the second shows any leak.
    with ss.Checkpoints(folder, step, loader, every=100) as checkpoints:
        for end in range(steps // 5, steps + 1, steps // 5):
            first, started = loader.step, time.perf_counter()
            for batch in loader.repeat(steps=end):
                step(batch)
                checkpoints.maybe_save()
            each = 1000 * (time.perf_counter() - started) / (end - first)
            checkpoints.wait()
            memory, objects = resident_mib(), len(gc.get_objects())
            run.print(f"| {end:,} | {each:.2f} | {memory:.1f} | {objects:,} | {PROCESS.num_fds()} |")


def work(task, *shape):
    with ss.init(device="cpu") as run, tempfile.TemporaryDirectory() as folder:
        if task == "long":
            long_run(run, run.broadcast(folder))
        else:
            measure(1, 1)  # Pays for the imports that a first step makes.
            run.print(json.dumps(measure(*map(int, shape))))


def main():
    launch("long")
    print("\n| Ten times the | Set-up | A plain loop's | Step | A plain loop's | Memory |")
    print("| --- | --- | --- | --- | --- | --- |")
    compare("Tensors, 1,000 to 10,000", (1000, 256), (10_000, 256))
    compare("Parameters, 10M to 100M", (20, 500_000), (20, 5_000_000))


if __name__ == "__main__":
    work(*sys.argv[1:]) if sys.argv[1:] else main()
