"""Each of TRL's trainers on 1 process, on 2, and resumed from those on 3, or its refusal."""

import importlib
import re
from pathlib import Path

import pytest

from support.processes import ROOT, agreed_on, run_on

# By case, the trainer's name in the manual.
WORKING = {
    **dict.fromkeys(["grpo", "grpo_of_two_steps", "grpo_with_entropy", "grpo_with_lora"], "GRPO"),
    **dict.fromkeys(["grpo_sharded", "grpo_on_a_stream"], "GRPO"),
    "rloo": "RLOO",
    "gkd": "GKD",
    "gkd_sharded": "GKD",
    "distillation": "Distillation",
    "sft": "SFT",
    "dpo": "DPO",
    "kto": "KTO",
    "reward_model": "Reward",
    "cpo": "CPO",
    "orpo": "ORPO",
    "gmpo": "GMPO",
    "online_dpo": "OnlineDPO",
    "sdft": "SDFT",
    "sdpo": "SDPO",
}
REFUSED = {
    "GOLD": "trl.experimental.gold",
    "IWOPD": "trl.experimental.iw_opd",
    "AsyncGRPO": "trl",
    "AsyncDistillation": "trl.experimental.async_distillation",
    "ServerDistillation": "trl.experimental.server_distillation",
}


def outcome(name, folder, accumulation, earlier=None):
    from support import trl_cases
    from support.hf_cases import build, result

    # The same script on any number of processes, but for the first run, which states no micro_batches.
    options = {} if accumulation == 4 or earlier else {"micro_batches": 4}
    trainer = build(getattr(trl_cases, name), folder, accumulation, **options)
    start = [parameter.detach().clone() for parameter in trainer.model.parameters()]
    found = result(trainer, earlier and f"{earlier}/{name}/checkpoint-3")
    assert trainer.args.fsdp or any(
        (a != b).any() for a, b in zip(start, trainer.model.parameters(), strict=True)
    )
    return found


def launch(names, *arguments):
    from support.hf_cases import each

    return each(outcome, names, *arguments)


def runs(names, folder):
    one, two = run_on(1, launch, names, folder / "1", 4), run_on(2, launch, names, folder / "2", 2)
    return one[0], *two, *run_on(3, launch, names, folder / "3", 1, folder / "2")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return runs(list(WORKING), tmp_path_factory.mktemp("trl"))


@pytest.mark.timeout(1200)
@pytest.mark.slow
@pytest.mark.parametrize("name", WORKING)
def test_weights_and_logs_follow_neither_the_processes_nor_a_resume(outcomes, name):
    expected, *others = (each[name] for each in outcomes)
    for found in expected, *others:
        assert not isinstance(found, str), found
        assert found == expected


@pytest.mark.slow
def test_the_manual_lists_each_trainer_as_it_is():
    import trl

    from samestep import hf

    rows = re.findall(r"^\| (`\w+Trainer`.*?) \| (Works|Refused)", (ROOT / "docs/trl.md").read_text(), re.M)
    listed = {name: verdict for names, verdict in rows for name in re.findall(r"`(\w+)Trainer`", names)}
    assert listed == dict.fromkeys(WORKING.values(), "Works") | dict.fromkeys(REFUSED, "Refused")
    sources = "".join(path.read_text() for path in Path(trl.__file__).parent.rglob("*_trainer.py"))
    assert set(re.findall(r"^class ([A-Z]\w+)Trainer\(", sources, re.M)) == listed.keys()
    for name, module in REFUSED.items():
        with pytest.raises(TypeError, match=f"{name}Trainer"):
            hf.exact(getattr(importlib.import_module(module), f"{name}Trainer"))


def without_chance(folder, stock):
    from support import trl_cases
    from support.hf_cases import build, weights

    options = {} if stock else {"micro_batches": 2}
    trainer = build(trl_cases.grpo_without_chance, folder, 1 if stock else 2, stock=stock, **options)
    start = weights(trainer.model)
    trainer.train()
    logs = [
        {n: entry.get(n) for n in ("loss", "reward", "num_tokens")} for entry in trainer.state.log_history
    ]
    return (weights(trainer.model) - start).tolist(), logs[:-1]


@pytest.mark.slow
def test_grpo_computes_what_the_stock_trainer_does_on_as_many_ranks(tmp_path):
    theirs, their_logs = run_on(2, without_chance, tmp_path / "stock", True)[0]
    ours, our_logs = agreed_on(1, without_chance, tmp_path / "ours", False)
    assert max(theirs) > 1e-3
    assert ours == pytest.approx(theirs, abs=1e-6)
    for our, their in zip(our_logs, their_logs, strict=True):
        assert our == pytest.approx(their, abs=1e-5)


def refusals(folder):
    import samestep as ss
    from support.hf_cases import build
    from support.trl_cases import grpo

    with pytest.raises(ss.PromiseError, match=r"\[outside-generation\] use_vllm=True"):
        build(grpo, folder, arguments={"use_vllm": True})
    with pytest.raises(ValueError, match="must be divisible by num_generations"):
        build(grpo, folder, 1, stock=True).train()
    seen = []

    def counting(completions, **_):
        seen.append(None)
        return [float(len(text) + 64 * (len(seen) > 4)) for text in completions]

    with pytest.raises(ss.PromiseError, match=r"\[pass-state\] .*(counting|seen)"):
        build(grpo, folder, reward_funcs=[counting], arguments={"num_iterations": 1}).train()
    with pytest.raises(ValueError, match="12 completions, which do not make whole steps of 8"):
        build(grpo, folder, arguments={"generation_batch_size": 12}).train()


@pytest.mark.slow
def test_rollouts_that_cannot_repeat_are_refused(tmp_path):
    agreed_on(1, refusals, tmp_path)
