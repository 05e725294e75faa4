"""samestep.lightning and samestep.accelerate, each beside its library's DDP on 2 processes.

The two run one script and take turns, so drift cancels. Each process has one micro-batch, or two with
accumulation. The first steps, in which samestep watches the passes, do not count.
"""

import argparse
import os
import sys
from pathlib import Path
from statistics import median

from contestant import Contestant, turns
from steps import spread

PROCESSES, WARM_UP = 2, 5
OURS, STOCK = "samestep", "stock"


def on_lightning(kind, work, accumulation, loader, after_step):
    import lightning.pytorch as pl
    import torch

    from samestep.lightning import SamestepStrategy
    from works import loss_fn

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = work.build()

        def training_step(self, batch):
            self.log("loss", loss := loss_fn(self.model, batch))
            return loss

        def on_before_optimizer_step(self, optimizer):
            after_step()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4)

    os.environ["TORCHELASTIC_RUN_ID"] = "benchmark"
    stock = pl.strategies.DDPStrategy(gradient_as_bucket_view=True)
    pl.Trainer(
        accelerator="cpu",
        devices=PROCESSES,
        strategy=SamestepStrategy(accumulation * PROCESSES) if kind == OURS else stock,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=1.0,
        max_epochs=-1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(), loader)


def on_accelerate(kind, work, accumulation, loader, after_step):
    import accelerate
    import torch

    from samestep.accelerate import Accelerator
    from works import loss_fn

    handlers = [accelerate.DistributedDataParallelKwargs(gradient_as_bucket_view=True)]
    options = {"cpu": True, "gradient_accumulation_steps": accumulation, "kwargs_handlers": handlers}
    if kind == OURS:
        accelerator = Accelerator(micro_batches=accumulation * PROCESSES, **options)
    else:
        accelerator = accelerate.Accelerator(**options)
    model = work.build()
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4), loader)
    while True:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_fn(model, batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                after_step()


LIBRARIES = {"Lightning": on_lightning, "Accelerate": on_accelerate}


def train(kind, task, accumulation, descriptor):
    from itertools import count

    import torch

    from samestep.runtime.heap import Heap
    from works import WORKS

    library, name = task.split()
    work, steps = WORKS[name], count()
    own_turns = turns(descriptor, work.steps_a_turn)
    heap = Heap(holds_gradients=kind == STOCK)  # What a Step does to its own process's allocator.

    def after_step():
        heap.release_holes()
        if not next(steps) % work.steps_a_turn:
            next(own_turns)

    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(work.data(), work.micro_batch, shuffle=True)
    LIBRARIES[library](kind, work, int(accumulation), loader, after_step)


def race(library, work, accumulation, count):
    facts = f"{library} {work}", [None] * PROCESSES, accumulation, str(Path(__file__).resolve())
    with Contestant(STOCK, *facts) as stock, Contestant(OURS, *facts) as ours:
        pairs = [(stock.turn(), ours.turn()) for _ in range(WARM_UP + count)][WARM_UP:]
    times = [f"{1000 * median(turn.seconds for turn in each):.1f}" for each in zip(*pairs, strict=True)]
    speed = spread([theirs.seconds / own.seconds for theirs, own in pairs], 2)
    peaks = [f"{turn.peak_bytes / 2**20:,.0f}" for turn in pairs[-1]]
    print(
        "|",
        " | ".join([library, work, str(accumulation * PROCESSES), *times, speed, *peaks]),
        "|",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=["mlp", "encoder", "resnet18"])
    parser.add_argument("--libraries", nargs="*", default=list(LIBRARIES))
    parser.add_argument("--accumulations", nargs="*", type=int, default=[1, 2])
    parser.add_argument("--turns", type=int, default=21)
    args = parser.parse_args()
    print("| Library | Model | M | Stock, ms | samestep, ms | Ratio | Stock, peak MiB | samestep, peak MiB |")
    print("| --- " * 8 + "|")
    for library in args.libraries:
        for work in args.works:
            for accumulation in args.accumulations:
                race(library, work, accumulation, args.turns)


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:2] in ([OURS], [STOCK]) else main()
