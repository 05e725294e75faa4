"""Draws the README's picture: how far the weights part from those of the one-process run.

The DDP script is a careful one: one seed, the same global batches at every size, the same micro-batches
accumulated under `no_sync`, and a checkpoint that has the optimizer, the data position and the generator.
"""

import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import samestep as ss
from works import loss_fn

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from support.processes import run_on  # noqa: E402

STEPS, CUT, BATCH, MICRO_BATCHES = 600, 200, 64, 4
# Each run is a list of (processes, last step).
RUNS = {
    "2 processes": [(2, STEPS)],
    "4 processes": [(4, STEPS)],
    f"1 process, resumed on 2 at step {CUT}": [(1, CUT), (2, STEPS)],
}


def build(dropout):
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.data / 16).float(), torch.tensor(digits.target))
    layers = (
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )
    model = nn.Sequential(*layers)
    return data, model, torch.optim.AdamW(model.parameters(), lr=1e-2)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def with_samestep(dropout, steps, folder):
    with ss.init(seed=0, device="cpu"):
        data, model, optimizer = build(dropout)
        loader = ss.Loader(data, batch_size=BATCH, micro_batches=MICRO_BATCHES, drop_last=True)
        step = ss.Step(model, optimizer, loss_fn)
        with ss.Checkpoints(folder, step, loader, every=CUT):
            return [step(batch) and weights(model) for batch in loader.repeat(steps=steps)]


def with_ddp(dropout, steps, folder):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data, model, optimizer = build(dropout)
    path, first, history = Path(folder, "last.pt"), 0, []
    if path.exists():
        first, *states = torch.load(path, weights_only=True)
        model.load_state_dict(states[0]), optimizer.load_state_dict(states[1]), torch.set_rng_state(states[2])
    wrapped = DistributedDataParallel(model)
    plan = ss.Plan(len(data), batch_size=BATCH, micro_batches=MICRO_BATCHES, drop_last=True)
    for step in range(first, steps):
        own = plan.indices(step)[dist.get_rank() :: dist.get_world_size()]
        for rows in own:
            with nullcontext() if rows is own[-1] else wrapped.no_sync():
                (loss_fn(wrapped, data[rows]) / len(own)).backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(weights(model))
    if dist.get_rank() == 0:
        torch.save([steps, model.state_dict(), optimizer.state_dict(), torch.get_rng_state()], path)
    dist.destroy_process_group()
    return history


def follow(train, dropout, legs):
    with tempfile.TemporaryDirectory() as folder:
        return np.concatenate([run_on(size, train, dropout, steps, folder)[0] for size, steps in legs])


def draw(panel, dropout):
    libraries = {
        "DDP": (with_ddp, "#d1495b #edae49 #8d5a97"),
        "samestep": (with_samestep, "#9fd3d6 #30a2ab #003d5b"),
    }
    for library, (train, colours) in libraries.items():
        alone = follow(train, dropout, [(1, STEPS)])
        for number, (name, legs) in enumerate(RUNS.items()):
            distance = np.abs(follow(train, dropout, legs) - alone).max(axis=1)
            print(f"dropout {dropout}, {library}, {name}: at most {distance.max():.3g}")
            width = 1.5 if library == "DDP" else 7 - 2.7 * number  # Lines that coincide stay visible.
            panel.plot(distance, color=colours.split()[number], linewidth=width, label=f"{library}, {name}")
    panel.set_yscale("symlog", linthresh=1e-8)
    panel.set(xlabel="step", ylim=(-5e-9, 10), yticks=[0, 1e-8, 1e-6, 1e-4, 1e-2, 1])
    panel.set_title("With dropout" if dropout else "No randomness: rounding alone")
    panel.spines[["top", "right"]].set_visible(False)


def main():
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    figure, panels = plt.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
    for panel, dropout in zip(panels, (0.0, 0.1), strict=True):
        draw(panel, dropout)
    panels[0].set_ylabel("largest difference in a weight\nfrom the one-process run")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(ROOT / "docs/drift.png", dpi=130)


if __name__ == "__main__":
    main()
