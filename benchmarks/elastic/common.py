"""What the jobs here share. Each takes a folder, in which it logs its steps and looks for its last one."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

FOLDER = Path(sys.argv[1])
# Of a step, however many processes there are.
SECONDS = float(os.environ.get("STEP_SECONDS", 0))
SAVE_EVERY = int(os.environ.get("SAVE_EVERY", 10))
TIMEOUT = float(os.environ.get("TIMEOUT", 600))
MICRO_BATCHES = 6


def network(width=64):
    return nn.Sequential(nn.Linear(16, width), nn.Dropout(0.1), nn.Tanh(), nn.Linear(width, 16))


def samples():
    return torch.randn(203, 16, generator=torch.Generator().manual_seed(0))


def loss_of(model, x):
    return (model(x + 0.1 * torch.randn_like(x)) - x).square().mean()


def is_done(steps):
    """After a step. The last one is set far enough ahead for every process to see it."""
    time.sleep(SECONDS)
    if os.environ.get("RANK", "0") == "0":
        with (FOLDER / "steps").open("a") as log:
            print(time.time(), steps, os.environ.get("WORLD_SIZE", 1), os.getpid(), file=log)
    return steps >= last_step()


def last_step():
    return int((FOLDER / "last").read_text())


def report(digest):
    (FOLDER / f"digest-{os.getpid()}").write_text(digest)
