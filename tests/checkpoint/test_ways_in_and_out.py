import argparse
import copy
import gc

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from typer.testing import CliRunner

import samestep as ss
from samestep.cli.main import app
from support.processes import agreed_on, run_on

DATA = torch.utils.data.TensorDataset(torch.linspace(-1, 1, 40 * 4).view(40, 4).sin())


def build(kind=torch.optim.AdamW):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    groups = [{"params": model[2].parameters(), "lr": 0.02}, {"params": model[0].parameters()}]
    optimizer = kind(groups, lr=0.05)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)


def loss_fn(model, micro_batch):
    return (model(micro_batch[0]) - micro_batch[0]).square().mean()


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def with_ddp(path):
    dist.init_process_group("gloo")
    model, optimizer, scheduler = build()
    wrapped = nn.parallel.DistributedDataParallel(model)
    for number in range(7):
        if number == 3 and not dist.get_rank():
            states = {"net_ema": build()[0].state_dict(), "model": wrapped.state_dict()}
            states |= {"opt": optimizer.state_dict(), "lr": scheduler.state_dict()}
            torch.save(states | {"best": np.float64(0.5), "args": argparse.Namespace(size=8)}, path)
        loss_fn(wrapped, DATA[number % 5 * 8 + dist.get_rank() * 4 :][0][:4][None]).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    del wrapped  # DDP can deadlock if it is the last to hold the group.
    gc.collect()
    dist.destroy_process_group()
    return flat(model).tolist()


def continued(path, folder):
    with ss.init(device="cpu", strict=True):
        for steps in (5, 7):  # The second time, our own checkpoint takes precedence.
            model, optimizer, scheduler = build()
            step = ss.Step(model, optimizer, loss_fn, scheduler=scheduler)
            loader = ss.Loader(DATA, batch_size=8, micro_batches=4, shuffle=False)
            rest = ss.import_checkpoint(path, step, loader)
            assert (loader.step, step.updates, list(rest)) == (3, 3, ["net_ema", "best", "args"])
            with ss.Checkpoints(folder, step, loader):
                for batch in loader.repeat(steps=steps):
                    step(batch)
        return flat(model).tolist()


def test_a_ddp_run_goes_on_with_its_moments_and_schedule(tmp_path):
    unbroken, _ = run_on(2, with_ddp, tmp_path / "ddp.pt")
    ours = agreed_on(1, continued, tmp_path / "ddp.pt", tmp_path / "1")
    assert ours == pytest.approx(unbroken, abs=1e-5)
    assert agreed_on(3, continued, tmp_path / "ddp.pt", tmp_path / "3") == ours


class Payload:
    def __reduce__(self):
        return print, ("the file's code ran",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved | {"extra": Payload()}, "loading that could run code"),
        (lambda saved: saved["model"], "0 optimizer state"),
        (lambda saved: saved | {"model": nn.Linear(2, 2).state_dict()}, "names and shapes of this model"),
        (lambda saved: saved | {"optimizer": build(torch.optim.SGD)[1].state_dict()}, "of another kind"),
        (lambda saved: saved, "does not count steps"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_loads_nothing(run, tmp_path, capsys, change, message):
    model, optimizer, _ = build()
    ones = {name: torch.ones_like(tensor) for name, tensor in model.state_dict().items()}
    torch.save(change({"model": ones, "optimizer": optimizer.state_dict()}), tmp_path / "file.pt")
    step, loader = ss.Step(model, optimizer, loss_fn), ss.Loader(DATA, batch_size=8, micro_batches=1)
    with pytest.raises(ss.CheckpointError, match=message):
        ss.import_checkpoint(tmp_path / "file.pt", step, loader)
    assert torch.equal(flat(model), flat(build()[0]))
    assert "code ran" not in capsys.readouterr().out


def large():
    model, optimizer, _ = build()
    model[0].register_parameter("table", nn.Parameter(torch.zeros(2100, 2000)))  # Saved in chunks.
    optimizer.add_param_group({"params": [model[0].table], "weight_decay": 0.5})
    return model, optimizer


def large_loss(model, micro_batch):
    return loss_fn(model, micro_batch) + (model[0].table.sum(1) - torch.arange(2100)).square().mean()


def train_large(folder):
    with ss.init(device="cpu"):
        step = ss.Step(*large(), large_loss)
        loader = ss.Loader(DATA, batch_size=8, micro_batches=2, shuffle=False)
        with ss.Checkpoints(folder, step, loader):
            for batch in loader.repeat(steps=2):
                step(batch)


def test_an_exported_optimizer_is_a_plain_loops(tmp_path):
    run_on(2, train_large, tmp_path / "run")
    result = CliRunner().invoke(app, ["export", str(tmp_path / "run"), str(tmp_path), "--optimizer"])
    assert result.exit_code == 0, result.output
    model, optimizer = large()
    for number in range(2):
        large_loss(model, DATA[number * 8 : number * 8 + 8]).backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = copy.deepcopy(optimizer.state_dict())
    exported = torch.load(tmp_path / "optimizer.pt", weights_only=True)
    assert exported["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(exported["state"], expected["state"], rtol=1e-3, atol=1e-6)
    optimizer.load_state_dict(exported)
