"""A stock Trainer's folder goes on alike on any processes, and another run's folder is left alone."""

import pytest

from support.processes import agreed_on

pytestmark = pytest.mark.slow


def trainer(folder, *, stock=False, **options):
    import transformers

    from support.hf_cases import build
    from sweeps.architectures import build as architecture

    transformers.set_seed(0)
    model = architecture("mixtral")[0]
    model.router_aux_loss_coef = 0  # Which the stock Trainer counts once for each micro-batch.
    return build("causal", folder, stock=stock, model=model, compute_metrics=None, **options)


def with_stock(folder):
    from support.hf_cases import weights

    (stock := trainer(folder, stock=True)).train()
    return weights(stock.model).tolist()


def continued(folder, earlier, fsdp):
    from support.hf_cases import MICRO_BATCHES, RESUMED_AT, result, weights

    ours = trainer(folder, micro_batches=MICRO_BATCHES, arguments={"fsdp": fsdp})
    found = result(ours, f"{earlier}/causal/checkpoint-{RESUMED_AT['causal']}")
    return found, None if fsdp else weights(ours.model).tolist()


def test_the_weights_follow_neither_the_processes_nor_sharding(tmp_path):
    stock = tmp_path / "stock"
    unbroken = agreed_on(1, with_stock, stock)
    expected, weights = agreed_on(1, continued, tmp_path / "1", stock, False)
    assert weights == pytest.approx(unbroken, abs=1e-5)
    assert agreed_on(2, continued, tmp_path / "2", stock, False)[0] == expected
    assert agreed_on(3, continued, tmp_path / "3", stock, True)[0] == expected


def one_after_another(folder):
    from support.hf_cases import build
    from support.warned import refusal_of

    changes = {}, {}, {"learning_rate": 1e-3}, {"bf16": True}
    # Each is built as its turn comes, since accelerate keeps one precision for the whole process.
    trainers = (
        build("causal", folder, arguments={"learning_rate": 1e-2, "use_cpu": True} | c) for c in changes
    )
    return [refusal_of(trainer.train) for trainer in trainers]


def test_only_the_same_run_may_begin_again_in_its_folder(tmp_path):
    first, same, other, narrower = agreed_on(1, one_after_another, tmp_path)
    assert (first, same) == (None, None)
    assert other.startswith("[other-run]")
    assert "was 0.01 and is now 0.001" in other
    assert "was 'no' and is now 'bf16'" in narrower
