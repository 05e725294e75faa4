"""The share of time that checkpoints in memory take, on two launchers that meet on loopback.

python benchmarks/elastic/overhead.py

It is the time in `maybe_save`, and all CPU time that the process's other threads and its launcher take beyond
what they take without them, as if no core were spare. Steps vary by more than that.
"""

import os
import subprocess
import sys
import tempfile
import time

import psutil
import torch
from torch import nn

import samestep as ss
from samestep.checkpoint.memory.keeper import Keeper

WIDTHS, STEPS = (256, 1024), 120


def beside_the_loop():
    """CPU seconds of this process's other threads, and of its launcher."""
    return time.process_time() - time.thread_time() + sum(psutil.Process().parent().cpu_times()[:2])


def measure(run, folder, width):
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(width, width), nn.GELU())))
    step = ss.Step(model, torch.optim.AdamW(model.parameters()), lambda model, x: model(x).square().mean())
    loader = ss.Loader(torch.randn(2**19 // width, 16, width), batch_size=2**16 // width, micro_batches=2)
    batches, turns, kept = loader.repeat(), [], []
    Keeper.keep = lambda *arguments: (kept.append(0), KEEP(*arguments))
    with ss.Checkpoints(f"{folder}/{width}", step, loader) as checkpoints:
        for keeps, steps in [(True, 20), (True, STEPS), (False, 10), (False, STEPS // 2)]:
            kept.clear()
            started, taken = time.perf_counter(), -beside_the_loop()
            for _ in range(steps):
                step(next(batches))
                run.barrier()
                called = time.perf_counter()
                keeps and checkpoints.maybe_save()
                taken += time.perf_counter() - called
            turns.append(
                ((taken + beside_the_loop()) / steps, (time.perf_counter() - started) / steps, len(kept))
            )
    (with_them, seconds, count), without = turns[1], turns[3][0]
    size, share = sum(p.numel() for p in model.parameters()), max(run.gather((with_them - without) / seconds))
    return (
        f"{size / 1e6:.1f}M parameters, steps of {1000 * seconds:.0f} ms: {share:.1%}, with one every "
        f"{STEPS * seconds / count:.1f} s"
    )


KEEP = Keeper.keep
if sys.argv[1:]:
    with ss.init(device="cpu") as run:
        for width in WIDTHS:
            run.print(measure(run, sys.argv[1], width))
else:
    with tempfile.TemporaryDirectory() as folder:
        meeting = ["--nnodes=2", f"--rdzv-endpoint={folder}", "--rdzv-id=job", "--local-addr=127.0.0.1"]
        command = [sys.executable, "-m", "samestep", "launch", *meeting, __file__, folder]
        hosts = [subprocess.Popen(command, env=os.environ | {"SAMESTEP_HOST": name}) for name in "ab"]
        sys.exit(max(host.wait() for host in hosts))
