"""Each feature gives the same bits on any number of processes. One that fails hides no other."""

import pickle
import tempfile
from functools import cache
from pathlib import Path

import pytest
from features import FEATURES, NATIVE_FEATURES, each_course
from on_gpu import DEVICE, GPUS, marks, on_one_gpu

from support.processes import outcomes_on

pytestmark = marks
NAMES = (*FEATURES, *NATIVE_FEATURES)
# So many jobs in a row that finish no feature have one cause.
HOPELESS = 3


def record(folder, names, **options):
    for run, name, found in each_course(DEVICE, names, timeout=45, **options):
        assert all(other == found for other in run.gather(found)), name
        if run.is_main:
            Path(folder, str(NAMES.index(name))).write_bytes(pickle.dumps(found))
        run.barrier()


@cache
def courses(hosts, backend="auto", shared=True):
    """By feature, its course or the failure of its job. Another job goes on after a failure."""
    found, failures = {}, 0
    with tempfile.TemporaryDirectory() as folder:
        while left := [name for name in NAMES if name not in found]:
            job = (on_one_gpu, record) if shared else (record,)
            try:
                ranks = outcomes_on(len(hosts), *job, folder, left, hosts=hosts, backend=backend)
                failure = "\n".join(f"rank {r}, status {o.status}:\n{o.output}" for r, o in enumerate(ranks))
                found["the end"] = AssertionError(failure) if any(o.status for o in ranks) else None
            except AssertionError as hang:
                found["the end"] = hang
            done = {NAMES[int(file.name)]: pickle.loads(file.read_bytes()) for file in Path(folder).iterdir()}
            failures = 0 if done.keys() & left else failures + 1
            failed = [name for name in left if name not in done][: None if failures == HOPELESS else 1]
            found |= done | dict.fromkeys(failed, found["the end"])
    return found


def course(name, *job):
    if isinstance(found := courses(*job)[name], AssertionError):
        pytest.fail(str(found)[-8000:], pytrace=False)
    return found


@pytest.mark.parametrize("name", NAMES)
def test_one_process(name):
    assert course(name, "a")


@pytest.mark.parametrize("name", ["vision", "stream"])
def test_workers_change_no_bit(name):
    assert course(f"{name}, with workers", "a") == course(name, "a")


@pytest.mark.parametrize("name", [*NAMES, "the end"])
@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_nccl_between_ranks_on_one_gpu(hosts, name):
    assert course(name, hosts) == course(name, "a")


@pytest.mark.parametrize("name", NAMES)
def test_gloo_between_ranks_on_one_gpu(name):
    assert course(name, "aa", "gloo") == course(name, "a")


@pytest.mark.skipif(GPUS < 2, reason="there is no second GPU")
def test_nccl_between_gpus():
    assert all(course(name, "a" * min(GPUS, 4), "auto", False) == course(name, "a") for name in NAMES)
