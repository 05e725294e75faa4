"""A stock Trainer's folder, whose files split Mixtral's experts, goes on alike on any processes."""

import pytest

from support.processes import agreed_on

pytestmark = pytest.mark.slow


def trainer(folder, *, stock=False, **options):
    import transformers

    from support.hf_cases import build
    from sweeps.architectures import build as architecture

    transformers.set_seed(0)
    model = architecture("mixtral")[0]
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
