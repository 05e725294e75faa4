"""Scripts with more than one thing to resume, under a `samestep launch` that restarts them."""

import pytest

from support.processes import samestep

pytestmark = pytest.mark.slow

DYING = """
import os, signal, sys, time, torch
from pathlib import Path
import samestep as ss

def die_once(when):
    time.sleep(0.02)
    if when and sys.argv[1:] and not Path("died").exists():
        Path("died").touch()
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
"""
SWEEP = """
import lightning as L
from samestep.lightning import SamestepStrategy

class Model(L.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.layer, self.rate = torch.nn.Linear(2, 1), rate
    def training_step(self, x):
        return self.layer(x).square().mean()
    def on_train_batch_start(self, *_):
        die_once(self.rate == 0.05 and self.global_step == 17)
    def on_train_epoch_end(self):
        self.log("score", float(self.current_epoch != 1))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)

for rate in (0.01, 0.05):
    if not (done := Path(f"{rate}.done")).exists():
        L.seed_everything(1)
        saver = L.pytorch.callbacks.ModelCheckpoint(monitor="score")
        trainer = L.Trainer(strategy=SamestepStrategy(), max_epochs=5, callbacks=[saver])
        trainer.fit(model := Model(rate), torch.utils.data.DataLoader(torch.randn(10, 2), 2))
        done.write_text(f"{ss.digest(model)} {Path(saver.best_model_path).name}")
"""
FOLDS = """
import lightning as L
from samestep.lightning import SamestepStrategy

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, x):
        return self.layer(x).square().mean()
    def validation_step(self, x):
        self.log("score", self.layer(x).square().mean())
    def on_train_batch_start(self, *_):
        die_once(fold == 1 and self.global_step == 12)
    def on_train_end(self):
        self.layer.weight.data *= 2
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

for fold in range(2):
    L.seed_everything(fold)
    saver = L.pytorch.callbacks.ModelCheckpoint(FOLDER, save_last=True, enable_version_counter=False)
    trainer = L.Trainer(strategy=SamestepStrategy(), callbacks=[saver], **LIMIT)
    loader = torch.utils.data.DataLoader(torch.randn(10, 2), 2)
    trainer.fit(model := Model(), loader, loader)
    Path(f"{fold}.done").write_text(f"{ss.digest(model)} {trainer.callback_metrics['score'].item()}")
"""
STAGES = """
import transformers
from samestep.hf import Trainer

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}

transformers.set_seed(1)
best = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True, "greater_is_better": True}
args = transformers.TrainingArguments("out", max_steps=12, save_steps=4, use_cpu=True, **best)
data = [{"x": x, "labels": x[:1]} for x in torch.randn(16, 2)]
trainer = Trainer(model := Model(2, 1), args, train_dataset=data, eval_dataset=data)
for stage in range(2):
    trainer.train()
    Path(f"{stage}.done").write_text(ss.digest(model))
die_once(True)
"""
NUMBERED = """
from accelerate.utils import ProjectConfiguration, set_seed
from samestep.accelerate import Accelerator

set_seed(1)
naming = ProjectConfiguration("out", automatic_checkpoint_naming=True, total_limit=2)
accelerator, model = Accelerator(cpu=True, project_config=naming), torch.nn.Linear(2, 1)
parts = model, torch.optim.Adam(model.parameters()), torch.utils.data.DataLoader(torch.randn(10, 2), 2)
model, optimizer, loader = accelerator.prepare(*parts)
for epoch in range(5):
    for x in loader:
        accelerator.backward(model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    accelerator.save_state()
    die_once(epoch == 2)
Path("model.done").write_text(f"{ss.digest(model)} {sorted(os.listdir('out/checkpoints'))}")
"""
ONE_INSIDE = """
with ss.init(seed=1, device="cpu"):
    model = torch.nn.Linear(2, 1)
    step = ss.Step(model, torch.optim.Adam(model.parameters()), lambda model, x: model(x).square().mean())
    loader = ss.Loader(torch.randn(10, 2), batch_size=2, micro_batches=1)
    with ss.Checkpoints("a", step, loader) as checkpoints:
        for batch in loader.repeat(steps=50):
            step(batch)
            if batch.step == 5:
                with ss.Checkpoints("b", torch.nn.Linear(1, 1)):
                    pass
            die_once(batch.step == 38)
            checkpoints.maybe_save()
    assert not sys.argv[1:] or checkpoints.resumed_from > 5
    Path("model.done").write_text(ss.digest(model))
"""
TWO_AT_ONCE = """
with ss.init(seed=1, device="cpu"):
    model = torch.nn.Linear(2, 1)
    average = torch.optim.swa_utils.AveragedModel(model)
    step = ss.Step(model, torch.optim.Adam(model.parameters()), lambda model, x: model(x).square().mean())
    loader = ss.Loader(torch.randn(10, 2), batch_size=2, micro_batches=1)
    first, second = ss.Checkpoints("a", step, loader, every=10), ss.Checkpoints("b", average, every=10)
    with first, second:
        for batch in loader.repeat(steps=50):
            step(batch)
            average.update_parameters(model)
            die_once(batch.step == 38)
            first.maybe_save(), second.maybe_save()
    assert first.resumed_from == second.resumed_from == (30 if sys.argv[1:] else None)
    Path("average.done").write_text(ss.digest(average))
"""
SCRIPTS = {
    "a sweep that skips": SWEEP,
    "fits in one folder": FOLDS.replace("FOLDER", "'saved'").replace("**LIMIT", "max_epochs=3"),
    "fits in their own": FOLDS.replace("FOLDER", "str(fold)").replace("**LIMIT", "max_epochs=3"),
    "fits of some steps": FOLDS.replace("FOLDER", "str(fold), every_n_train_steps=5").replace(
        "**LIMIT", "max_steps=15"
    ),
    "two calls of train": STAGES,
    "numbered folders": NUMBERED,
    "two Checkpoints": TWO_AT_ONCE,
    "a brief second one": ONE_INSIDE,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_goes_on_as_it_would_have(tmp_path, name):
    (script := tmp_path / "script.py").write_text(DYING + SCRIPTS[name])
    results = []
    for folder, arguments in [(tmp_path / "undisturbed", []), (tmp_path / "killed", ["dies"])]:
        folder.mkdir()
        done = samestep("launch", "--max-restarts", 1, script, *arguments, cwd=folder)
        assert (done.returncode, (folder / "died").exists()) == (0, bool(arguments)), done.stderr
        results.append({path.name: path.read_text() for path in folder.glob("*.done")})
    assert results[0] == results[1] != {}
