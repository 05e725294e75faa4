"""Other people's code that talks across ranks, unchanged: one digest, and the weights of real DDP."""

import os
import signal
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_reduce

import samestep as ss
from support.meetings import STEPS, M, built, data, loader_of, net, under_ddp, weights
from support.processes import agreed_on, errors_on, run_on

pytestmark = [pytest.mark.vision, pytest.mark.timeout(1800)]


def clip(**options):
    from open_clip.loss import ClipLoss

    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    criterion = ClipLoss(cache_labels=True, rank=place[0], world_size=place[1], **options)
    return net(), lambda model, batch: criterion(*model(torch.cat(batch)).chunk(2), torch.tensor(3.0))


class Quantized(nn.Module):
    def __init__(self, **options):
        from vector_quantize_pytorch import VectorQuantize

        super().__init__()
        self.net, self.quantizer = net(), VectorQuantize(8, 6, sync_codebook=True, **options)

    def forward(self, inputs, targets):
        codes, _, commitment = self.quantizer(self.net(inputs)[None])
        return (codes - targets).square().mean() + commitment.sum()


class Contrasted(nn.Module):
    """The criterion is inside, so that its state is compared too."""

    def __init__(self, criterion, shaped=lambda rows: rows):
        super().__init__()
        self.net, self.criterion, self.shaped = net(), criterion, shaped

    def forward(self, first, second):
        return self.criterion(self.shaped(self.net(first).detach()), self.shaped(self.net(second)))

    def get_extra_state(self):
        return torch.cat([torch.zeros(1), *(buffer.flatten() for buffer in self.criterion.buffers())])

    def set_extra_state(self, _):
        pass


def lightly(kind):
    from lightly.loss import DINOLoss, NTXentLoss

    if kind == "DINO":
        return Contrasted(DINOLoss(8, warmup_teacher_temp=0.5), lambda rows: [rows, rows.flip(1)])
    bank = (30, 8) if kind == "MoCo" else 0
    model = Contrasted(NTXentLoss(memory_bank_size=bank, gather_distributed=True))
    model.criterion.memory_bank.bank_ptr.zero_()  # Without a bank it stays as torch.empty left it.
    model.forward = lambda first, second: model.criterion(model.net(first), model.net(second))
    return model


class Sentences(nn.Module):
    def __init__(self):
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer import losses, modules

        super().__init__()
        model = SentenceTransformer(modules=[modules.Dense(8, 8), modules.Normalize()], device="cpu")
        self.loss = losses.MultipleNegativesRankingLoss(model, gather_across_devices=True)

    def forward(self, *columns):
        return self.loss([{"sentence_embedding": rows} for rows in columns], None)


class PlainSyncNorm(nn.BatchNorm2d):
    """For the reference, since DDP takes torch's own only on a GPU."""

    def forward(self, inputs):
        count = inputs[:, 0].numel() * dist.get_world_size()
        mean = all_reduce(inputs.sum((0, 2, 3), keepdim=True)) / count
        variance = all_reduce((inputs - mean).square().sum((0, 2, 3), keepdim=True)) / count
        self.num_batches_tracked += 1
        self.running_mean.lerp_(mean.detach().flatten(), self.momentum)
        self.running_var.lerp_(variance.detach().flatten() * count / (count - 1), self.momentum)
        return (inputs - mean) / (variance + self.eps).sqrt() * self.weight[:, None, None] + self.bias[
            :, None, None
        ]


def detector(norm=nn.BatchNorm2d):
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.ops import Conv2dNormActivation

    backbone = nn.Sequential(*(Conv2dNormActivation(n, 8, stride=2, norm_layer=norm) for n in (3, 8)))
    backbone.out_channels = 8
    model = RetinaNet(backbone, 2, 32, 32, anchor_generator=AnchorGenerator(((12,),), ((1.0,),)))

    def loss_fn(model, batch):
        images = [
            torch.outer(one, other).sigmoid().expand(3, 8, 8) for one, other in zip(*batch, strict=True)
        ]
        boxes = (torch.cat([row[:2], row[:2] + 3])[None] for row in 4 * batch[0].sigmoid())
        return sum(model(images, [{"boxes": box, "labels": torch.tensor([1])} for box in boxes]).values())

    return nn.SyncBatchNorm.convert_sync_batchnorm(model) if norm is nn.BatchNorm2d else model, loss_fn


def called(make, *arguments, **options):
    return lambda: (make(*arguments, **options), lambda model, batch: model(*batch))


CASES = {
    "ClipLoss": clip,
    "ClipLoss, local and with gradient": partial(clip, local_loss=True, gather_with_grad=True),
    "VectorQuantize": called(Quantized),
    **{kind: called(lightly, kind) for kind in ("MoCo", "SimCLR", "DINO")},
    "MultipleNegativesRankingLoss": called(Sentences),
    "RetinaNet": detector,
}
RANDOM = {"VectorQuantize, with k-means": called(Quantized, kmeans_init=True, threshold_ema_dead_code=1)}


def train(folder):
    found = {}
    if os.environ["WORLD_SIZE"] == "1":
        del os.environ["RANK"]
    with ss.init(device="cpu"):
        for name, make in (CASES | RANDOM).items():
            step, loader = ss.Step(*built(make)), loader_of(data(STEPS * 12 + 10))
            with ss.Checkpoints(folder / name, step, loader, every=2) as checkpoints:
                for batch in loader.repeat(steps=STEPS + 3):
                    assert not step(batch).skipped
                    checkpoints.maybe_save()
                    if loader.step == STEPS:
                        found[name, "weights"] = weights(step.model).tolist()
                found[name] = ss.digest(step.model)
    return found


def on_real_ranks():
    return under_ddp(CASES | {"RetinaNet": partial(detector, PlainSyncNorm)}, data(STEPS * 12 + 10))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return [agreed_on(size, train, tmp_path_factory.mktemp("run")) for size in (1, 2, 3)]


@pytest.mark.parametrize("name", CASES | RANDOM)
def test_one_digest_on_1_2_and_3_processes(runs, name):
    assert runs[0][name] == runs[1][name] == runs[2][name]


@cache
def reference():
    return run_on(M, on_real_ranks)[0]


@pytest.mark.parametrize("name", CASES)
def test_the_weights_are_real_ddps(runs, name):
    assert runs[0][name, "weights"] == pytest.approx(reference()[name], abs=1e-5)


def until_killed(folder, name):
    with ss.init(device="cpu") as run:
        step, loader = ss.Step(*built((CASES | RANDOM)[name])), loader_of(data(STEPS * 12 + 10))
        with ss.Checkpoints(folder / name, step, loader, every=2) as checkpoints:
            for batch in loader.repeat(steps=STEPS):
                step(batch)
                checkpoints.maybe_save()
                checkpoints.wait()
            run.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_and_a_resume_on_another_size(runs, tmp_path):
    for name in CASES | RANDOM:
        errors_on(2, until_killed, tmp_path, name)
        assert list((tmp_path / name).glob("step-*2"))
    assert agreed_on(3, train, tmp_path) == runs[0]
