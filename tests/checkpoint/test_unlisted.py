"""What the loop uses and the script did not list, or lists with other state on each rank, resumes too."""

import json
from functools import partial

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as lr

import samestep as ss
from samestep.checkpoint.format.manifest import Manifest
from support.box import Box
from support.optimizers import Slopes, slope_loss
from support.processes import agreed_on, run_on
from support.warned import refusal_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def halving(optimizer, **options):
    return lr.LambdaLR(optimizer, lambda n: 0.5**n, **options)


class ByHand:
    """It has no state_dict."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.5**self.count


def nested(optimizer):
    return lr.SequentialLR(
        optimizer, [halving(optimizer), lr.LambdaLR(optimizer, lambda n: 0.5 ** (n + 2))], [2]
    )


def loader_of(values):
    return ss.Loader(torch.tensor(values).repeat_interleave(2), batch_size=2, micro_batches=2, shuffle=False)


def start(values=(1.0,) * 8):
    model = Slopes(sizes=[1])
    return ss.Step(model, optim.SGD(model.parameters(), lr=1.0), slope_loss), loader_of(values)


def weight(step):
    return step.model.values()[0][0]


def scheduled(folder, until, make=halving, how="as usual", **options):
    step, loader = start()
    scheduler = None if how.startswith("late") else make(step.optimizer)
    with ss.Checkpoints(folder, step, loader, **options) as checkpoints:
        if scheduler is None:
            scheduler = make(step.optimizer, last_epoch=-1 if how == "late" else loader.step - 1)
        for _ in range(loader.step if how == "catching up" else 0):
            scheduler.step()
        for batch in loader.repeat(steps=until):
            step(batch)
            if how == "after the save":
                checkpoints.maybe_save()
            scheduler.step()
    return weight(step)


def loaded(folder, until, how="as usual", values=(1.0, 2, 3, 4, 5, 6), **options):
    step, loader = start(values)
    with ss.Checkpoints(folder, step, **options):
        if how == "late":
            loader = loader_of(values)
        skipped = step.updates if how == "skipping" else 0
        for number, batch in enumerate(loader.repeat()):
            if step.updates == until:
                break
            if number >= skipped:
                step(batch)
    return weight(step)


CASES = {
    "LambdaLR": (scheduled, 1.96875),
    "nested": (partial(scheduled, make=nested), 1.96875),
    "by hand": (partial(scheduled, make=ByHand), 1.96875),
    "catching up": (partial(scheduled, how="catching up"), 1.96875),
    "built at its place": (partial(scheduled, how="late, at its place"), 1.96875),
    "no memory": (partial(scheduled, make=partial(lr.ExponentialLR, gamma=0.5), how="late"), 1.96875),
    "Loader": (loaded, 21),
}


def each_case(folder, until):
    with ss.init(device="cpu"):
        return {name: train(folder / name, until) for name, (train, _) in CASES.items()}


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_what_is_left_out_resumes_on_other_processes(tmp_path):
    expected = {name: value for name, (_, value) in CASES.items()}
    assert each_case(tmp_path / "unbroken", 6) == expected
    run_on(2, each_case, tmp_path / "cut", 3)
    each_case(tmp_path / "cut", 4)
    assert agreed_on(2, each_case, tmp_path / "cut", 6) == expected


def test_a_scheduler_that_is_left_out_of_a_loop_with_no_step(tmp_path, run):
    def train(until):
        model, loader = Slopes(sizes=[1]), loader_of([1.0] * 8)
        scheduler = halving(optimizer := optim.SGD(model.parameters(), lr=1.0))
        with ss.Checkpoints(tmp_path, model, optimizer, loader):
            for _ in loader.repeat(steps=until):
                model.weights[0].grad = -torch.ones(1)
                optimizer.step()
                scheduler.step()
        return model.values()

    assert [train(3), train(6)] == [[[1.75]], [[1.96875]]]


@pytest.mark.parametrize(
    ("train", "how", "words"),
    [
        (scheduled, "late", "LambdaLR was at last_epoch 3"),
        (loaded, "late", "starts its data again"),
        (loaded, "skipping", "passed over 3 more batches"),
    ],
)
def test_what_cannot_be_restored_is_refused_before_an_update(tmp_path, run, train, how, words):
    train(tmp_path, 3, how=how)
    before = sorted(tmp_path.glob("*/*"))
    with pytest.raises(ss.PromiseError, match=rf"\[lost-state\].*{words}"):
        train(tmp_path, 6, how=how)
    assert sorted(tmp_path.glob("*/*")) == before


def test_changes_in_what_is_left_out_are_refused_until_they_are_confirmed(tmp_path, run):
    quartering = partial(lr.ExponentialLR, gamma=0.25)
    scheduled(tmp_path / "a", 2)
    assert "was LambdaLR and is now ExponentialLR" in refusal_of(scheduled, tmp_path / "a", 3, quartering)
    assert scheduled(tmp_path / "a", 3, quartering, allow_changes=["schedule"]) == 1.5 + 0.25**2
    loaded(tmp_path / "b", 2)
    assert "[changed-data]" in refusal_of(loaded, tmp_path / "b", 3, values=[7.0] * 6)
    assert loaded(tmp_path / "b", 3, values=[7.0] * 6, allow_changes=["dataset"]) == 10


def as_released(folder):
    (path,) = folder.glob("step-*/manifest.json")
    document = json.loads(path.read_text()) | {"unlisted": {}}
    for texts in document["objects"]["Step"]["settings"]["openings"].values():
        for label in [label for label in texts if "unlisted" in label]:
            del texts[label]
    path.write_bytes(Manifest(**{key: document[key] for key in Manifest.__annotations__}).to_bytes())


@pytest.mark.parametrize("make", [halving, partial(lr.ExponentialLR, gamma=0.5)])
def test_an_older_checkpoints_rates_tell_where_its_scheduler_stood(tmp_path, run, make):
    scheduled(tmp_path, 3, make)
    as_released(tmp_path)
    assert scheduled(tmp_path, 6, make) == 1.96875


def test_an_older_checkpoint_with_no_loader_does_not_start_its_data_again(tmp_path, run):
    loaded(tmp_path, 3)
    as_released(tmp_path)
    assert "starts its data again" in refusal_of(loaded, tmp_path, 6)


def test_a_scheduler_that_is_stepped_after_the_save_is_refused(tmp_path, run):
    assert "after maybe_save()" in refusal_of(scheduled, tmp_path, 6, how="after the save")


@pytest.mark.parametrize("killed_at", [3, 5])
@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("make", [halving, ByHand])
@pytest.mark.parametrize("loop", ["from 0", "from the loader", "repeat"])
def test_a_scheduler_that_is_stepped_after_each_epoch(tmp_path, run, loop, make, listed, killed_at):
    """Saves are due at each epoch's last step, before that epoch's `scheduler.step()`."""

    def train(killed_at=None):
        step, loader = start([1.0] * 2)
        scheduler = make(step.optimizer)
        with ss.Checkpoints(tmp_path, step, *[loader] * listed, every=2) as checkpoints:
            first = 0 if loop == "from 0" else loader.epoch
            for epoch in range(first, 4):
                for batch in loader.repeat(epochs=epoch + 1) if loop == "repeat" else loader:
                    if batch.step == killed_at:
                        raise KeyError
                    step(batch)
                    checkpoints.maybe_save()
                scheduler.step()
        return checkpoints.resumed_from is not None, weight(step)

    with pytest.raises(KeyError):
        train(killed_at)
    assert train() == (True, 3.75)


def keep_by_rank(folder, until, **options):
    """By case, each rank's state or the refusal."""
    found = {}
    with ss.init(device="cpu") as run:
        for name, counts in {"all": True, "main": run.is_main}.items():
            step, loader = start()
            box = Box({"rank": run.rank, "same": torch.ones(3), "sum": torch.zeros(()), "seen": {}})
            try:
                with ss.Checkpoints(folder / name, step, loader, box, **options):
                    for batch in loader.repeat(steps=until):
                        step(batch)
                        if counts:
                            box.state["sum"] += run.rank + 1
                            box.state["seen"][run.rank] = batch.step
                found[name] = box.state["rank"], box.state["sum"].item(), box.state["seen"]
            except ss.PromiseError as refusal:
                found[name] = refusal.causes
    return found


def test_each_rank_gets_its_own_state_back(tmp_path):
    run_on(2, keep_by_rank, tmp_path, 2)
    assert run_on(2, keep_by_rank, tmp_path, 3) == [
        {"all": (0, 3, {0: 2}), "main": (0, 3, {0: 2})},
        {"all": (1, 6, {1: 2}), "main": (1, 0, {})},
    ]
    assert keep_by_rank(tmp_path, 4) == {"all": ("lost-state",), "main": (0, 4, {0: 3})}
    assert keep_by_rank(tmp_path, 4, allow_changes=["objects"])["all"] == (0, 4, {0: 3})
