"""torchmetrics in the loss function: training is right and quiet, and each sample counts once."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sweeps.harness import Case, check, sweep

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
OF_CLASSES = ("Accuracy", "F1Score", "AUROC", "AveragePrecision", "ConfusionMatrix", "CalibrationError")
OF_NUMBERS = ("MeanSquaredError", "PearsonCorrCoef", "SpearmanCorrCoef", "R2Score")
OF_LOSSES = ("MeanMetric", "MaxMetric", "CatMetric", "RunningMean")
NAMES = [
    f"{kind} {place}"
    for kind in (*OF_CLASSES, *OF_NUMBERS, *OF_LOSSES, "MetricCollection")
    for place in ("inside", "outside")
]


def case(name):
    import torchmetrics

    kind, place = name.split()
    classes = {"task": "multiclass", "num_classes": 4}
    if kind == "MetricCollection":
        metric = torchmetrics.MetricCollection(
            [torchmetrics.Precision(**classes), torchmetrics.Recall(**classes)]
        )
    else:
        metric = getattr(torchmetrics, kind)(**classes if kind in OF_CLASSES else {})
    model = nn.ModuleDict({"net": nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 4))})
    if place == "inside":
        model["metric"] = metric

    def loss_fn(model, rows):
        logits = model["net"](rows[0])
        loss = F.cross_entropy(logits, rows[1])
        seen = (logits[:, 0], rows[0][:, 0]) if kind in OF_NUMBERS else (logits, rows[1])
        (metric if place == "inside" else metric.update)(*[loss.detach()] if kind in OF_LOSSES else seen)
        return loss

    def report():
        value = metric.compute()
        return torch.cat(
            [each.flatten() for each in (value.values() if isinstance(value, dict) else [value])]
        ).tolist()

    return Case(model, [(torch.randn(8), torch.randint(4, ())) for _ in range(32)], loss_fn, report=report)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return sweep(case, NAMES, tmp_path_factory)


@pytest.mark.parametrize("name", NAMES)
def test_right_and_quiet(runs, name):
    check(runs[name])
    assert runs[name][0].report == pytest.approx(runs[name][0].plain_report, abs=1e-5)
