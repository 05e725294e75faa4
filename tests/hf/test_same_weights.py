"""Every case on 1 process, on 2, and resumed from those on 3. Each count has one launch."""

from importlib.metadata import version

import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_file

import samestep as ss
from support.processes import run_on

QUICK = ("causal", "stream", "best_and_early", "gathered_negatives", "sharded", "callbacks")
SLOW = (
    *("smoothed_and_grouped", "adapter", "bf16", "fp16", "split_stream", "masked_with_workers", "plateau"),
    *("generation", "dpo", "dpo_precomputed", "sharded_adapter", "compiled"),
    *("sft", "own_loader", "own_distributed_sampler", "own_loss_and_sampler"),
    *("qlora", "staged", "sharded_staged"),
    *("adalora", "changing_data", "changing_data_without_workers", "changing_a_frozen_weight"),
    *("lora_in_8_bits", "softmax_loss", "sharded_callbacks", "sharded_with_another_optimizer"),
    *("generating_callback", "sharded_generating_callback", "grown_vocabulary", "sharded_grown_vocabulary"),
)
# These take the batches, and the random draws, that the stock Trainer does.
LIKE_STOCK = ("causal", "adapter", "stream", "best_and_early", "plateau", "generation", "sft", "dpo")


def unbroken(name, folder, accumulation):
    from support.hf_cases import build, result

    return result(build(name, folder, accumulation, **({} if accumulation == 4 else {"micro_batches": 4})))


def resumed(name, folder, earlier):
    from support.hf_cases import RESUMED_AT, build, result

    return result(build(name, folder, 1), f"{earlier}/{name}/checkpoint-{RESUMED_AT.get(name, 3)}")


def beside_stock(name, folder):
    from support.hf_cases import build, result, weights

    # With streams and in Seq2SeqTrainer, the stock code weighs a short last batch's loss as a full one's.
    changes = {case: {"per_device_eval_batch_size": 1} for case in ("stream", "generation")}
    changes["causal"] = {"label_smoothing_factor": 0.1}
    if Version(version("transformers")) < Version("5.27"):
        changes["stream"]["max_steps"] = 3  # Its stock loop takes no step for a stream's short last batch.
    found = []
    for stock in (True, False):
        trainer = build(name, f"{folder}/{stock}", dropout=0, stock=stock, arguments=changes.get(name, {}))
        start = weights(trainer.model)
        found.append((result(trainer)["history"], weights(trainer.model) - start))
    (theirs, their_move), (ours, our_move) = found
    return theirs, ours, their_move.abs().max().item(), (our_move - their_move).abs().max().item()


def launch(function, names, *arguments):
    from support.hf_cases import each

    return each(function, names, *arguments)


def on_one(names, folder):
    return launch(unbroken, names, folder, 4), launch(beside_stock, set(names) & set(LIKE_STOCK), folder)


def runs(names, folder):
    ((one, stock),) = run_on(1, on_one, names, folder / "1")
    two = run_on(2, launch, unbroken, names, folder / "2", 2)
    three = run_on(3, launch, resumed, names, folder / "3", folder / "2")
    return {"one": one, "stock": stock, "two": two, "three": three, "folder": folder}


def succeeded(result):
    assert not isinstance(result, str), result
    return result


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return runs(QUICK, tmp_path_factory.mktemp("trainers"))


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return runs(SLOW, tmp_path_factory.mktemp("trainers"))


@pytest.fixture
def found(request, name):
    return request.getfixturevalue("quick" if name in QUICK else "slow")


def marked(names):
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", marked(QUICK + SLOW))
def test_weights_logs_and_metrics_follow_neither_the_processes_nor_a_resume(found, name):
    expected = succeeded(found["one"][name])
    for results in (*found["two"], *found["three"]):
        assert succeeded(results[name]) == expected


@pytest.mark.parametrize("name", marked(LIKE_STOCK))
def test_the_mathematics_is_the_stock_trainers(found, name):
    theirs, ours, moved, apart = succeeded(found["stock"][name])
    assert moved > 1e-3
    assert apart < 1e-3 * moved
    for our, their in zip(ours, theirs, strict=True):
        assert our == pytest.approx(their, rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_a_callbacks_change_to_the_data_does_not_depend_on_what_was_prefetched(slow):
    assert slow["one"]["changing_data"] == succeeded(slow["one"]["changing_data_without_workers"])


@pytest.mark.slow
def test_code_around_a_sharded_model_does_what_it_does_to_an_unsharded_one(quick, slow):
    found = quick["one"] | slow["one"]
    for name in ("callbacks", "staged", "grown_vocabulary"):
        assert found[f"sharded_{name}"] == succeeded(found[name])
    # The blocks of an encoder and a decoder sum a gradient in another order.
    sharded, plain = (found[f"{kind}generating_callback"]["history"][-1] for kind in ("sharded_", ""))
    assert sharded == pytest.approx(plain, abs=1e-4)


@pytest.mark.slow
def test_a_sharded_adapter_is_saved_with_its_resized_embeddings(slow):
    sharded, plain = (
        load_file(slow["folder"] / f"2/{kind}grown_vocabulary/checkpoint-8/adapter_model.safetensors")
        for kind in ("sharded_", "")
    )
    assert any("wte" in name for name in plain)
    torch.testing.assert_close(sharded, plain, atol=0, rtol=0)


def test_each_sample_is_evaluated_once(quick):
    for name in ("causal", "sharded", "gathered_negatives"):
        assert succeeded(quick["three"][2][name])["history"][-1]["eval_rows"] == 7


def test_early_stopping_keeps_its_count_across_a_resume(quick):
    assert quick["three"][0]["best_and_early"]["history"][-1]["step"] == 5


def test_a_sharded_models_folder_loads(quick):
    from transformers import AutoModelForSeq2SeqLM

    model = AutoModelForSeq2SeqLM.from_pretrained(quick["folder"] / "2/sharded/checkpoint-8")
    assert ss.digest(model) == quick["one"]["sharded"]["digest"]


@pytest.mark.slow
def test_fp16_is_on(quick, slow):
    half, full = (
        runs["one"][name]["history"][0]["loss"] for runs, name in [(slow, "fp16"), (quick, "causal")]
    )
    assert half != full
    assert half == pytest.approx(full, rel=0.01)
