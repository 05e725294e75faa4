"""A host is frozen before each change of a file in turn, and wakes after a later round has saved."""

import json
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from itertools import count

import pytest
import torch

import samestep as ss
from samestep.checkpoint.save.step_record import RECORD
from samestep.runtime import link
from samestep.weights.plain import save_weights
from support.processes import free_port, run_on

pytestmark = pytest.mark.slow

CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "shutil.rmtree", "open"}
DATA = torch.arange(32.0).view(16, 2) / 32


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def under_transformers(folder, steps):
    import transformers

    from samestep.hf import Trainer

    class Ending(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step >= steps

    saving = {"save_steps": 1, "save_total_limit": 1}
    args = transformers.TrainingArguments(folder, max_steps=9, use_cpu=True, disable_tqdm=True, **saving)
    trainer = Trainer(
        model := Model(2, 1), args, train_dataset=[{"x": x} for x in DATA], callbacks=[Ending()]
    )
    trainer.train(any(folder.glob("checkpoint-*")))
    return model


def under_lightning(folder, steps, save_last=True):
    import lightning as L

    from samestep.lightning import SamestepStrategy

    class Module(L.LightningModule):
        def training_step(self, x):
            return self.model(x)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    (module := Module()).model, last = Model(2, 1), folder / "last.ckpt"
    saver = L.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_last=save_last)
    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": folder.parent}
    trainer = L.Trainer(
        strategy=SamestepStrategy(), accelerator="cpu", max_steps=steps, callbacks=saver, **quiet
    )
    trainer.fit(module, torch.utils.data.DataLoader(DATA, 2), ckpt_path=last if last.exists() else None)
    return module.model


def with_a_link(folder, steps):
    return under_lightning(folder, steps, "link")


def under_accelerate(folder, steps):
    from samestep.accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Model(2, 1)
    parts = model, torch.optim.Adam(model.parameters()), torch.utils.data.DataLoader(DATA, 2)
    model, optimizer, loader = accelerator.prepare(*parts)
    if (folder / "last").exists():
        accelerator.load_state(folder / "last")
    for x in loader:
        accelerator.backward(model(x)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        accelerator.save_state(folder / "last")
        if optimizer.state[model.weight]["step"] >= steps:
            break
    return model


def with_checkpoints(folder, steps):
    with ss.init(seed=1, device="cpu"):
        model, loader = Model(2, 1), ss.Loader(DATA, batch_size=2, micro_batches=1)
        step = ss.Step(model, torch.optim.Adam(model.parameters()), lambda model, x: model(x)["loss"])
        with ss.Checkpoints(folder, step, loader, every=1, keep=1) as checkpoints:
            for batch in loader.repeat(steps=steps):
                step(batch)
                checkpoints.maybe_save()
                checkpoints.wait()
                save_weights(model.state_dict(), folder / "best.safetensors")
    return model


def start(train, folder, number, steps, freezes_at=None):
    """In a round whose launcher confirms until the process has been frozen."""
    if pid := os.fork():
        return pid
    os.environ["MASTER_PORT"] = str(free_port())
    changes, is_lost = count(), threading.Event()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    os.environ[link.VARIABLE] = json.dumps([theirs.detach(), os.getppid(), ["ab12", number, True, {}, None]])

    def answer():
        for message, _ in link.messages(ours):
            if message["kind"] == "confirm" and is_lost.is_set():
                os._exit(1)
            if message["kind"] in ("confirm", "list", "sync"):
                link.send(ours, {"kind": "end"})

    def freeze(event, arguments):
        if event not in CHANGES or str(folder) not in str(arguments[:2]):
            return
        if (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)) and next(changes) == freezes_at:
            is_lost.set()
            signal.raise_signal(signal.SIGSTOP)

    try:
        threading.Thread(target=answer, daemon=True).start()
        sys.addaudithook(freeze)
        torch.manual_seed(0)
        (folder.parent / "digest").write_text(ss.digest(train(folder, steps)))
        os._exit(0)
    except BaseException:
        is_lost.is_set() or traceback.print_exc()
        os._exit(1)


def finish(train, folder, number, steps):
    assert os.waitpid(start(train, folder, number, steps), 0)[1] == 0, folder
    return (folder.parent / "digest").read_text()


def saved_in(folder):
    """Without the step record, which is a log, and the owner's token, whose loss only stops a round."""
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and {RECORD, ".samestep-owner"}.isdisjoint(path.parts)
    }


def sweep(train, imports, root):
    for name in imports.split():  # Once, and not in each fork.
        __import__(name)
    ss.digest(Model(2, 1))
    expected = {steps: finish(train, root / f"whole-{steps}/saves", 1, steps) for steps in (4, 5)}
    for moment in count():
        (folder := root / f"{moment}/saves").mkdir(parents=True)
        if not os.WIFSTOPPED(os.waitpid(lost := start(train, folder, 1, 2, moment), os.WUNTRACED)[1]):
            break
        earlier = saved_in(folder)
        try:
            assert finish(train, folder, 2, 4) == expected[4], moment
            later = saved_in(folder).items() - earlier.items()
        finally:
            os.kill(lost, signal.SIGCONT)
            os.waitpid(lost, 0)
        assert later and [path for path, _ in later - saved_in(folder).items()] == [], moment
        assert finish(train, folder, 3, 5) == expected[5], moment
    return moment


@pytest.mark.parametrize(
    ("train", "imports"),
    [
        (with_checkpoints, "samestep.checkpoint.checkpoints torch._dynamo"),
        (under_transformers, "samestep.hf.trainer"),
        (under_lightning, "samestep.lightning.strategy torch._dynamo"),
        (with_a_link, "samestep.lightning.strategy torch._dynamo"),
        (under_accelerate, "samestep.accelerate.accelerator torch._dynamo"),
    ],
)
def test_it_changes_nothing_that_the_later_round_has_saved(tmp_path, train, imports):
    for steps in (4, 5):
        (tmp_path / f"whole-{steps}/saves").mkdir(parents=True)
    assert run_on(1, sweep, train, imports, tmp_path, patience=900)[0] > 5


def save_twice(folder, elsewhere):
    tempfile.tempdir = elsewhere
    under_lightning(folder, 1)
    os.link(folder / "last.ckpt", first := folder / "first")
    before = first.read_bytes()
    under_lightning(folder, 2)
    return before == first.read_bytes() != (folder / "last.ckpt").read_bytes()


def test_lightnings_last_file_is_never_written_in_place_where_tmp_is_another_file_system(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        assert os.stat(elsewhere).st_dev != tmp_path.stat().st_dev
        assert run_on(1, save_twice, tmp_path / "saves", elsewhere) == [True]
