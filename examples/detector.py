"""A small torchvision Faster R-CNN that finds coloured boxes in made-up images of unequal sizes.

pip install torchvision
samestep verify examples/detector.py
samestep launch -n 2 examples/detector.py
"""

import argparse

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign, box_iou

import samestep as ss

CLASSES = 4  # The background, and three colours.


def make_sample():
    image = 0.2 * torch.rand(3, int(torch.randint(48, 65, ())), 64)
    labels = torch.randint(1, CLASSES, (int(torch.randint(1, 3, ())),))
    corners = torch.randint(24, (len(labels), 2))
    boxes = torch.cat([corners, corners + torch.randint(12, 24, corners.shape)], 1)
    for (left, top, right, bottom), label in zip(boxes, labels, strict=True):
        image[label - 1, top:bottom, left:right] = 1
    return image, {"boxes": boxes.float(), "labels": labels}


def collate(samples):
    """A list of images and a list of targets. The loader moves both to the device."""
    images, targets = zip(*samples, strict=True)
    return list(images), list(targets)


def build_model():
    """Any of `torchvision.models.detection` can stand here."""
    backbone = nn.Sequential(*(Conv2dNormActivation(n, 32, stride=2) for n in (3, 32, 32)))
    backbone.out_channels = 32
    return FasterRCNN(
        backbone,
        min_size=(56, 64),
        max_size=96,
        rpn_anchor_generator=AnchorGenerator(((16, 24),), ((0.5, 1.0, 2.0),)),
        rpn_batch_size_per_image=32,
        box_batch_size_per_image=32,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=TwoMLPHead(32 * 9, 64),
        box_predictor=FastRCNNPredictor(64, CLASSES),
    )


def build():
    model = build_model()
    loader = ss.Loader([make_sample() for _ in range(128)], batch_size=8, micro_batches=4, collate_fn=collate)
    return model, loader, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def loss_fn(model, micro_batch):
    losses = model(*micro_batch)
    return sum(losses.values()), losses  # result.metrics has each term.


def detect(model, micro_batch):
    return model(micro_batch[0])  # A list, with one dict for each image.


def is_hit(found, target):
    """Whether the most confident detection matches an object."""
    overlaps = box_iou(found["boxes"][:1], target["boxes"]) > 0.5
    return bool((overlaps & (found["labels"][:1, None] == target["labels"])).any())


def main():
    parser = argparse.ArgumentParser(description="Train a small Faster R-CNN on made-up images.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", default="runs/detector")
    args = parser.parse_args()

    with ss.init(seed=42) as run:
        model, loader, optimizer = build()
        held_out = [make_sample() for _ in range(32)]
        step = ss.Step(model, optimizer, loss_fn)
        with ss.Checkpoints(args.out, step, loader, every=50) as checkpoints:
            for batch in loader.repeat(steps=args.steps):
                result = step(batch)
                if batch.step % 50 == 0:
                    run.print(f"step {batch.step}", *(f"{k} {v:.3f}" for k, v in result.metrics.items()))
                checkpoints.maybe_save()

        # Every process gets all detections, in the dataset's order, as a COCO evaluator needs them.
        found = ss.predict(
            model, ss.Loader(held_out, batch_size=8, micro_batches=4, collate_fn=collate), detect
        )
        hits = [is_hit(each, target) for each, (_, target) in zip(found, held_out, strict=True)]
        run.print(f"hit rate {sum(hits) / len(hits):.4f}")
        run.print(f"digest {ss.digest(model)}")


if __name__ == "__main__":
    main()
