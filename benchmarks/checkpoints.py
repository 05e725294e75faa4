"""What checkpoints cost: the pause beside torch.save, the time to resume, and a step that does not save.

python benchmarks/checkpoints.py [--gigabytes 1] [--folder FOLDER]
samestep launch -n 2 benchmarks/checkpoints.py
"""

import argparse
import shutil
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import torch
from torch import nn

import samestep as ss
from samestep.runtime.run import context_of

WIDTH = 1024


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def build(layers, width, samples=8):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step = ss.Step(model, optimizer, lambda model, x: model(x).square().mean())
    return step, ss.Loader(torch.randn(samples, width), batch_size=8, micro_batches=4)


def pause(run, folder, gigabytes, rounds):
    """The state is the weights and AdamW's moments. torch.save gets it gathered, and does not sync."""
    step, loader = build(round(gigabytes * 1e9 / (12 * WIDTH**2)), WIDTH)
    batches = loader.repeat()
    plain = folder / "plain.pt"
    ours, theirs, writing = [], [], []
    with ss.Checkpoints(folder / "pause", step, loader, every=4, keep=1) as checkpoints:
        for _ in range(rounds):
            paused = 0.0
            for batch in islice(batches, 4):
                step(batch)
                paused += timed(checkpoints.maybe_save)
            ours.append(paused)
            writing.append(timed(checkpoints.wait))
            state = step.state_dict()
            if run.is_main:
                theirs.append(timed(partial(torch.save, state, plain)))
                size = plain.stat().st_size
                plain.unlink()
    resume = timed(lambda: ss.Checkpoints(folder / "pause", step, loader).close())
    if run.is_main:
        base = median(theirs)
        print(f"{size / 1e9:.2f} GB of state on {run.world_size} process(es), medians of {rounds}")
        print(f"  torch.save              {base:7.3f} s")
        for name, seconds in [("first pause", ours[0]), ("later pauses", median(ours[1:]))]:
            print(f"  {name:<22}  {seconds:7.3f} s  {seconds / base:.2f} of torch.save")
        print(f"  write and sync, behind  {median(writing):7.3f} s")
        print(f"  check and resume        {resume:7.3f} s")


def resuming(run, folder, rounds):
    """From building Checkpoints to the end of the first step."""
    run.print("Resume and take a step, among a million samples")
    step, loader = build(2, 8, samples=10**6)

    def resume(place):
        with ss.Checkpoints(place, step, loader, keep=1):
            step(next(loader.repeat()))
            return time.perf_counter()

    times = {position: [] for position in (10, 10**5, 10**9)}
    for position in times:
        loader.load_state_dict({"step": position})
        ss.Checkpoints(folder / str(position), step, loader).close()
    for _ in range(5 * rounds):
        for position, seconds in times.items():
            started = time.perf_counter()
            seconds.append(resume(folder / str(position)) - started)
    for position, seconds in times.items():
        run.print(f"  at step {position:<14,}  {median(seconds) * 1e3:7.1f} ms")


def idle_cost(run, folder, steps=3000):
    """The record and `maybe_save`, on a small model. Two twins take turns, step by step."""
    (step, loader), (bare_step, bare_loader) = build(3, 100), build(3, 100)
    bare, saved = [], []
    with ss.Checkpoints(folder / "idle", step, loader, every=10**9, minutes=600) as checkpoints:
        for batch, bare_batch in zip(loader.repeat(steps=steps), bare_loader.repeat(), strict=False):
            bare.append(timed(lambda: bare_step(bare_batch)))  # noqa: B023
            saved.append(timed(lambda: (step(batch), checkpoints.maybe_save())))  # noqa: B023
    extra = median(with_it - without for with_it, without in zip(saved, bare, strict=True))
    run.print(
        f"A step that does not save: {median(bare) * 1e6:.0f} us, and {extra * 1e6:.0f} us more with "
        "Checkpoints"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--folder", help="Where to write. The default is the system's temporary folder.")
    args = parser.parse_args()
    with ss.init() as run:
        own = tempfile.mkdtemp(prefix="samestep-bench-", dir=args.folder) if run.is_main else None
        folder = Path(context_of(run).group.gather("folder", own)[0])
        try:
            idle_cost(run, folder)
            resuming(run, folder, args.rounds)
            pause(run, folder, args.gigabytes, max(2, args.rounds))
        finally:
            if run.is_main:
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
