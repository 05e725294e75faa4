"""Trains a small diffusion model on handwritten digits, and draws new ones from its averaged weights.

It shows `EMAHook`, and a loss that draws its own noise.

pip install diffusers scikit-learn
samestep verify examples/diffusion.py
samestep launch -n 2 examples/diffusion.py
"""

import argparse
import os

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.utils import make_image_grid
from sklearn.datasets import load_digits
from torch.nn.functional import mse_loss

import samestep as ss

NOISE = DDPMScheduler(beta_schedule="squaredcos_cap_v2")


def load(channels):
    images = torch.tensor(load_digits().images, dtype=torch.float32) / 8 - 1
    images = images.unsqueeze(1).repeat(1, channels, 1, 1)
    return images[128:], images[:128]


def build_model():
    return UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        block_out_channels=(32, 64),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )


def loss_fn(model, images):
    """Ordinary random code: samestep keys the generators by step and micro-batch."""
    noise = torch.randn_like(images)
    times = torch.randint(len(NOISE), (len(images),), device=images.device)
    return mse_loss(model(NOISE.add_noise(images, noise, times), times).sample, noise)


def main():
    parser = argparse.ArgumentParser(description="Train a diffusion model on scikit-learn's digits.")
    parser.add_argument("--model", help="Fine-tune this, such as google/ddpm-cifar10-32, not a new network.")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--out", default="runs/diffusion")
    args = parser.parse_args()

    with ss.init(seed=42) as run:
        model = (
            UNet2DModel.from_pretrained(args.model, sample_size=8).train() if args.model else build_model()
        )
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4 if args.model else 2e-3, fused=True)
        loader, held_out = (
            ss.Loader(part, batch_size=64, micro_batches=4) for part in load(model.config.in_channels)
        )
        ema = ss.hooks.EMAHook(0.99, warmup=True)
        trainer = ss.Trainer(
            ss.Step(model, optimizer, loss_fn, clip_norm=1.0),
            loader,
            val_loader=held_out,
            hooks=[ema, ss.hooks.EvaluationHook(4), ss.hooks.CheckpointHook(args.out, 4)],
        )
        trainer.fit(steps=args.steps)
        run.print(f"held-out loss {trainer.evaluate()['loss']:.4f}")
        run.print(f"digest {ss.digest(model)}")
        with ema.applied():
            run.print(f"digest of the average {ss.digest(model)}")
            if run.is_main:
                images = DDPMPipeline(model.eval(), NOISE)(batch_size=32, num_inference_steps=50).images
                os.makedirs(args.out, exist_ok=True)
                make_image_grid(images, rows=4, cols=8, resize=64).save(f"{args.out}/samples.png")


if __name__ == "__main__":
    main()
