"""torchvision's classifiers, detectors and segmenters, and timm's models: each is right and quiet."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sweeps.harness import Case, check, sweep

pytestmark = [pytest.mark.vision, pytest.mark.timeout(1800)]
CLASSES, PIXELS = 4, 32
TORCHVISION = (
    "resnet18 mobilenet_v3_small efficientnet_b0 shufflenet_v2_x0_5 squeezenet1_1 regnet_y_400mf vit swin"
)
TIMM = (
    "test_resnet test_efficientnet test_efficientnet_evos test_efficientnet_gn test_byobnet test_convnext "
    "test_nfnet test_vit test_mambaout mobilenetv4_conv_small_035 levit_128s eva swin"
)
NAMES = [
    *(f"torchvision {name}" for name in TORCHVISION.split()),
    *(f"timm {name}" for name in TIMM.split()),
    *(f"detection {name}" for name in ("FasterRCNN", "MaskRCNN", "RetinaNet", "FCOS", "SSD")),
    *(f"segmentation {name}" for name in ("FCN", "DeepLabV3", "LRASPP")),
]


def images(dtype=torch.float32, pixels=PIXELS):
    return [(torch.randn(3, pixels, pixels, dtype=dtype), torch.randint(CLASSES, ())) for _ in range(32)]


def classifier(model, loss_fn, pixels=PIXELS):
    """BatchNorm over few values, as in these models' last maps, magnifies fp32's rounding beyond 1e-5."""
    has_batch_norm = any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in model.modules())
    dtype = torch.float64 if has_batch_norm else torch.float32
    return Case(model.to(dtype), images(dtype, pixels), loss_fn)


def of_torchvision(name):
    from torchvision import models

    if name == "vit":
        model = models.VisionTransformer(PIXELS, 8, 2, 2, 16, 16, dropout=0.1, num_classes=CLASSES)
    elif name == "swin":
        model = models.SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4], num_classes=CLASSES)
    else:
        model = models.get_model(name, num_classes=CLASSES)
    # With last maps of one pixel, a plain loop in float64 ends 1e-3 from itself after a change of one bit.
    pixels = 2 * PIXELS if name in ("efficientnet_b0", "shufflenet_v2_x0_5", "regnet_y_400mf") else PIXELS
    return classifier(
        model, lambda model, rows: F.cross_entropy(model(rows[0]), rows[1], label_smoothing=0.1), pixels
    )


def of_timm(name):
    import timm
    from timm.data import Mixup
    from timm.loss import SoftTargetCrossEntropy
    from timm.utils import AverageMeter

    sized = {"img_size": PIXELS}
    name, options = {
        "test_vit": (name, sized),
        "levit_128s": (name, sized),
        "eva": ("eva02_tiny_patch14_224", {**sized, "patch_size": 8, "depth": 2}),
        "swin": (
            "swin_tiny_patch4_window7_224",
            {**sized, "embed_dim": 12, "depths": (2, 2), "num_heads": (2, 2)},
        ),
    }.get(name, (name, {}))
    model = timm.create_model(name, num_classes=CLASSES, drop_path_rate=0.1, **options)
    mixup, criterion, meter = Mixup(0.8, 1.0, num_classes=CLASSES), SoftTargetCrossEntropy(), AverageMeter()

    def loss_fn(model, rows):
        mixed, targets = mixup(*rows)
        meter.update((loss := criterion(model(mixed), targets)).item(), len(mixed))
        return loss

    return classifier(model, loss_fn)


def with_boxes():
    """Of unequal sizes, with 1 to 3 objects."""
    samples = []
    for _ in range(32):
        height, count = int(torch.randint(48, 65, ())), int(torch.randint(1, 4, ()))
        corners = torch.rand(count, 2) * 20
        target = {
            "boxes": torch.cat([corners, corners + 12 + torch.rand(count, 2) * 14], 1),
            "labels": torch.randint(1, CLASSES, (count,)),
            "masks": torch.randint(2, (count, height, 64), dtype=torch.uint8),
        }
        samples.append((torch.rand(3, height, 64), target))
    return samples


class Levels(nn.Sequential):
    out_channels = (32,)


def detector(name):
    from torchvision.models import detection
    from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
    from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
    from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
    from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

    backbone = Levels(nn.Conv2d(3, 32, 8, 8), FrozenBatchNorm2d(32), nn.ReLU())
    # Each image is resized to a random one of these, and the one-pass detectors' to 64 by 64.
    options = {"min_size": (56, 64), "max_size": 96}
    anchors = AnchorGenerator(((16, 24),), ((0.5, 1.0, 2.0),))
    if name == "SSD":
        model = detection.ssd.SSD(backbone, DefaultBoxGenerator([[2]], scales=[0.25, 0.4]), (64, 64), CLASSES)
    elif name in ("RetinaNet", "FCOS"):
        backbone.out_channels = 32
        anchors = anchors if name == "RetinaNet" else AnchorGenerator(((8,),), ((1.0,),))
        model = getattr(detection, name)(backbone, CLASSES, anchor_generator=anchors, fixed_size=(64, 64))
    else:
        backbone.out_channels = 32
        options |= {
            "rpn_anchor_generator": anchors,
            "rpn_batch_size_per_image": 32,
            "box_batch_size_per_image": 16,
            "box_roi_pool": MultiScaleRoIAlign(["0"], 3, 2),
            "box_head": TwoMLPHead(32 * 9, 16),
            "box_predictor": FastRCNNPredictor(16, CLASSES),
        }
        if name == "MaskRCNN":
            options["mask_roi_pool"] = MultiScaleRoIAlign(["0"], 4, 2)
            options |= {
                "mask_head": MaskRCNNHeads(32, (8,), 1),
                "mask_predictor": MaskRCNNPredictor(8, 8, CLASSES),
            }
        model = getattr(detection, name)(backbone, **options)
    return Case(
        model,
        with_boxes(),
        lambda model, rows: sum(model(*rows).values()),
        lambda samples: tuple(map(list, zip(*samples, strict=True))),
        is_whole="RCNN" not in name,
    )


def segmenter(name):
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.segmentation import FCN, LRASPP, DeepLabV3
    from torchvision.models.segmentation.deeplabv3 import DeepLabHead
    from torchvision.models.segmentation.fcn import FCNHead

    stages = nn.Sequential(
        *(nn.Sequential(nn.Conv2d(n, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()) for n in (3, 8))
    )
    if name == "LRASPP":
        model = LRASPP(IntermediateLayerGetter(stages, {"0": "low", "1": "high"}), 8, 8, CLASSES, 8)
    else:
        kind, head = (FCN, FCNHead) if name == "FCN" else (DeepLabV3, DeepLabHead)
        model = kind(
            IntermediateLayerGetter(stages, {"0": "aux", "1": "out"}), head(8, CLASSES), FCNHead(8, CLASSES)
        )
    data = [(image, torch.randint(CLASSES, (PIXELS, PIXELS))) for image, _ in images()]
    for _, labels in data:
        labels[torch.randint(4, PIXELS, ()) :] = 255

    def loss_fn(model, rows):
        losses = {key: F.cross_entropy(out, rows[1], ignore_index=255) for key, out in model(rows[0]).items()}
        return losses["out"] + 0.5 * losses.get("aux", 0)

    return Case(model, data, loss_fn, count=lambda rows: (rows[1] != 255).sum().item())


def case(name):
    family, kind = name.split()
    return {"torchvision": of_torchvision, "timm": of_timm, "detection": detector, "segmentation": segmenter}[
        family
    ](kind)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return sweep(case, NAMES, tmp_path_factory)


@pytest.mark.parametrize("name", NAMES)
def test_right_and_quiet(runs, name):
    check(runs[name])
