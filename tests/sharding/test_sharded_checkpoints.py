"""Sharded and unsharded runs share their checkpoints, their weight files and their trainer."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import samestep as ss
from samestep.checkpoint.convert.export import export
from support.processes import agreed_on
from support.sharded import Decoder, build
from support.workloads import course, token_loss

STEPS = 4


def frozen_base():
    model = Decoder()
    model.blocks[:2].requires_grad_(False)
    return model


CASES = {
    "plain": ({}, {}),
    "masters": ({"model": lambda: Decoder().bfloat16()}, {}),
    "left out": ({"model": frozen_base}, {"save_frozen": False}),
    "chunks": ({"model": partial(Decoder, vocabulary=200_003), "micro_batches": 3}, {}),
}


def train_until(folder, steps, sharded):
    digests = {}
    with ss.init(seed=5, device="cpu", strict=True):
        for name, (options, saving) in CASES.items():
            step, loader = build(sharded, **options)
            with ss.Checkpoints(folder / name, step, loader, **saving):
                for batch in loader.repeat(steps=steps):
                    step(batch)
            digests[name] = ss.digest(step.model)
    return digests


def test_a_run_goes_from_sharded_to_unsharded_and_back(tmp_path):
    unbroken = agreed_on(1, train_until, tmp_path / "unbroken", STEPS, False)
    for processes, steps, sharded in [(3, 1, True), (1, 2, False), (2, STEPS, True)]:
        digests = agreed_on(processes, train_until, tmp_path / "broken", steps, sharded)
    assert digests == unbroken
    export(str(tmp_path / "broken/plain"), str(tmp_path / "weights.safetensors"), None, None, pytest.fail)
    model = Decoder()
    model.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    assert ss.digest(model) == unbroken["plain"]


def test_a_resume_with_other_blocks_warns(run, tmp_path):
    def go_on(blocks, steps):
        step, loader = build(False, model=lambda: ss.shard(Decoder(), blocks))
        with ss.Checkpoints(tmp_path, step, loader):
            course(step, loader, steps)

    go_on(None, 1)
    with pytest.warns(UserWarning, match="sharding was 3 of Block and is now 3 of LayerNorm"):
        go_on("LayerNorm", 2)


def fit(folder, sharded, steps):
    with ss.init(seed=5, device="cpu", strict=True):
        step, loader = build(sharded, micro_batches=3)
        validation = build(False, micro_batches=3)[1]
        average = ss.hooks.EMAHook(0.5)
        hooks = [
            average,
            ss.hooks.CheckpointHook(folder),
            ss.hooks.EvaluationHook(interval=2, by_epoch=False),
            ss.hooks.BestCkptSaverHook(restore_best=steps == STEPS),
        ]
        trainer = ss.Trainer(step, loader, val_loader=validation, hooks=hooks)
        trainer.fit(steps=steps)
        state = step.state_dict()
        again = build(not sharded, micro_batches=3)[0]
        again.load_state_dict(state)
        assert ss.digest(again.model) == ss.digest(step.model)
        rows = ss.predict(step.model, validation, lambda model, micro_batch: model(micro_batch[0])[:, 0, 0])
        loss = ss.evaluate(step.model, validation, lambda *given: {"loss": token_loss(*given)})["loss"]
        return ss.digest(step.model), rows.tolist(), loss


@pytest.mark.slow
def test_the_trainer_averages_keeps_the_best_and_resumes(tmp_path):
    agreed_on(3, fit, tmp_path / "broken", True, 2)
    digest, rows, loss = agreed_on(2, fit, tmp_path / "broken", True, STEPS)
    assert (digest, rows, loss) == agreed_on(1, fit, tmp_path / "unbroken", True, STEPS)
    _, plain_rows, plain_loss = agreed_on(1, fit, tmp_path / "plain", False, STEPS)
    torch.testing.assert_close((rows, loss), (plain_rows, plain_loss), rtol=1e-4, atol=1e-5)
    best = Decoder()
    best.load_state_dict(load_file(tmp_path / "broken/best.safetensors"))
    assert ss.digest(best) == digest
