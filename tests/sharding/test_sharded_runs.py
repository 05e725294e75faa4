"""Sharded models under the rest of samestep: memory, stalls, graph mode, `verify` and `replay`."""

import runpy
import sys
import textwrap

import pytest
import torch
from torch import nn

import samestep as ss
from support import faults
from support.processes import ROOT, agreed_on, outcomes_on, run_on, samestep
from support.sharded import Decoder, adamw, build, trained
from support.workloads import classification_loss, course, points


def blocks_held():
    """The most blocks that had weights, and that had gradients, when any block ran forward or backward."""
    with ss.init(device="cpu"):
        model = ss.shard(nn.Sequential(*(nn.Linear(8, 8) for _ in range(8))))
        whole, counts = {}, []

        def count(*_):
            weights = sum(weight.untyped_storage().nbytes() > 0 for weight in whole.values())
            counts.append((weights, sum(weight.grad is not None for weight in whole.values())))

        def look(block, inputs):
            whole[block] = block.weight
            block.weight.register_hook(count)
            count()

        for block in model:
            block.register_forward_pre_hook(look)
        step = ss.Step(model, adamw(model), classification_loss)
        course(step, ss.Loader(points(), batch_size=8, micro_batches=4), 1)
        count()
        return [max(each) for each in zip(*counts, strict=True)], counts[-1], len(whole)


def distilled(sharded):
    with ss.init(seed=5, device="cpu", strict=True, debug=True):
        teacher = Decoder().requires_grad_(False).eval()
        teacher = ss.shard(teacher) if sharded else teacher

        def loss_fn(model, micro_batch):
            return (model(micro_batch[0]) - teacher(micro_batch[0])).square().mean()

        return trained(sharded, 3, loss_fn=loss_fn, micro_batches=3)


def held_and_distilled():
    return blocks_held(), distilled(True)


def test_blocks_are_held_one_at_a_time_and_a_teacher_may_be_sharded_too():
    ((weights, gradients), at_the_end, blocks), distillation = agreed_on(2, held_and_distilled)
    assert blocks == 8 and 1 <= weights <= 2 and gradients <= 1
    assert at_the_end == (0, 0)
    assert distillation == agreed_on(1, distilled, False)


def stall():
    with faults.init(timeout=3) as run:
        step, loader = build(True, micro_batches=2)
        run.barrier()
        if run.rank == 1:
            step.model.blocks[1].register_forward_hook(
                lambda *_: faults.a_long_nap() if loader.step > 1 else None
            )
        course(step, loader)


@pytest.mark.slow
def test_a_stall_between_two_blocks_is_reported():
    healthy, _ = outcomes_on(2, stall)
    assert healthy.status == 1 and "Traceback" not in healthy.output, healthy.output
    assert all(text in healthy.output for text in ("rank 1 (host ", "a_long_nap", "The job ends."))


class OnlyCompiled(nn.Linear):
    def forward(self, hidden):
        # No assert, since a check runs one micro-batch eagerly, and drops its result.
        factor = 1.0 if torch.compiler.is_compiling() else float("nan")
        return factor * hidden + nn.functional.dropout(super().forward(hidden).tanh())


def compiled():
    with ss.init(device="cpu", mode="graph", strict=True):
        model = ss.shard(nn.Sequential(*(OnlyCompiled(8, 8) for _ in range(4))))
        step = ss.Step(model, adamw(model), classification_loss)
        found = course(step, ss.Loader(points(), batch_size=15, micro_batches=3), 3)
        assert step.updates == 3
        return found


@pytest.mark.slow
def test_graph_mode(tmp_path):
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    assert agreed_on(1, compiled, env=env) == agreed_on(2, compiled, env=env)


SCRIPT = f"""
    import sys
    sys.path.insert(0, {str(ROOT / "tests")!r})
    import samestep as ss
    from support.sharded import build

    with ss.init(device="cpu"):
        step, loader = build(True, micro_batches=3)
        with ss.Checkpoints(sys.argv[1], step, loader, every=3) as checkpoints:
            for batch in loader.repeat(steps=8):
                step(batch)
                checkpoints.maybe_save()
"""


def run_script(path, folder):
    sys.argv = [str(path), str(folder)]
    runpy.run_path(str(path))


@pytest.mark.slow
def test_verify_and_replay(tmp_path):
    (script := tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    run_on(2, run_script, script, tmp_path / "run")
    done = samestep("verify", script, tmp_path / "run")
    assert done.returncode == 0 and done.stdout.count("same") >= 2, done.stdout + done.stderr
    done = samestep("replay", "--step", 7, script, tmp_path / "run")
    assert "CONFIRMED: step 7 matches" in done.stdout, done.stdout + done.stderr
