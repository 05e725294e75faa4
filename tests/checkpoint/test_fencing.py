"""A host that was frozen in the middle of a save wakes after a later round of its job has gone on."""

import json
import os
import signal
import socket
import threading

import pytest
import torch

import samestep as ss
from samestep.checkpoint.store.folder import Folder
from samestep.runtime import link
from support.processes import Job, run_on


def in_round(number):
    """As under a launcher that never learns that it is lost, and so confirms everything."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    os.environ[link.VARIABLE] = json.dumps([theirs.detach(), os.getppid(), ["ab12", number, True, {}, None]])

    def answer():
        for message, _ in link.messages(ours):
            if message["kind"] in ("confirm", "list", "sync"):
                link.send(ours, {"kind": "end"})

    threading.Thread(target=answer, daemon=True).start()


def train(folder, number, steps, freezes_in=None):
    if number:
        in_round(number)
    if freezes_in:
        method = getattr(Folder, freezes_in)

        def frozen(self, name, *rest):
            if "000000002" in str(name) and "manifest" not in str(name):
                print("freezing", flush=True)
                os.kill(os.getpid(), signal.SIGSTOP)
            method(self, name, *rest)

        setattr(Folder, freezes_in, frozen)
    with ss.init(seed=1, device="cpu"):
        model = torch.nn.Linear(4, 1)
        step = ss.Step(model, torch.optim.Adam(model.parameters()), lambda model, x: model(x).square().mean())
        loader = ss.Loader(torch.randn(8, 4), batch_size=2, micro_batches=2)
        with ss.Checkpoints(folder, step, loader, every=1) as checkpoints:
            for batch in loader.repeat(steps=steps):
                step(batch)
                checkpoints.maybe_save()
                checkpoints.wait()
        return ss.digest(model), checkpoints.resumed_from


def files_of(folder, slot):
    return {path.name: path.read_bytes() for path in (folder / str(slot)).glob("*[!l]")}


@pytest.mark.parametrize("moment", ["begin", "write", "finish"])
def test_it_changes_nothing_that_the_later_round_has_written(tmp_path, moment):
    with Job(1, train, tmp_path, 1, 9, moment) as lost:
        lost.wait_for("freezing")
        digest, resumed_from = run_on(2, train, tmp_path, 2, 2)[0]
        newest = Folder(tmp_path).published()[-1]
        before = files_of(tmp_path, newest)
        os.kill(lost.processes[0].pid, signal.SIGCONT)
        assert "CheckpointError" in lost.wait()[0].error
    assert (resumed_from, newest.step) == (1, 2) and files_of(tmp_path, newest) == before
    assert run_on(1, train, tmp_path, 0, 2) == [(digest, 2)]
