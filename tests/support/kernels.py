"""Operations that PyTorch refuses on a GPU in its deterministic mode, and a kernel whose threads race."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import samestep as ss
from support.workloads import classification_loss, course, points


def pixel_loss(scores, weighted=False, ignored=-100, **options):
    labels = torch.arange(scores[:, 0].numel(), device=scores.device).view(scores[:, 0].shape) % 4
    weight = torch.tensor([0.5, 2, 3]).to(scores) if weighted else None
    return F.cross_entropy(scores, labels.where(labels < 3, ignored), weight, ignore_index=ignored, **options)


LINE, IMAGE, VOLUME = (2, 3, 11), (2, 3, 11, 7), (2, 3, 5, 11, 7)
resize = partial(partial, F.interpolate)
# Each with its input's shape.
MADE_DETERMINISTIC = {
    "cross-entropy": (pixel_loss, IMAGE),
    "weighted cross-entropy": (partial(pixel_loss, weighted=True, ignored=255), IMAGE),
    "summed cross-entropy": (partial(pixel_loss, reduction="sum"), VOLUME),
    "smoothed cross-entropy": (partial(pixel_loss, label_smoothing=0.1), LINE),
    "average pooling, 1-D": (nn.AdaptiveAvgPool1d(4), LINE),
    "average pooling": (nn.AdaptiveAvgPool2d((3, 9)), IMAGE),
    "average pooling, no batch": (nn.AdaptiveAvgPool2d(2), LINE),
    "average pooling, 3-D": (nn.AdaptiveAvgPool3d((2, 4, 7)), VOLUME),
    "max pooling to 1x1": (nn.AdaptiveMaxPool2d(1), IMAGE),
    "max pooling": (nn.AdaptiveMaxPool2d((7, 9)), IMAGE),
    "max pooling, 3-D": (nn.AdaptiveMaxPool3d(3), VOLUME),
    "reflection, 1-D": (nn.ReflectionPad1d((4, -2)), LINE),
    "reflection, 3-D": (nn.ReflectionPad3d((1, 2, 3, 0, 4, 1)), VOLUME),
    "bicubic": (resize(size=(16, 4), mode="bicubic"), IMAGE),
    "bicubic, by a factor": (resize(scale_factor=(1.7, 1.05), mode="bicubic"), IMAGE),
    "bicubic, aligned": (resize(size=(5, 20), mode="bicubic", align_corners=True), IMAGE),
    "bicubic, antialiased": (resize(size=(4, 9), mode="bicubic", antialias=True), IMAGE),
    "bilinear, antialiased": (resize(scale_factor=(0.45, 1.3), mode="bilinear", antialias=True), IMAGE),
}
# PyTorch has a deterministic form of its own.
ALREADY_DETERMINISTIC = {
    "average pooling to 1x1": (nn.AdaptiveAvgPool2d(1), IMAGE),
    "reflection": (nn.ReflectionPad2d(2), IMAGE),
    "bilinear": (resize(scale_factor=2, mode="bilinear"), IMAGE),
    "cross-entropy by pixel": (partial(pixel_loss, reduction="none"), IMAGE),
}


def resizing_has_its_transpose(device):
    """Where a factor leaves a size as it is, the kernels' forms differ. Backward must follow forward."""
    for mode, antialias in ("bicubic", False), ("bicubic", True), ("bilinear", True):
        for factors in (1.1, 1.1), (0.5, 1.1), (1.1, 2):
            inputs = torch.randn(1, 2, 7, 7, dtype=torch.float64, device=device, requires_grad=True)
            output = F.interpolate(inputs, scale_factor=factors, mode=mode, antialias=antialias)
            (gradient,) = torch.autograd.grad(product := (output * torch.randn_like(output)).sum(), inputs)
            torch.testing.assert_close(
                (gradient * inputs).sum(), product, msg=f"{mode} {antialias} {factors}"
            )
    return True


def output_and_gradient(name, device="cpu", dtype=torch.float64, channels_last=False):
    function, shape = (MADE_DETERMINISTIC | ALREADY_DETERMINISTIC)[name]
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    inputs = draw(shape).bfloat16().to(device, dtype)
    if channels_last and inputs.dim() == 4:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    output = function(inputs.requires_grad_())
    (gradient,) = torch.autograd.grad(output, inputs, draw(output.shape).bfloat16().to(output))
    return output.detach().cpu(), gradient.cpu()


class Racing(torch.autograd.Function):
    """Its backward adds in an order of chance: with real atomics on CUDA."""

    @staticmethod
    def forward(_, hidden):
        return hidden.clone()

    @staticmethod
    def backward(_, gradient):
        parts = torch.linspace(0, 1, 2**16, device=gradient.device).sin()
        if not gradient.is_cuda:
            return gradient * np.random.default_rng().permutation(parts.numpy()).cumsum()[-1] / 2**15
        torch.use_deterministic_algorithms(False)  # As a kernel from outside PyTorch ignores it.
        total = parts.new_zeros(1).index_add_(0, torch.zeros_like(parts, dtype=torch.int64), parts)
        torch.use_deterministic_algorithms(True)
        return gradient * total / 2**15


class Experts(nn.Module):
    def forward(self, hidden):
        return Racing.apply(hidden).tanh()


def train_with_a_race(device, sharded=False):
    with ss.init(device=device):
        model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), Experts()), nn.Linear(8, 4))
        model = ss.shard(model) if sharded else model
        step = ss.Step(model, torch.optim.SGD(model.parameters()), classification_loss)
        course(step, ss.Loader(points(), batch_size=8, micro_batches=2), 2)
