"""The timm and detector examples: the same bits on any number of processes, and those of plain PyTorch."""

import runpy

import pytest
import torch

import samestep as ss
from samestep.runtime.rng.streams import Streams
from support.processes import ROOT, run_on, samestep

pytestmark = [pytest.mark.vision, pytest.mark.timeout(1800)]
EXAMPLES = {"timm_classifier.py": "--epochs=2", "detector.py": "--steps=10"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_verify_passes(name, tmp_path):
    result = samestep("verify", "--steps=10", ROOT / "examples" / name, EXAMPLES[name], cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" same") >= 3 and "not checked" not in result.stdout


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_prints_the_same_on_1_and_3_processes(name, tmp_path):
    script = ROOT / "examples" / name
    one, three = (
        samestep("launch", "-n", size, script, EXAMPLES[name], f"--out={size}", cwd=tmp_path)
        for size in (1, 3)
    )
    assert (one.returncode, three.returncode) == (0, 0), one.stderr + three.stderr
    assert "digest " in one.stdout and one.stdout == three.stdout


def plain_step(model, optimizer, loss_fn, batch):
    """Accumulation in plain PyTorch, with samestep's random draws and its order of adding 4 gradients."""
    gradients = []
    with Streams(42) as streams:
        for number, micro_batch in enumerate(batch):
            streams.key("model", batch.step, number, 0)
            loss = loss_fn(model, micro_batch)
            gradients.append(
                torch.autograd.grad(loss[0] if isinstance(loss, tuple) else loss, model.parameters())
            )
    for parameter, a, b, c, d in zip(model.parameters(), *gradients, strict=True):
        parameter.grad = ((a + b) + (c + d)) / 4
    optimizer.step()


def trained(name, *, plain):
    example = runpy.run_path(str(ROOT / "examples" / name))
    with ss.init(seed=42, device="cpu"):
        is_timm = name.startswith("timm")
        model, loader, optimizer, scheduler = example["build"](2) if is_timm else (*example["build"](), None)
        start = [parameter.detach().clone() for parameter in model.parameters()]
        step = None if plain else ss.Step(model, optimizer, example["loss_fn"], scheduler=scheduler)
        for batch in loader.repeat(steps=10):
            if step is not None:
                step(batch)
                continue
            plain_step(model, optimizer, example["loss_fn"], batch)
            if is_timm:
                scheduler.step_update(batch.step + 1)
        assert not all(map(torch.equal, start, model.parameters()))
        return {name: parameter.detach() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_parameters_are_those_of_plain_pytorch(name):
    (plain,), (ours, _) = run_on(1, trained, name, plain=True), run_on(2, trained, name, plain=False)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
