"""timm's schedulers and Hydra's configs train as in a plain loop, and resume."""

import pytest
import torch
from omegaconf import ListConfig, OmegaConf
from torch import optim

import samestep as ss
from support import optimizers as kinds
from support.optimizers import Slopes, slope_loss, timm_schedulers
from support.processes import agreed_on, run_on
from support.warned import refusal_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EPOCH, STEPS = 2, 7


class Told:
    def __init__(self, optimizer, config=None):
        self.optimizer, self.config = optimizer, config

    def step(self, count):
        self.optimizer.param_groups[0]["lr"] = (self.config.base if self.config else 0.5) ** count

    def state_dict(self):
        return {"config": self.config}

    def load_state_dict(self, state):
        self.config = state["config"]


def config(beta=0.5):
    return OmegaConf.create({"beta": beta, "betas": ["${beta}", 0.75], "base": 0.5, "unset": "???"})


def sgd(parameters, rate=1.0):
    return optim.SGD(parameters, lr=rate)


def adam(parameters, beta=0.5):
    parameters = [{"params": list(parameters), "betas": config(beta).betas, "config": config()}]
    return optim.Adam(parameters, lr=1.0)


def subclass(parameters):
    return kinds.Momentum([{"params": list(parameters), "config": config()}])


def cosine(**options):
    return lambda o: timm_schedulers().CosineLRScheduler(
        o, t_initial=6, warmup_t=2, warmup_lr_init=0.125, **options
    )


CASES = {
    "timm by epochs": (sgd, cosine()),
    "timm by updates": (sgd, cosine(t_in_epochs=False)),
    "told the count": (sgd, Told),
    "configs": (adam, lambda optimizer: Told(optimizer, config())),
    "configs in a subclass": (subclass, Told),
}


def advance(scheduler, updates):
    """As timm's train.py does."""
    if isinstance(scheduler, Told):
        scheduler.step(updates)
        return
    scheduler.step_update(updates)
    if updates % EPOCH == 0:
        scheduler.step(updates // EPOCH)


def plain_loop(make, schedule):
    model = Slopes()
    scheduler = schedule(optimizer := make(model.parameters()))
    for done in range(STEPS):
        model.zero_grad()
        model(torch.ones(1)).backward()
        optimizer.step()
        advance(scheduler, done + 1)
    return model.values()


def train(folder, until, make, schedule, listed=False, **options):
    model, loader = Slopes(), ss.Loader(torch.ones(2 * EPOCH), batch_size=2, micro_batches=2)
    scheduler = schedule(optimizer := make(model.parameters()))
    step = ss.Step(model, optimizer, slope_loss, scheduler=None if listed else scheduler)
    with ss.Checkpoints(folder, step, loader, scheduler, **options):
        for batch in loader.repeat(steps=until):
            step(batch)
            if listed:
                advance(scheduler, step.updates)
    return step


def each_case(folder, until):
    with ss.init(device="cpu"):
        return {
            (name, listed): train(folder / f"{name} {listed}", until, *case, listed).model.values()
            for name, case in CASES.items()
            for listed in (False, True)
        }


def test_they_end_as_a_plain_loop_across_resumes(tmp_path):
    run_on(2, each_case, tmp_path, 3)
    each_case(tmp_path, 4)
    for (name, listed), values in agreed_on(2, each_case, tmp_path, STEPS).items():
        assert values == plain_loop(*CASES[name]), (name, listed)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("name", ["timm by epochs", "timm by updates"])
def test_a_confirmed_rate_applies_to_timms_schedule_at_once(tmp_path, run, name, listed):
    def moved(folder, rate, **options):
        make = lambda parameters: sgd(parameters, rate)  # noqa: E731
        before = train(tmp_path / folder, 5, make, CASES[name][1], listed, **options).model.values()[2][0]
        return (
            train(tmp_path / folder, 6, make, CASES[name][1], listed, **options).model.values()[2][0] - before
        )

    train(tmp_path / "cut", 5, *CASES[name], listed)
    assert moved("cut", 4.0, allow_changes=["schedule"]) == pytest.approx(moved("new", 4.0))


def test_a_config_stays_the_scripts_and_is_compared(tmp_path, run):
    steps = [train(tmp_path, until, adam, Told) for until in (1, 2)]
    assert isinstance(steps[1].optimizer.param_groups[0]["betas"], ListConfig)
    refusal = refusal_of(train, tmp_path, 3, lambda parameters: adam(parameters, 0.25), Told)
    assert "was (0.5, 0.75) and is now (0.25, 0.75)" in refusal
