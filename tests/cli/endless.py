"""Trains until the file FOLDER/end names a last step: endless.py FOLDER."""

import os
import sys
import time
from pathlib import Path

import torch

import samestep as ss

folder = Path(sys.argv[1])
with ss.init(seed=1, device="cpu") as run:
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    step = ss.Step(model, torch.optim.Adam(model.parameters()), lambda model, x: model(x).square().mean())
    loader = ss.Loader(torch.randn(50, 4), batch_size=12, micro_batches=4)
    with ss.Checkpoints(folder, step, loader, every=5) as checkpoints:
        end = folder / "end"
        last = int(end.read_text()) if end.exists() else None
        for batch in loader.repeat(steps=last):
            step(batch)
            if checkpoints.maybe_save() and last is None:
                checkpoints.wait()
                (folder / f"rank-{run.rank}-of-{run.world_size}-pid-{os.getpid()}").touch()
                time.sleep(0.1)
    run.print(f"resumed from {checkpoints.resumed_from} on {run.world_size}, digest {ss.digest(model)}")
