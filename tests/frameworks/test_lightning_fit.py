"""SamestepStrategy on any number of processes, and beside Lightning's own strategies."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch

from support.lightning_cases import Classifier, Data, Gan, fit, trainer_for
from support.processes import run_on


def cases():
    stopping = pl.callbacks.EarlyStopping("val_loss", min_delta=10, patience=2)
    return {
        "by step": {"gradient_clip_val": 0.5},
        "by epoch": {
            "make_module": partial(Classifier, schedule="epoch"),
            "data": Data(num_workers=1, drop_last=True),
        },
        "plateau": {
            "make_module": partial(Classifier, schedule="val_loss"),
            "callbacks": [stopping],
            "max_epochs": 9,
        },
        "limits": {
            "limit_train_batches": 4,
            "limit_val_batches": 5,
            "val_check_interval": 2,
            "max_steps": 11,
        },
        "accumulating": {
            "accumulate_grad_batches": 2,
            "gradient_clip_val": 0.01,
            "gradient_clip_algorithm": "value",
        },
        "bf16": {"precision": "bf16-mixed", "micro_batches": 3},
        "bf16 weights": {"precision": "bf16-true"},
        "sync_batchnorm": {"sync_batchnorm": True},
        "stream": {"make_module": partial(Classifier, schedule="epoch"), "data": Data(stream=True)},
        "GAN": {"make_module": Gan},
        "GAN, sync_batchnorm": {"make_module": Gan, "sync_batchnorm": True, "micro_batches": 3},
    }


QUICK = ("by step", "limits", "GAN")


def all_cases(folder, names):
    return {name: fit(folder, **cases()[name]) for name in names}


def run_cases(folders, names):
    return {size: run_on(size, all_cases, str(folders.mktemp("runs")), names) for size in (1, 3)}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return run_cases(tmp_path_factory, QUICK)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return run_cases(tmp_path_factory, list(cases()))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in cases()]
)
def test_weights_and_logs_are_the_same_on_any_number_of_processes(request, name):
    runs = request.getfixturevalue("quick" if name in QUICK else "runs")
    expected = runs[1][0][name]
    assert runs[3][0][name].rows == expected.rows
    for found in (each[name] for each in runs[3]):
        assert (found.digest, found.metrics, found.steps) == (
            expected.digest,
            expected.metrics,
            expected.steps,
        )


@pytest.mark.slow
def test_each_sample_counts_once_and_the_settings_count_steps(runs):
    found = runs[3][1]
    assert (found["by step"].metrics["rows"], found["by step"].metrics["val_rows"]) == (78, 23)
    assert found["by step"].metrics["val_order"] == sum(n * n for n in range(23))
    assert (found["by epoch"].metrics["rows"], found["limits"].metrics["val_rows"]) == (76, 15)
    steps = {
        "by step": 15,
        "plateau": 15,
        "limits": 11,
        "accumulating": 15,
        "bf16": 21,
        "stream": 15,
        "GAN": 30,
    }
    assert {name: found[name].steps for name in steps} == steps


def plain(kind, **options):
    return partial(Gan, random=False) if kind == "GAN" else partial(Classifier, random=False, **options)


def beside_stock(folder, size, **options):
    made = {
        "by step": {"make_module": plain("", norm=False), "gradient_clip_val": 0.3},
        "plateau": {"make_module": plain("", norm=False, schedule="val_loss"), "val_check_interval": 2},
        "GAN": {"make_module": plain("GAN")},
        "sync_batchnorm": {"make_module": plain(""), "sync_batchnorm": not options.get("stock")},
    }
    return {
        name: fit(folder, data=Data(size=size, random=False), **each, **options)
        for name, each in made.items()
    }


def close(found, expected):
    return found == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_it_is_the_stock_run_on_one_device_with_the_whole_batch(tmp_path):
    stock = run_on(1, beside_stock, str(tmp_path), 16, stock=True)[0]
    for name, ours in run_on(2, beside_stock, str(tmp_path), 4)[0].items():
        assert ours.weights == pytest.approx(stock[name].weights, abs=1e-5), name
        assert (ours.steps, ours.rates) == (stock[name].steps, stock[name].rates)
        assert [step for step, _ in ours.rows] == [step for step, _ in stock[name].rows]
        for (_, found), (_, expected) in zip(ours.rows, stock[name].rows, strict=True):
            assert close(found, expected), name


def accumulating(folder, **options):
    settings = {"accumulate_grad_batches": 4, "limit_train_batches": 16, "val_check_interval": 8}
    return fit(folder, plain("", norm=False), Data(80, random=False), **settings, **options)


def test_on_one_process_it_takes_the_accumulation_for_its_micro_batches(tmp_path):
    (stock,), (ours,) = (
        run_on(1, accumulating, str(tmp_path), **each) for each in ({"stock": True}, {"micro_batches": None})
    )
    assert ours.weights == pytest.approx(stock.weights, abs=1e-5)
    validated = [[step for step, row in each.rows if "val_loss" in row] for each in (ours, stock)]
    assert (ours.steps, validated[0]) == (stock.steps, validated[1]) == (12, [1, 3, 5, 7, 9, 11])


class Counting(Classifier):
    """Its validation keeps a tally that samestep knows nothing of."""

    right = 0

    def validation_step(self, batch, batch_idx):
        self.right += int((self.layers(batch[0]).argmax(1) == batch[1]).sum())

    def on_validation_epoch_end(self):
        self.log("right", float(self.right), sync_dist=True, reduce_fx="sum")


class Pairs(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_predict_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, dataloader_idx=0):
        self.seen.append((dataloader_idx, batch_idx, batch[2].tolist(), len(outputs)))


def evaluations(folder, **options):
    pl.seed_everything(3, verbose=False)
    module, counting, pairs, data = Classifier(), Counting(), Pairs(), Data()
    trainer = trainer_for(folder, None, callbacks=[pairs], **options)
    both = trainer.predict(module, [data.val_dataloader(), Data(stream=True).val_dataloader()])
    return {
        "validate": trainer.validate(module, data, verbose=False),
        "test": trainer.test(module, Data(stream=True), verbose=False),
        "predict": [torch.cat(each).tolist() for each in both],
        "pairs": pairs.seen,
        "tally": trainer.validate(counting, data, verbose=False),
    }


def test_validate_test_and_predict_give_every_process_what_one_stock_process_gets(tmp_path):
    (stock,), (alone,) = (run_on(1, evaluations, str(tmp_path), stock=each) for each in (True, False))
    assert run_on(3, evaluations, str(tmp_path)) == [alone] * 3
    assert all(alone[name] == stock[name] for name in ("predict", "pairs", "tally"))
    assert all(close(alone[name][0], stock[name][0]) for name in ("validate", "test"))
