"""Accelerate, which resumes from its newest folder."""

import os

import accelerate
import torch
from common import FOLDER, MICRO_BATCHES, SAVE_EVERY, is_done, last_step, loss_of, network, report, samples

import samestep as ss
from samestep.accelerate import Accelerator

accelerate.utils.set_seed(3)
accelerator, model = Accelerator(micro_batches=MICRO_BATCHES, cpu=True), network()
loader = torch.utils.data.DataLoader(samples(), 4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
saved = FOLDER.glob("checkpoints/[0-9]*") if os.environ.get("RESUMES", "yes") else ()
steps = max((int(path.name) for path in saved), default=0)
if steps:
    accelerator.load_state(FOLDER / f"checkpoints/{steps}")
done = steps >= last_step()
while not done:
    for x in loader:
        accelerator.backward(loss_of(model, x))
        optimizer.step()
        optimizer.zero_grad()
        if accelerator.sync_gradients:
            steps += 1
            if steps % SAVE_EVERY == 0:
                accelerator.save_state(FOLDER / f"checkpoints/{steps}")
            if done := is_done(steps):
                break
report(ss.digest(model))
