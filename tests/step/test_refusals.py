"""Bad input gets an error with its cause and a way out, on every process."""

import pytest
import torch
from torch import nn, optim

import samestep as ss
from support.optimizers import timm_schedulers
from support.processes import agreed_on, errors_on
from support.workloads import classification_loss, course, mlp, points


def one_step(model=None, optimizer=optim.SGD, loss_fn=classification_loss, loader=None, **options):
    model = model or mlp()
    step = ss.Step(model, optimizer(model.parameters()), loss_fn, **options)
    course(step, loader or ss.Loader(points(), batch_size=8, micro_batches=2), 1)


def plateau():
    return optim.lr_scheduler.ReduceLROnPlateau(optim.SGD(mlp().parameters()))


class OnAccuracy:
    def __init__(self):
        self.optimizer = optim.SGD(mlp().parameters())

    def step(self, val_acc):
        pass


def mean_or_total(model, micro_batch):
    loss = model(micro_batch[0]).mean()
    return ss.Loss(loss, 1) if len(micro_batch[0]) % 2 else loss


REFUSED = {
    r"scalar, not a tensor of shape \(4, 4\)": lambda: one_step(loss_fn=lambda m, b: m(b[0])),
    "scalar, not NoneType": lambda: one_step(loss_fn=lambda m, b: None),
    "no graph.*detach": lambda: one_step(loss_fn=lambda m, b: m(b[0]).sum().detach()),
    r"no graph.*item\(\)": lambda: one_step(loss_fn=lambda m, b: m(b[0]).sum().item()),
    "finite and not negative": lambda: one_step(loss_fn=lambda m, b: ss.Loss(m(b[0]).sum(), -1)),
    "a mean for some micro-batches": lambda: one_step(loss_fn=mean_or_total, loader=loader(batch_size=7)),
    "function of .model, micro_batch.": lambda: one_step(loss_fn=nn.CrossEntropyLoss()),
    "has max_norm.*renorm_": lambda: one_step(nn.Embedding(8, 4, max_norm=1)),
    "no values yet": lambda: one_step(nn.LazyLinear(4)),
    "wrapped in DataParallel": lambda: one_step(nn.DataParallel(mlp())),
    "nothing would train": lambda: one_step(mlp().requires_grad_(False)),
    "LBFGS needs a closure.*AdamW": lambda: one_step(optimizer=optim.LBFGS),
    "that the model lacks": lambda: one_step(optimizer=lambda _: optim.SGD(mlp().parameters())),
    "listed twice": lambda: one_step(optimizer=lambda p: [optim.SGD(p := list(p)), optim.Adam(p)]),
    "ReduceLROnPlateau needs a metric": lambda: one_step(scheduler=plateau()),
    "PlateauLRScheduler needs a metric": lambda: one_step(
        scheduler=timm_schedulers().PlateauLRScheduler(optim.SGD(mlp().parameters()))
    ),
    "OnAccuracy needs a metric": lambda: one_step(scheduler=OnAccuracy()),
    "clip_norm must be positive": lambda: one_step(clip_norm=0),
    "no argument 'clipnorm'.*clip_norm": lambda: one_step(clipnorm=1),
    "precision.*'fp8'": lambda: one_step(precision="fp8"),
    "must be a samestep.Scaler": lambda: one_step(scaler=torch.amp.GradScaler("cpu")),
    'option of reduction="ddp"': lambda: one_step(find_unused_parameters=True),
    "dataset is empty": lambda: ss.Loader([], batch_size=2, micro_batches=1),
}


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
@pytest.mark.parametrize("message", REFUSED)
def test_refused(run, message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


def test_an_assignment_that_would_not_take_effect_is_refused(run):
    step = ss.Step(model := mlp(), optim.SGD(model.parameters()), classification_loss)
    for name in "model", "optimizer", "loss_fn", "scheduler", "scaler":
        with pytest.raises(AttributeError, match=f"{name} is fixed"):
            setattr(step, name, object())
    with pytest.raises(ValueError, match="clip_norm must be positive"):
        step.clip_norm = -1
    step.model = model.train()


def after_another_init():
    run = ss.init(device="cpu")
    step, batches = ss.Step(model := mlp(), optim.SGD(model.parameters()), classification_loss), loader()
    course(step, batches, 1)
    with ss.init(device="cpu"):
        for call in run.barrier, lambda: course(step, batches, 2):
            with pytest.raises(RuntimeError, match="This run is closed"):
                call()


def test_a_joint_call_in_a_closed_run_says_so():
    agreed_on(2, after_another_init)


def with_frozen_norm(kind):
    with ss.init(device="cpu"):
        model = nn.Sequential(kind(8), mlp())
        step = ss.Step(model, optim.SGD(model.parameters(), lr=0.1), classification_loss)
        model[0].eval()
        return course(step, loader(), 2)[0]


def test_a_sync_batch_norm_in_eval_mode_trains_as_a_batch_norm():
    assert agreed_on(2, with_frozen_norm, nn.SyncBatchNorm) == with_frozen_norm(nn.BatchNorm1d)


def test_a_batch_from_another_loader(run):
    model = mlp()
    with pytest.raises(TypeError, match="takes a whole batch"):
        ss.Step(model, optim.SGD(model.parameters()), classification_loss)(points()[:4])


def loader(length=75, batch_size=8, micro_batches=2):
    return ss.Loader(points(length), batch_size=batch_size, micro_batches=micro_batches)


def partly_frozen(rank):
    model = mlp()
    model[0].bias.requires_grad_(rank == 0)
    return model


DISAGREEMENTS = {
    "processes": (lambda _: one_step(loader=loader(micro_batches=1)), "2 processes are more than micro_b"),
    "length": (lambda rank: one_step(loader=loader(length=75 + rank)), "dataset length", "75", "76"),
    "batch": (lambda rank: one_step(loader=loader(batch_size=8 + rank)), "batch_size", "8", "9"),
    "shape": (lambda rank: one_step(nn.Linear(8, 4 + rank)), "weight", "(4, 8)", "(5, 8)"),
    "frozen": (lambda rank: one_step(partly_frozen(rank)), "Freeze the same parameters"),
    "clipping": (lambda rank: one_step(clip_norm=1 + rank), "clip_norm"),
}


def disagree(name):
    with ss.init(device="cpu", timeout=60) as run:
        DISAGREEMENTS[name][0](run.rank)


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_every_process_learns_of_a_disagreement(name):
    for output in errors_on(2, disagree, name):
        error = output.rpartition("Error: ")[2]
        assert all(words in error for words in DISAGREEMENTS[name][1:]), output
