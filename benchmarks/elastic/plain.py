"""A loop over `Step`. With a second argument, the model is sharded."""

import sys

import torch
from common import (
    FOLDER,
    MICRO_BATCHES,
    SAVE_EVERY,
    TIMEOUT,
    is_done,
    last_step,
    loss_of,
    network,
    report,
    samples,
)

import samestep as ss

with ss.init(seed=3, device="cpu", timeout=TIMEOUT) as run:
    model = network()
    model = ss.shard(model, blocks=[torch.nn.Linear]) if sys.argv[2:] else model
    step = ss.Step(model, torch.optim.Adam(model.parameters()), loss_of)
    loader = ss.Loader(samples(), batch_size=4 * MICRO_BATCHES, micro_batches=MICRO_BATCHES)
    with ss.Checkpoints(FOLDER / "checkpoints", step, loader, every=SAVE_EVERY) as checkpoints:
        for batch in loader.repeat(steps=last_step()):
            step(batch)
            done = is_done(batch.step + 1)
            checkpoints.maybe_save()
            if done:
                break
    report(ss.digest(model))
