"""timm's recipe: its model, augmentation, mixup, optimizer, schedule and EMA, on made-up images.

pip install timm
samestep verify examples/timm_classifier.py
samestep launch -n 2 examples/timm_classifier.py
"""

import argparse

import timm
import torch
from PIL import Image, ImageDraw
from timm.data import Mixup, create_transform
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import ModelEmaV3

import samestep as ss

SHAPES, PIXELS = ("ellipse", "rectangle", "line"), 32
mixup = Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, prob=0.5, num_classes=len(SHAPES))
criterion = SoftTargetCrossEntropy()


class Shapes:
    """Stands in for an `ImageFolder`."""

    def __init__(self, count, *, training):
        self.boxes = (torch.randint(10, (count, 4)) + torch.tensor([0, 0, 22, 22])).tolist()
        self.transform = create_transform(
            PIXELS, is_training=training, scale=(0.7, 1.0), auto_augment="rand-m5", re_prob=0.1
        )

    def __len__(self):
        return len(self.boxes)

    def __getitem__(self, index):
        image, label = Image.new("RGB", (PIXELS, PIXELS)), index % len(SHAPES)
        getattr(ImageDraw.Draw(image), SHAPES[label])(self.boxes[index], fill="white")
        return self.transform(image), label


def build(epochs):
    model = timm.create_model("test_resnet", num_classes=len(SHAPES), drop_path_rate=0.1)
    # Mixup pairs the samples of a micro-batch, so it needs an even number in each: hence drop_last.
    loader = ss.Loader(Shapes(256, training=True), batch_size=32, micro_batches=4, drop_last=True)
    optimizer = create_optimizer_v2(model, "adamw", lr=3e-3, weight_decay=0.05)
    scheduler, _ = create_scheduler_v2(
        optimizer, num_epochs=epochs, warmup_epochs=1, step_on_epochs=False, updates_per_epoch=len(loader)
    )
    return model, loader, optimizer, scheduler


def loss_fn(model, micro_batch):
    images, targets = mixup(*micro_batch)
    return criterion(model(images), targets)


def score(model, micro_batch):
    images, labels = micro_batch
    return {"accuracy": (model(images).argmax(1) == labels).float().mean()}


def main():
    parser = argparse.ArgumentParser(description="Train a small timm model to tell shapes apart.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--out", default="runs/timm")
    args = parser.parse_args()

    with ss.init(seed=42) as run:
        model, loader, optimizer, scheduler = build(args.epochs)
        held_out = ss.Loader(Shapes(96, training=False), batch_size=48, micro_batches=4)
        step = ss.Step(model, optimizer, loss_fn, scheduler=scheduler)  # It calls timm's step_update.
        ema = ModelEmaV3(model, decay=0.9)
        with ss.Checkpoints(args.out, step, loader, ema, every=50) as checkpoints:
            for batch in loader.repeat(epochs=args.epochs):
                step(batch)
                ema.update(model, step=step.updates)
                checkpoints.maybe_save()
        run.print(f"accuracy {ss.evaluate(ema.module, held_out, score)['accuracy']:.4f}")
        run.print(f"digest {ss.digest(model)}")
        run.print(f"digest of the average {ss.digest(ema.module)}")


if __name__ == "__main__":
    main()
