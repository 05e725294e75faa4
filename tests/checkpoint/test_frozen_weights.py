"""`save_frozen=False`: small checkpoints that resume to the same bits."""

import pytest
import torch

import samestep as ss
from samestep.checkpoint.convert.export import export
from samestep.weights.plain import load_weights
from support.processes import agreed_on
from support.workloads import Language, sentences, token_loss


def adapt(folder, steps, *, base_shift=0.0, thawed=(), edited=(), save_frozen=False):
    """The tied embedding is frozen but for the steps in `thawed`. Plain SGD keeps no state that shows it."""
    with ss.init(seed=5, device="cpu"):
        model = Language()
        model.embedding.requires_grad_(False).weight.add_(base_shift)
        step = ss.Step(model, torch.optim.SGD(model.parameters(), lr=0.1), token_loss)
        loader = ss.Loader(sentences(), batch_size=16, micro_batches=4)
        with ss.Checkpoints(folder, step, loader, keep=1, save_frozen=save_frozen):
            for batch in loader.repeat(steps=steps):
                model.embedding.requires_grad_(batch.step in thawed)
                step(batch)
                if batch.step in edited:
                    model.embedding.weight.data.mul_(0.5)
        return ss.digest(model)


def adapt_in_each_loop(folder, steps, **options):
    loops = {"plain": {}, "thawed": {"thawed": [2]}, "edited": {"edited": [2]}}
    return {name: adapt(folder / name, steps, **loop, **options) for name, loop in loops.items()}


def test_resumes_to_the_same_bits(tmp_path):
    expected = agreed_on(1, adapt_in_each_loop, tmp_path / "whole", 8, save_frozen=True)
    for size, steps in [(2, 2), (3, 4), (1, 6)]:
        agreed_on(size, adapt_in_each_loop, tmp_path / "parts", steps)
    assert agreed_on(2, adapt_in_each_loop, tmp_path / "parts", 8, save_frozen=True) == expected


def test_the_base_is_left_out_and_must_not_change(tmp_path):
    adapt(tmp_path / "run", 1)
    export(str(tmp_path / "run"), str(tmp_path / "out.safetensors"), None, None, (warnings := []).append)
    assert {name.split(".")[0] for name in load_weights(tmp_path / "out.safetensors")} == {"body"}
    assert "leaves out 2 frozen" in warnings[0]
    with pytest.raises(ss.CheckpointError, match=r"frozen parameter embedding\.weight is not as it was"):
        adapt(tmp_path / "run", 2, base_shift=1e-3)
