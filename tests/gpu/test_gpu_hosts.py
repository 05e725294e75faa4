"""Restarts from memory, and moving micro-batches by the device's own clock."""

import time

import torch
from on_gpu import DEVICE, marks, on_one_gpu

import samestep as ss
from support.cluster import digest_in
from support.processes import agreed_on, run_on, samestep

pytestmark = marks

SCRIPT = """
import os, signal, sys, time, torch
import samestep as ss

with ss.init(seed=1, device=sys.argv[1]) as run:
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    model.to(run.device)
    step = ss.Step(model, torch.optim.Adam(model.parameters()), lambda model, x: model(x).square().mean())
    loader = ss.Loader(torch.randn(50, 4), batch_size=12, micro_batches=3)
    with ss.Checkpoints(sys.argv[2], step, loader) as checkpoints:
        for batch in loader.repeat(steps=40):
            step(batch)
            time.sleep(0.03)
            if sys.argv[2] == "killed" and batch.step == 30 and checkpoints.resumed_from is None:
                os.kill(os.getpid(), signal.SIGKILL)
            checkpoints.maybe_save()
    run.print("digest", ss.digest(model))
"""


def test_a_killed_process_goes_on_from_memory(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    whole, killed = (
        samestep("launch", "--max-restarts", 1, "script.py", DEVICE, name, cwd=tmp_path)
        for name in ("whole", "killed")
    )
    assert " in memory, on 1 process" in killed.stderr, killed.stderr
    assert digest_in(killed.stdout) == digest_in(whole.stdout)


def train_beside_a_slow_device(last=None):
    """Until the split has changed, which may take any number of steps."""
    with ss.init(seed=1, device=DEVICE) as run:

        def loss_fn(model, x):
            if run.rank and DEVICE == "cuda":
                torch.cuda._sleep(10**8)  # The host does not wait for it.
            elif run.rank:
                time.sleep(0.05)
            return model(x).square().mean()

        model = torch.nn.Linear(4, 1).to(run.device)
        step = ss.Step(model, torch.optim.Adam(model.parameters()), loss_fn)
        for batch in ss.Loader(torch.randn(48, 4), batch_size=12, micro_batches=6).repeat(steps=200):
            step(batch)
            if len(batch) != 6 // run.world_size or batch.step == last:
                break
        return batch.step, ss.digest(model), len(batch)


def test_a_slow_device_gets_fewer_micro_batches():
    _, (last, digest, count) = run_on(2, on_one_gpu, train_beside_a_slow_device)
    assert count < 3
    assert agreed_on(1, train_beside_a_slow_device, last)[1] == digest
