"""A training script with a fault of your choice: planted.py FAULT [FOLDER]."""

import itertools
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import nn

import samestep as ss

fault, folder = [*sys.argv[1:], None][:2]
STEPS = 8
# The sample that the faults "spike" and "nan" spoil.
SPOILED = 13


class Data:
    def __init__(self):
        self.calls = 0
        self.words = list({f"word {number}" for number in range(48 * (fault == "set order"))})

    def __len__(self):
        return 48

    def __getitem__(self, index):
        sample = torch.linspace(0, index, 4).sin() + torch.rand(4)
        if fault == "unseeded":
            sample += np.random.default_rng().random()
        if fault == "counts calls":
            self.calls += 1
            sample += self.calls
        if fault == "set order":
            sample += int(self.words[index].split()[1])
        if index == SPOILED:
            sample *= {"spike": 1000, "nan": torch.nan}.get(fault, 1)
        return {"x": sample, "name": f"sample {index}"}


def loss_fn(model, micro_batch):
    loss = model(micro_batch["x"]).square().mean()
    return loss * {"rank": 1 + run.rank, "counter": 1 + counter}.get(fault, 1)


def across_parameters(optimizer, *_):
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
    torch._foreach_div_(gradients, sum(gradient.norm() for gradient in gradients))


# The run itself would refuse two of the faults, and leave `verify` nothing to find.
with ss.init(seed=1, device="cpu", strict=fault not in ("unseeded", "counts calls")) as run:
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(
        model.parameters(), lr=0.01 * (run.world_size if fault == "lr" else 1), momentum=0.9
    )
    if fault == "hook":
        model[0].bias.register_hook(lambda gradient: gradient * (1 + run.rank))
    if fault == "optimizer":
        optimizer.register_step_pre_hook(across_parameters)
    spread = ss.BatchLoss(
        lambda model, micro_batch: model(micro_batch["x"]), lambda _, outputs: outputs.std()
    )
    step = ss.Step(
        model, optimizer, {"own loop": None, "batch loss": spread}.get(fault, loss_fn), shard_optimizer=True
    )
    loader = ss.Loader(Data(), batch_size=12, micro_batches=2 if fault == "two parts" else 4)
    batches = itertools.islice(loader.repeat(), 5) if fault == "islice" else loader.repeat(steps=STEPS)
    try:
        with (
            ss.Checkpoints(folder, step, loader, every=3, keep=2) if folder else nullcontext() as checkpoints
        ):
            for counter, batch in enumerate(batches):
                if fault == "crash" and run.rank == 1:
                    raise KeyError("[bold]planted\x1b[31m")
                if fault == "own loop":
                    for micro_batch in step.micro_batches(batch):
                        step.backward(loss_fn(model, micro_batch))
                    step.update()
                else:
                    step(batch)
                if fault == "own schedule":
                    optimizer.param_groups[0]["lr"] = 0.01 / (2 + counter)
                if checkpoints and fault != "never saves":
                    checkpoints.maybe_save()
    finally:
        if folder and run.is_main and fault != "islice":
            Path(folder).mkdir(exist_ok=True)
            Path(folder, "final").write_text(ss.digest(model))
