"""The usual loop for Accelerate: on any number of processes, across a resume, and beside the stock one."""

import os

import accelerate
import pytest

from support.accelerate_cases import distance, usual_loop
from support.processes import run_on

CASES = {
    "accumulating": {"micro_batches": 4},
    "unscaled schedule": {"micro_batches": 4, "schedule": "unscaled", "saves_on_main": False},
    "no accumulate": {"micro_batches": 3, "accumulation": 1, "accumulates": False, "workers": 1},
    "all of it accumulation": {"micro_batches": 3, "accumulation": 3},
    "bf16": {"micro_batches": 3, "mixed_precision": "bf16"},
    "split": {"micro_batches": 4, "size": 8, "split": True},
}
# In an epoch, at its end, and just before its short last step.
RESUMES = [(2, "method"), (5, "method"), (7, "continue"), (4, "continue"), (8, "function"), (9, "nothing")]


def run_case(options, *arguments, **more):
    options = dict(options)
    if options.pop("split", False):
        options["dataloader_config"] = accelerate.DataLoaderConfiguration(split_batches=True)
    return usual_loop(*arguments, **options, **more)


def all_cases(root):
    return {name: run_case(options, os.path.join(root, name)) for name, options in CASES.items()}


def all_resumes(root):
    found = {(name, 13): run_case(options, os.path.join(root, name), 13) for name, options in CASES.items()}
    for step, skipping in RESUMES:
        folder = os.path.join(root, "accumulating")
        found["accumulating", step] = run_case(CASES["accumulating"], folder, step, skipping=skipping)
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = {size: str(tmp_path_factory.mktemp("runs")) for size in (1, 2, 3)}
    return {size: run_on(size, all_cases, folders[size]) for size in folders}, folders


@pytest.mark.parametrize("name", CASES)
def test_weights_rates_and_logs_are_the_same_on_any_number_of_processes(runs, name):
    expected = runs[0][1][0][name]
    for found in (each[name] for size in (2, 3) for each in runs[0][size]):
        assert found.digest == expected.digest
        assert (found.rates, found.norms, found.held_out) == (
            expected.rates,
            expected.norms,
            expected.held_out,
        )
        assert found.losses == pytest.approx(expected.losses, rel=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_the_usual_division_gives_the_steps_and_each_sample_is_gathered_once(runs, name):
    for found in (each[name] for ranks in runs[0].values() for each in ranks):
        assert len(found.losses) == 3 * found.per_epoch
        assert found.turns == [1, 1, 1]
        assert found.held_out[0][1] == list(range(11))


@pytest.mark.parametrize(("saved_on", "size"), [pytest.param(2, 3, marks=pytest.mark.slow), (3, 1)])
def test_a_resume_goes_on_where_the_save_was_however_the_script_skips(runs, saved_on, size):
    for (name, step), found in run_on(size, all_resumes, runs[1][saved_on])[-1].items():
        expected = runs[0][1][0][name]
        assert found.digest == expected.digest, (name, step)
        assert found.rates == {n: rate for n, rate in expected.rates.items() if n > step}


def beside_stock(**options):
    return usual_loop(random=False, **options)


@pytest.mark.parametrize(("ranks", "count"), [(1, 78), (2, 80)])
def test_it_is_the_stock_run_with_that_many_micro_batches(ranks, count):
    stock = run_on(ranks, beside_stock, stock=True, count=count)[0]
    ours = run_on(2, beside_stock, micro_batches=2 * ranks, count=count)[0]
    assert distance(ours.weights, stock.weights) < 1e-6
    assert ours.rates == stock.rates
    assert ours.losses == pytest.approx(stock.losses, rel=1e-5)
    assert ours.norms == pytest.approx(stock.norms, rel=1e-5)
    if ranks == 1:  # On two, the stock loader fills the last batch up with samples that it has had.
        assert ours.held_out[2][0] == pytest.approx(stock.held_out[2][0], rel=1e-5)
