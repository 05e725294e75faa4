"""Half precision, and steps whose gradient is not finite."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import samestep as ss
from support.processes import agreed_on, errors_on
from support.workloads import build, classification_loss, course, mlp, points


def train_through_overflows(precision, dtype, folder=None, steps=12):
    """The scale grows after every good step, so it keeps running into overflows."""
    with ss.init(seed=5, device="cpu"):
        scaler = ss.Scaler(init_scale=2.0**16, growth_factor=4, growth_interval=1)
        step, loader = build("language", precision=precision, dtype=dtype, scaler=scaler)
        if folder is None:
            digest, results = course(step, loader, steps)
        else:
            with ss.Checkpoints(folder, step, loader, every=100):
                digest, results = course(step, loader, steps)
        return digest, results[-1], scaler.get_scale(), step.updates


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp16", None), ("fp32", torch.float16), ("fp32", torch.bfloat16)], ids=str
)
def test_same_bits_through_overflows_and_a_resume(precision, dtype, tmp_path):
    expected = agreed_on(1, train_through_overflows, precision, dtype)
    assert dtype == torch.bfloat16 or 2 < expected[-1] < 10, "some steps must overflow, and some not"
    agreed_on(3, train_through_overflows, precision, dtype, tmp_path, 7)
    backend = {"SAMESTEP_EXCHANGE": "backend"}
    assert agreed_on(2, train_through_overflows, precision, dtype, tmp_path, env=backend) == expected


def test_fp16_has_a_scaler_by_default(run):
    step, loader = build("mlp", precision="fp16")
    plain, _ = build("mlp")
    plain.model.load_state_dict(step.model.state_dict())
    batch = next(iter(loader))
    assert step.scaler.get_scale() == 65536
    assert step(batch).grad_norm == pytest.approx(plain(batch).grad_norm, rel=0.01)


def many_small_updates(dtype):
    with ss.init(device="cpu"):
        model = nn.Linear(1, 1, bias=False, dtype=dtype)
        nn.init.ones_(model.weight)
        step = ss.Step(model, optim.SGD(model.parameters(), lr=2**-13), lambda m, x: m(x).mean())
        course(step, ss.Loader(torch.ones(4, 1, dtype=dtype), batch_size=4, micro_batches=2), 64)
        return model.weight.dtype, model.weight.item()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_master_weights_keep_updates_that_half_precision_would_round_away(dtype):
    assert torch.tensor(1 - 2**-13, dtype=dtype) == 1
    assert agreed_on(2, many_small_updates, dtype) == (dtype, 1 - 2**-7)


def test_half_gradients_are_summed_in_fp32(run):
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    step = ss.Step(model, optim.SGD(model.parameters()), lambda m, x: m(x).mean())
    data = torch.tensor([[1024], [1]], dtype=torch.bfloat16)
    assert step(next(iter(ss.Loader(data, batch_size=2, micro_batches=2)))).grad_norm == 512.5


def test_a_token_total_does_not_overflow_where_a_mean_would_not(run):
    def loss_fn(model, tokens):
        logits = model(torch.ones(*tokens.shape, 1)).flatten(0, 1).float()
        return ss.Loss(F.cross_entropy(logits, tokens.flatten(), reduction="sum"), tokens.numel())

    model = nn.Linear(1, 4)
    step = ss.Step(model, optim.SGD(model.parameters()), loss_fn, precision="fp16")
    data = torch.zeros(4, 512, dtype=torch.long)
    assert not step(next(iter(ss.Loader(data, batch_size=4, micro_batches=2)))).skipped


class Fragile(nn.Module):
    """An input of 0 gives `root` a finite loss and an infinite slope."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm1d(8), mlp())
        self.root = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return self.body(inputs) + (self.root * inputs[:, :1].abs()).sqrt()


def meet_a_bad_sample(value, **options):
    with ss.init(device="cpu"):
        data, model = points(48), Fragile()
        data.tensors[0][16 + 9, 0] = value
        optimizer = optim.AdamW(model.parameters())
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = ss.Step(model, optimizer, classification_loss, scheduler=scheduler, **options)
        batches = iter(ss.Loader(data, batch_size=16, micro_batches=4, shuffle=False))
        assert not step(next(batches)).skipped
        before = copy.deepcopy(step.state_dict())
        result = step(next(batches))
        after = step.state_dict()
        assert result.skipped
        for part in ("model", "optimizer_state"):
            torch.testing.assert_close(after[part], before[part], rtol=0, atol=0)
        assert all(after[part] == before[part] for part in ("param_groups", "schedulers", "updates"))
        assert not step(next(batches)).skipped
        assert scheduler.last_epoch == 2
        return result.reason, ss.digest(model)


@pytest.mark.parametrize(
    ("value", "reason"),
    [(0.0, "in micro-batch 2, the gradient of 'root' is"), (torch.nan, "micro-batch 2 has a loss of nan")],
)
def test_a_skipped_step_changes_nothing_and_names_the_fault(value, reason):
    expected = agreed_on(1, meet_a_bad_sample, value)
    assert expected[0].startswith(reason)
    assert agreed_on(3, meet_a_bad_sample, value) == expected


def test_ddp_skips_too():
    assert "'root'" in agreed_on(2, meet_a_bad_sample, 0.0, reduction="ddp")[0]


def never_finite():
    with ss.init(device="cpu"):
        model = Fragile()
        data = points()
        data.tensors[0][:, 0] = 0
        step = ss.Step(model, optim.SGD(model.parameters()), classification_loss, max_skips=3)
        course(step, ss.Loader(data, batch_size=8, micro_batches=2), 10)


def test_too_many_skips_stop_every_process():
    report = "3 steps in a row were skipped. At step 2, in micro-batch 0, the gradient of 'root'"
    assert all(report in output for output in errors_on(2, never_finite))
