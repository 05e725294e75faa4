"""Loops as people write them for Accelerate. Each runs on the stock Accelerator too."""

import math
import os
from types import SimpleNamespace

import accelerate
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import set_seed
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import samestep as ss
from samestep.accelerate import Accelerator


def start(*, stock=False, micro_batches=None, seed=3, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    set_seed(seed)
    if stock:
        return accelerate.Accelerator(cpu=True, **options)
    return Accelerator(micro_batches=micro_batches, **options)


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(count, 5, generator=generator), torch.arange(count))


def network(*, random):
    extras = [nn.BatchNorm1d(8), nn.Dropout(0.2)] if random else []
    return nn.Sequential(nn.Linear(5, 8), *extras, nn.Tanh(), nn.Linear(8, 5))


def weights(*models):
    return [p.detach().flatten().tolist() for model in models for p in model.parameters()]


def distance(first, second):
    return max(abs(a - b) for x, y in zip(first, second, strict=True) for a, b in zip(x, y, strict=True))


class Average:
    def __init__(self, model):
        self.values = [p.detach().clone() for p in model.parameters()]

    def update(self, model):
        for value, parameter in zip(self.values, model.parameters(), strict=True):
            value.lerp_(parameter.detach(), 0.1)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def usual_loop(
    folder=None,
    resume=None,
    *,
    accumulation=2,
    random=True,
    count=78,
    size=4,
    skipping="method",
    schedule="scaled",
    workers=0,
    saves_on_main=True,
    accumulates=True,
    **options,
):
    """A diffusion script's, with a language model's evaluation. 78 samples leave a short last step."""
    accelerator = start(gradient_accumulation_steps=accumulation, **options)
    model = network(random=random)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003 * accumulation * accelerator.num_processes)
    loader = DataLoader(samples(count), size, shuffle=random, num_workers=workers)
    held_out = DataLoader(samples(11, 1), 3)
    warmup, total = 2 * accelerator.num_processes, 40 * accelerator.num_processes
    if schedule == "unscaled":
        warmup, total = 4, 3 * len(loader)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / warmup, 1 - n / total))
    model, optimizer, loader, held_out, scheduler = accelerator.prepare(
        model, optimizer, loader, held_out, scheduler
    )
    accelerator.register_for_checkpointing(average := Average(model))
    per_epoch = math.ceil(len(loader) / accumulation)
    seen = SimpleNamespace(per_epoch=per_epoch, losses={}, rates={}, norms={}, held_out={}, turns=[])
    step = 0
    if resume:
        accelerator.load_state(os.path.join(folder, f"checkpoint-{resume}"))
        step = resume
    first_epoch, skipped = divmod(step * accumulation, len(loader))
    for epoch in range(first_epoch, 3):
        model.train()
        train_loss, turns, batches = 0.0, 0, loader
        if epoch == first_epoch and skipping in ("method", "function"):
            skip = accelerator.skip_first_batches if skipping == "method" else accelerate.skip_first_batches
            batches = skip(loader, skipped)
        for number, (clean, _) in enumerate(batches):
            if skipping == "continue" and epoch == first_epoch and number < skipped:
                continue
            turns += 1
            noise = torch.randn_like(clean) if random else clean.flip(1)
            with accelerator.accumulate(model) if accumulates else accelerator.autocast():
                loss = functional.mse_loss(model(clean + noise), noise)
                train_loss += accelerator.gather(loss.repeat(size)).mean().item() / accumulation
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                average.update(model)
                step += 1
                seen.losses[step], seen.rates[step], seen.norms[step] = (
                    train_loss,
                    scheduler.get_last_lr()[0],
                    float(norm),
                )
                train_loss = 0.0
                if folder and not resume and (accelerator.is_main_process or not saves_on_main):
                    accelerator.save_state(os.path.join(folder, f"checkpoint-{step}"))
        seen.turns.append(turns / len(loader))
        model.eval()
        losses, indices = [], []
        for clean, index in held_out:
            with torch.no_grad():
                loss = functional.mse_loss(model(clean), clean)
            losses.append(accelerator.gather_for_metrics(loss.repeat(3)))
            indices += accelerator.gather_for_metrics(index).tolist()
        seen.held_out[epoch] = torch.cat(losses).mean().item(), indices
    accelerator.wait_for_everyone()
    model = accelerator.unwrap_model(model)
    seen.weights, seen.digest = weights(model), (ss.digest(model), [each.tolist() for each in average.values])
    return seen
