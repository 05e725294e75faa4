"""Trains until the file FOLDER/last names a last step, and logs each: worker.py FOLDER."""

import os
import sys
import time
from pathlib import Path

import torch

import samestep as ss


def train(folder, seconds=0.03):
    if os.environ.get("SAMESTEP_HOST") == "broken":
        raise FileNotFoundError("this host lacks the data")
    with ss.init(seed=1, device="cpu") as run:
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
        if (folder / "sharded").exists():
            ss.shard(model, [torch.nn.Linear])
        step = ss.Step(model, torch.optim.Adam(model.parameters()), lambda model, x: model(x).square().mean())
        loader = ss.Loader(torch.randn(50, 4), batch_size=12, micro_batches=3)
        with ss.Checkpoints(folder / "checkpoints", step, loader, resume=False) as checkpoints:
            for batch in loader.repeat():
                step(batch)
                with (folder / "steps").open("a") as log:
                    print(batch.step, run.rank, run.world_size, os.getpid(), file=log)
                time.sleep(seconds)
                if (order := folder / f"at-{batch.step}").exists() and run.rank == run.world_size - 1:
                    exec(order.read_text())
                checkpoints.maybe_save()
                if (folder / "last").exists() and batch.step >= int((folder / "last").read_text()):
                    break
        run.print("digest", digest := ss.digest(model))
        return digest


if __name__ == "__main__":
    train(Path(sys.argv[1]))
