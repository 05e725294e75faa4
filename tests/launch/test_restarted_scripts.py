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


@pytest.mark.parametrize("text", [SWEEP, TWO_AT_ONCE], ids=["a sweep that skips", "two Checkpoints"])
def test_each_goes_on_as_it_would_have(tmp_path, text):
    (script := tmp_path / "script.py").write_text(DYING + text)
    results = []
    for folder, arguments in [(tmp_path / "undisturbed", []), (tmp_path / "killed", ["dies"])]:
        folder.mkdir()
        done = samestep("launch", "--max-restarts", 1, script, *arguments, cwd=folder)
        assert (done.returncode, (folder / "died").exists()) == (0, bool(arguments)), done.stderr
        results.append({path.name: path.read_text() for path in folder.glob("*.done")})
    assert results[0] == results[1] != {}
