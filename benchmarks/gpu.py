"""Races a plain loop in bf16 on one GPU, with and without deterministic kernels: `make bench-gpu`.

Each workload has a process of its own, so that one which fails or runs out of time loses no other's figures.
"""

import argparse
import subprocess
import sys
import time
from functools import partial
from itertools import repeat
from pathlib import Path
from statistics import median

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import samestep as ss
from contenders import LEARNING_RATE
from gpu_works import WORKS
from steps import spread

OURS, DETERMINISTIC, FREE = "samestep", "plain", "plain, any kernels"
TURNS, STEPS = 9, 3
HEAD = """# One {device}, PyTorch {torch}

The first two ratios are samestep's over a plain loop with the same deterministic kernels. Their targets are
0.98 and 1.05. The third is the plain loop's speed with those kernels over its speed with any.

| Workload | Step, ms | Speed | Peak memory | Deterministic kernels | Peak MiB: samestep, plain |
| --- | --- | --- | --- | --- | --- |
"""


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE, fused=True)


def ours(work, model, data, device):
    size = work.rows * work.micro_batches
    loader = ss.Loader(data, batch_size=size, micro_batches=work.micro_batches, num_workers=work.workers)
    step, batches = ss.Step(model, adamw(model), work.loss_fn, precision="bf16"), loader.repeat()
    return lambda: step(next(batches))


def plain(work, model, data, device):
    """It reads a micro-batch with one indexing operation, as samestep does."""
    optimizer = adamw(model)
    rows = BatchSampler(RandomSampler(data, num_samples=10**9, replacement=True), work.rows, drop_last=True)
    loader = iter(
        DataLoader(data, None, sampler=rows, num_workers=work.workers, pin_memory=device.type == "cuda")
    )
    loss_fn = torch.compile(work.loss_fn) if work.mode == "graph" else work.loss_fn

    def step():
        for _ in range(work.micro_batches):
            micro_batch = [tensor.to(device, non_blocking=True) for tensor in next(loader)]
            with torch.autocast(device.type, torch.bfloat16):
                loss = loss_fn(model, micro_batch)
            (loss / work.micro_batches).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def milliseconds(name, step, device, steps):
    torch.use_deterministic_algorithms(name != FREE)
    torch.backends.cudnn.benchmark = False  # Its choice is cached for all contenders.
    wait = torch.get_device_module(device).synchronize
    wait()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    return 1000 * (time.perf_counter() - started) / steps


def warmed_up(name, work, data, device):
    """Its step, and the most memory that it holds in one. The other contenders' does not count."""
    on_gpu = device.type == "cuda"
    before = torch.cuda.memory_allocated() if on_gpu else 0
    step = (ours if name == OURS else plain)(work, work.build().to(device).train(), data, device)
    milliseconds(name, step, device, 4)  # samestep checks its first steps, and then places its sums.
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    milliseconds(name, step, device, 1)
    return step, (torch.cuda.max_memory_allocated() - before) / 2**20 if on_gpu else float("nan")


def race(title, device, report):
    work = WORKS[title](small=device == "cpu")
    with ss.init(device=device, mode=work.mode) as run:
        probe = torch.nn.Linear(8, 8).to(run.device)  # cuBLAS takes its workspaces, which are no contender's.
        probe(probe.weight).sum().backward()
        data, steps, peaks = work.data(), {}, {}
        for name in OURS, DETERMINISTIC, FREE:
            steps[name], peaks[name] = warmed_up(name, work, data, run.device)
        timed, times = partial(milliseconds, device=run.device), {name: [] for name in steps}
        for count in repeat(STEPS if work.micro_batches < 16 else 1, TURNS):
            for name, step in steps.items():
                times[name].append(timed(name, step, steps=count))
        speed, kernels = (
            spread([theirs / own for own, theirs in zip(times[one], times[other], strict=True)], 3)
            for one, other in ((OURS, DETERMINISTIC), (DETERMINISTIC, FREE))
        )
        memory = f"{peaks[OURS] / peaks[DETERMINISTIC]:.3f}"
        both = f"{peaks[OURS]:.0f}, {peaks[DETERMINISTIC]:.0f}"
        add_row(report, title, f"{median(times[OURS]):.1f}", speed, memory, kernels, both)
        for name in (OURS, DETERMINISTIC) if work.micro_batches < 16 else ():
            with torch.profiler.profile() as profile:
                timed(name, steps[name], steps=1)
            with (report / "profiles.txt").open("a") as file:
                for column in "self_device_time_total", "self_cpu_time_total":
                    table = profile.key_averages().table(sort_by=column, row_limit=15)
                    print(f"{title}: {name}, by {column}\n{table}", file=file)


def add_row(report, *cells):
    with (report / "benchmark.md").open("a") as file:
        print("|", " | ".join(cells), "|", file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, with tiny models"
    )
    parser.add_argument("--report", type=Path, default=Path("reports"))
    parser.add_argument("--seconds", type=float, default=540, help="for all workloads")
    parser.add_argument("--work", choices=WORKS, help="only this one, in this process")
    args = parser.parse_args()
    args.report.mkdir(parents=True, exist_ok=True)
    if args.work:
        return race(args.work, args.device, args.report)
    deadline, failed = time.monotonic() + args.seconds, False
    device = (
        torch.cuda.get_device_name() if args.device == "cuda" else "CPU, as a rehearsal that measures nothing"
    )
    (args.report / "benchmark.md").write_text(HEAD.format(device=device, torch=torch.__version__))
    (args.report / "profiles.txt").write_text("")
    for later, title in reversed(list(enumerate(reversed(WORKS)))):
        command = [
            sys.executable,
            __file__,
            "--work",
            title,
            "--device",
            args.device,
            "--report",
            args.report,
        ]
        seconds = max((deadline - time.monotonic()) / (2 if later else 1), 1)
        try:
            subprocess.run(command, timeout=seconds, check=True)
        except subprocess.SubprocessError as error:
            failed = True
            add_row(args.report, title, f"{type(error).__name__}: see bench.log", *[""] * 4)
    print((args.report / "benchmark.md").read_text())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
