"""Whatever steers training is restored or compared, and allow_changes=["schedule"] takes the script's."""

import json
import math
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import samestep as ss
from samestep.checkpoint.format.manifest import Manifest
from support import optimizers as kinds
from support.optimizers import Slopes, ones, slope_loss
from support.processes import agreed_on, errors_on
from support.warned import promise_warnings, refusal_of

ALLOW = {"allow": ["schedule"]}


def train(folder, until, *, rate=0.1, make=None, schedule=None, listed=None, loop=None, allow=(), **options):
    """Each step's rate, and the warnings. The loop steps the scheduler `listed` at every other step."""
    rates = []
    with promise_warnings() as told, ss.init(device="cpu", strict=options.pop("strict", True)):
        model, loader = options.pop("model", Slopes)(), options.pop("loader", ones)()
        optimizer = make(model) if make else optim.SGD(model.parameters(), lr=rate, momentum=0.5)
        step = ss.Step(model, optimizer, slope_loss, scheduler=schedule and schedule(optimizer), **options)
        others = [listed(optimizer)] if listed else []
        with ss.Checkpoints(folder, step, loader, *others, allow_changes=allow):
            for batch in loader.repeat(steps=until):
                if loop:
                    loop(batch.step, step)
                rates.append(float(optimizer.param_groups[0]["lr"]))
                step(batch)
                for scheduler in others if batch.step % 2 else ():
                    scheduler.step(*[1.0] * isinstance(scheduler, lr.ReduceLROnPlateau))
    return SimpleNamespace(rates=rates, told=told, step=step, values=model.values())


def as_released(folder):
    """Take from the checkpoints what the first release did not write."""
    for path in folder.glob("step-*/manifest.json"):
        document = json.loads(path.read_text())
        for saved in document["objects"].values():
            saved.pop("settings", None), saved.pop("marks", None)
            for key in ("members", "optimizers", "attributes") if "owned" in saved else ():
                saved["state"].pop(key, None)
        document["unlisted"] = {}
        path.write_bytes(Manifest(**{key: document[key] for key in Manifest.__annotations__}).to_bytes())


def cosine(steps):
    return partial(lr.CosineAnnealingLR, T_max=steps)


def warm_then(gamma):
    return lambda o: lr.SequentialLR(o, [lr.LinearLR(o, 0.5, total_iters=2), lr.ExponentialLR(o, gamma)], [2])


def by(function):
    return partial(lr.LambdaLR, lr_lambda=function)


def decay(step, *, total):
    return math.cos(step / total)


def closing_over(config):
    return by(lambda step: 1 / (step + config.offset))


def one_cycle(momentum):
    return partial(lr.OneCycleLR, max_lr=0.1, total_steps=12, base_momentum=momentum)


def adam(**options):
    return {"make": lambda model: optim.Adam(model.parameters(), **options)}


def frozen():
    model = Slopes()
    model.weights[1].requires_grad_(False)
    return model


def grouped(*ends):
    def make(model):
        weights = list(model.weights)
        cuts = zip((0, *ends), (*ends, 3), strict=True)
        return optim.SGD([{"params": weights[a:b]} for a, b in cuts], lr=0.1, momentum=0.5)

    return {"make": make}


UNCUT = {"loader": partial(ss.Loader, torch.ones(64), batch_size=4, micro_batches=1)}
CONSTANT = by(lambda step: 1.0)
HALVING = by(lambda step: 0.5**step)
STEP_LR = partial(lr.StepLR, step_size=1, gamma=0.1)
EXPONENTIAL = partial(lr.ExponentialLR, gamma=0.5)
# The first script, the second, and what the refusal must say.
CHANGES = {
    "lr": ({}, {"rate": 0.01}, "lr of parameter group 0 was 0.1 and is now 0.01"),
    "lr under LambdaLR": (
        {"schedule": CONSTANT},
        {"schedule": CONSTANT, "rate": 0.01},
        "was 0.1 and is now 0.01",
    ),
    "longer cosine": ({"schedule": cosine(4)}, {"schedule": cosine(8)}, "T_max was 4 and is now 8"),
    "type": ({"schedule": STEP_LR}, {"schedule": EXPONENTIAL}, "was StepLR and is now ExponentialLR"),
    "added": ({}, {"schedule": EXPONENTIAL}, "was none and is now ExponentialLR"),
    "dropped": ({"schedule": EXPONENTIAL}, {}, "was ExponentialLR and is now none"),
    "nested": ({"schedule": warm_then(0.5)}, {"schedule": warm_then(0.25)}, "gamma was 0.5 and is now 0.25"),
    "function": ({"schedule": CONSTANT}, {"schedule": HALVING}, "lambda step: 0.5**step"),
    "partial": (*({"schedule": by(partial(decay, total=n))} for n in (8, 16)), "was 8 and is now 16"),
    "closure": (
        *({"schedule": closing_over(SimpleNamespace(offset=n))} for n in (2, 3)),
        "was 2 and is now 3",
    ),
    "cycled momentum": ({"schedule": one_cycle(0.8)}, {"schedule": one_cycle(0.7)}, "was 0.8 and is now 0.7"),
    "listed": ({"listed": cosine(2)}, {"listed": cosine(4)}, "T_max was 2 and is now 4"),
    "betas": (adam(), adam(betas=(0.5, 0.9)), "was (0.9, 0.999) and is now (0.5, 0.9)"),
    "amsgrad": (adam(), adam(amsgrad=True), "amsgrad of parameter group 0 was False and is now True"),
    "attribute": (
        *({"make": lambda model, k=k: kinds.Lookahead(model.parameters(), k)} for k in (4, 5)),
        "Lookahead's k was 4 and is now 5",
    ),
    "clip_norm": ({"clip_norm": 2}, {}, "clip_norm was 2.0 and is now None"),
    "precision": ({}, {"precision": "bf16"}, "precision was fp32 and is now bf16"),
    "reduction": (UNCUT, UNCUT | {"reduction": "ddp"}, "reduction was exact and is now ddp"),
    "scaler": ({}, {"scaler": ss.Scaler}, "loss scaling was off and is now on"),
    "its interval": (
        *({"scaler": partial(ss.Scaler, 4.0, growth_interval=n)} for n in (2, 3)),
        "growth_interval was 2 and is now 3",
    ),
    "frozen": ({}, {"model": frozen}, "weights.1 was in group 0 and is now frozen"),
    "moved": (grouped(1), grouped(2), "weights.1 was in group 1 and is now in group 0"),
    "more groups": (grouped(1), grouped(1, 2), "groups was 2 and is now 3"),
}


def script(options):
    return options | ({"scaler": options["scaler"]()} if "scaler" in options else {})


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_refused_with_both_values(tmp_path, name):
    first, second, words = CHANGES[name]
    train(tmp_path, 4, **script(first))
    with pytest.raises(ss.PromiseError, match=r'allow_changes=\["schedule"\]') as refusal:
        train(tmp_path, 6, **script(second))
    assert words in str(refusal.value)
    assert refusal.value.causes == ("changed-schedule",)


@pytest.mark.parametrize("name", CHANGES)
def test_an_allowed_change_applies_from_the_resumed_step_and_stays(tmp_path, name):
    first, second, _ = CHANGES[name]
    fresh = train(tmp_path / "fresh", 8, **script(second))
    train(tmp_path / "cut", 4, **script(first))
    legs = [
        train(tmp_path / "cut", until, **script(second), **options)
        for until, options in [(5, ALLOW), (6, ALLOW), (8, {})]
    ]
    assert [rate for leg in legs for rate in leg.rates] == fresh.rates[4:]
    assert [leg.told for leg in legs] == [[]] * 3
    resumed, expected = (each.step.state_dict() for each in (legs[-1], fresh))
    assert resumed["param_groups"] == expected["param_groups"]
    assert (resumed["scaler"] or {}).get("growth_interval") == (expected["scaler"] or {}).get(
        "growth_interval"
    )


def test_the_moments_are_kept(tmp_path):
    train(tmp_path, 2, rate=0.25)
    assert train(tmp_path, 3, rate=1.0, **ALLOW).values[2] == [0.25 * (1 + 1.5) + 1.75]


def test_a_change_that_was_waived_warns_until_it_is_allowed_or_undone(tmp_path):
    train(tmp_path, 1, schedule=CONSTANT)
    legs = [
        train(tmp_path, until, schedule=CONSTANT, strict=False, **options)
        for until, options in enumerate(
            [{"rate": 0.01}, {"rate": 0.01}, {}, {"rate": 0.01, **ALLOW}], start=2
        )
    ]
    assert [(*leg.rates, len(leg.told)) for leg in legs] == [(0.1, 1), (0.1, 1), (0.1, 0), (0.01, 0)]


def by_hand(number, step):
    if number in (0, 2):
        step.optimizer.param_groups[0]["lr"] /= 4


def tighten(number, step):
    if number == 1:
        step.clip_norm = 0.5


UNCHANGED = {
    "by hand": {"loop": by_hand},
    "by hand under a scheduler": {"loop": by_hand, "schedule": EXPONENTIAL},
    "clipping by hand": {"loop": tighten},
    "one cycle": {"schedule": one_cycle(0.8)},
    "nested": {"schedule": warm_then(0.5)},
    "restarts": {"schedule": partial(lr.CosineAnnealingWarmRestarts, T_0=2, T_mult=2)},
    "plateau": {"listed": partial(lr.ReduceLROnPlateau, patience=0)},
    "tensor lr": {
        "make": lambda model: optim.Adam(model.parameters(), torch.tensor(0.1)),
        "schedule": HALVING,
    },
    "counters in groups": {"make": lambda model: kinds.Lookahead(model.parameters())},
    "growing scale": {"scaler": partial(ss.Scaler, 4.0, growth_interval=1)},
}


@pytest.mark.parametrize("variant", ["plain", "allowed", "released"])
@pytest.mark.parametrize("name", UNCHANGED)
def test_an_unchanged_script_is_never_refused(tmp_path, name, variant):
    options = UNCHANGED[name] | (ALLOW if variant == "allowed" else {})
    unbroken = train(tmp_path / "unbroken", 8, **script(options))
    train(tmp_path / "cut", 4, **script(options))
    if variant == "released":
        if name in ("clipping by hand", "counters in groups"):
            return  # The release saved neither.
        as_released(tmp_path / "cut")
    legs = [train(tmp_path / "cut", until, **script(options)) for until in (5, 8)]
    assert [leg.told for leg in legs] == [[], []]
    assert legs[-1].values == unbroken.values


def test_what_a_function_does_not_read_is_not_compared_and_it_is_never_called(tmp_path):
    def logging_schedule():
        config, calls = SimpleNamespace(offset=2, started=time.time()), []
        return calls, by(lambda step: calls.append(step) or 1 / config.offset)

    train(tmp_path, 2, schedule=logging_schedule()[1])
    calls, schedule = logging_schedule()
    assert train(tmp_path, 3, schedule=schedule).told == []
    assert calls == [0, 3]


@pytest.mark.parametrize(
    "name", ["lr", "lr under LambdaLR", "longer cosine", "type", "nested", "betas", "added"]
)
def test_the_releases_checkpoints_are_compared_as_far_as_they_tell(tmp_path, caplog, name):
    first, second, words = CHANGES[name]
    train(tmp_path / "old", 4, **first)
    as_released(tmp_path / "old")
    told = train(tmp_path / "old", 5, strict=False, **second).told
    if name == "lr":  # Its own loop may have set it.
        assert (told, "is 0.1 in the checkpoint, which stays, and 0.01 in the script" in caplog.text) == (
            [],
            True,
        )
    else:
        assert words[words.index("is now") :] in told[0]
    assert (
        train(tmp_path / "old", 7, **second, **ALLOW).rates == train(tmp_path / "new", 7, **second).rates[5:]
    )


def test_checkpoints_that_are_opened_late_or_again(tmp_path, run):
    def start(rate):
        model, loader = Slopes(), ones()
        optimizer = optim.SGD(model.parameters(), lr=rate)
        return ss.Step(model, optimizer, slope_loss), loader

    step, loader = start(0.1)
    with promise_warnings() as told:
        for until in (2, 4):
            for batch in loader.repeat(steps=until):
                by_hand(batch.step, step)
                step(batch)
            ss.Checkpoints(tmp_path / str(until), step, loader).close()
        ss.Checkpoints(tmp_path / "2", step, loader).close()
        ss.Checkpoints(tmp_path / "4", *start(0.1)).close()
    assert told == []
    with pytest.raises(ss.PromiseError, match=r"was 0\.1 and is now 0\.2"):
        ss.Checkpoints(tmp_path / "4", *start(0.2)).close()


def test_a_loop_with_no_step_is_compared_too(tmp_path):
    def rates(until, rate, **options):
        found = []
        with ss.init(device="cpu"):
            model, loader = Slopes(), ones()
            scheduler = EXPONENTIAL(optimizer := optim.SGD(model.parameters(), lr=rate))
            with ss.Checkpoints(tmp_path, model, scheduler, optimizer, loader, **options):
                for _ in loader.repeat(steps=until):
                    found.append(optimizer.param_groups[0]["lr"])
                    optimizer.step()
                    scheduler.step()
        return found

    rates(2, 1.0)
    with pytest.raises(ss.PromiseError, match=r"was 1\.0 and is now 8\.0"):
        rates(3, 8.0)
    assert rates(5, 8.0, allow_changes=["schedule"]) == [2.0, 1.0, 0.5]


def with_dropout(rate):
    model = Slopes()
    model.dropout = nn.Dropout(rate)
    return model


def test_a_modules_arguments_are_compared(tmp_path):
    train(tmp_path, 1, model=partial(with_dropout, 0.1))
    told = refusal_of(train, tmp_path, 2, model=partial(with_dropout, 0.2))
    assert told.startswith("[changed-model]")
    assert "'dropout' was Dropout(p=0.1) and is now Dropout(p=0.2)" in told
    assert train(tmp_path, 3, model=partial(with_dropout, 0.3), allow=["model"]).told == []


def test_a_rate_of_dropout_that_the_loop_changed_is_restored(tmp_path):
    def anneal(number, step):
        if number == 0:
            step.model.dropout.p = 0.05

    legs = [train(tmp_path, until, model=partial(with_dropout, 0.1), loop=anneal) for until in (1, 2, 3)]
    assert [(leg.step.model.dropout.p, leg.told) for leg in legs] == [(0.05, [])] * 3


def test_a_listed_scheduler_of_another_type_joins_at_the_same_epoch(tmp_path):
    train(tmp_path, 4, listed=STEP_LR)
    assert train(tmp_path, 7, listed=EXPONENTIAL, allow=["objects", "schedule"]).rates == [
        0.025,
        0.025,
        0.0125,
    ]


def test_other_data_of_the_same_size_is_refused(tmp_path):
    zeros = partial(ss.Loader, torch.zeros(64), batch_size=4, micro_batches=4)
    train(tmp_path, 1)
    with pytest.raises(ss.PromiseError, match=r'\[changed-data\].*allow_changes=\["dataset"\]'):
        train(tmp_path, 2, loader=zeros)
    assert train(tmp_path, 2, loader=zeros, allow=["dataset"]).told == []


def test_a_change_in_the_precision_of_fp32_is_refused(tmp_path):
    train(tmp_path, 1)
    torch.set_float32_matmul_precision("medium")
    try:
        with pytest.raises(ss.PromiseError, match=r"changed-environment.*was full for matmul.*now bf16 for"):
            train(tmp_path, 2)
        assert train(tmp_path, 2, allow=["environment"]).rates == [0.1]
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_new_experiment_in_an_old_folder_changes_nothing_there(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.glob("[!.]*/*")}

    for until in (1, 2, 3):
        train(tmp_path, until, rate=1.0)
    before = files()
    with pytest.raises(ss.PromiseError, match=r"was 1\.0 and is now 0\.25.*use a new folder"):
        train(tmp_path, 9, rate=0.25)
    assert (files(), len(list(tmp_path.glob("step-*")))) == (before, 3)


class Decay:
    def __init__(self, decay, total=0.0):
        self.decay, self.total, self.started = decay, total, time.time()

    def step(self):
        self.total = self.total * self.decay + 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_listed_objects_own_state_does_not_override_its_arguments(tmp_path):
    for until in (2, 4):
        train(tmp_path, until, listed=lambda _: Decay(0.5))
    average = Decay(0.25)
    assert "Decay's decay was 0.5 and is now 0.25." in refusal_of(
        train, tmp_path, 6, listed=lambda _: average
    )
    average = Decay(0.25)
    train(tmp_path, 6, listed=lambda _: average, **ALLOW)
    assert average.total == 1.5 * 0.25 + 1


def test_a_second_trial_in_a_finished_folder_says_so(tmp_path, caplog):
    for until in (2, 3):
        first = train(tmp_path, until)
    assert "no step was taken" not in caplog.text
    assert train(tmp_path, 3).values == first.values
    assert "no step was taken" in caplog.text


def lengthened(folder, until, steps, **options):
    return train(folder, until, schedule=cosine(steps), **options).values


def test_on_several_processes(tmp_path):
    for name, sizes in {"alone": (1, 1), "apart": (2, 3)}.items():
        agreed_on(sizes[0], lengthened, tmp_path / name, 3, 4)
        if name == "apart":
            outputs = errors_on(2, lengthened, tmp_path / name, 6, 8)
            assert all("T_max was 4 and is now 8" in output for output in outputs)
    alone, apart = (
        agreed_on(n, lengthened, tmp_path / at, 6, 8, **ALLOW) for n, at in [(1, "alone"), (3, "apart")]
    )
    assert alone == apart
