"""Learns to take the noise off handwritten digits, in a loop for Accelerate. Only the import is samestep's.

pip install accelerate scikit-learn
accelerate launch examples/accelerate_denoiser.py
samestep launch -n 2 examples/accelerate_denoiser.py
samestep verify examples/accelerate_denoiser.py
"""

import argparse
import math
from pathlib import Path

import torch
from accelerate.utils import set_seed
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import samestep as ss
from samestep.accelerate import Accelerator


def train(folder, epochs=4, resumes=True):
    accelerator = Accelerator(micro_batches=4, project_dir=folder)
    set_seed(0)
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5 * accelerator.num_processes)
    loaders = DataLoader(images[200:], batch_size=16, shuffle=True), DataLoader(images[:200], batch_size=64)
    model, optimizer, schedule, loader, held_out = accelerator.prepare(model, optimizer, schedule, *loaders)

    saved = [int(path.name.removeprefix("step-")) for path in Path(folder).glob("step-*")] if resumes else []
    if step := max(saved, default=0):
        accelerator.load_state(f"{folder}/step-{step}")
    steps_per_epoch = math.ceil(len(loader) / accelerator.gradient_accumulation_steps)
    for _ in range(step // steps_per_epoch, epochs):
        model.train()
        for clean in loader:
            with accelerator.accumulate(model):
                accelerator.backward(mse_loss(model(clean + 0.3 * torch.randn_like(clean)), clean))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and (step := step + 1) % 30 == 0 and accelerator.is_main_process:
                accelerator.save_state(f"{folder}/step-{step}")

    model.eval()
    errors = []
    for clean in held_out:
        with torch.no_grad():
            error = (model(clean + 0.3 * torch.randn_like(clean)) - clean).square().mean(1)
        errors.append(accelerator.gather_for_metrics(error))
    accelerator.print(f"error {torch.cat(errors).mean():.4f}, weights {ss.digest(model)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--folder", default="runs/accelerate")
    parser.add_argument("--afresh", action="store_true", help="take no checkpoint from the folder")
    args = parser.parse_args()
    train(args.folder, args.epochs, not args.afresh)
