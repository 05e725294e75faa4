"""Other people's models, sharded: built whole, and from the meta device and their own files."""

import traceback

import pytest
import torch
import torch.distributed as dist
from torch import optim

import samestep as ss
from support.processes import run_on
from sweeps.architectures import ARCHITECTURES, build

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
# Reformer's own backward uses a block's weights outside its forward.
NAMED = {
    "reformer": "DTensor",
    "reformer__without_dropout": "DTensor",
    "ibert": "[buffer-writes]",
    "big_bird": "[pass-state]",
}
# Every decoder block reads the encoder's output.
OWN_BITS = ("mt5", "bart", "pegasus", "m2m_100", "t5", "marian", "switch_transformers", "whisper")


def without_layer_drop(name):
    model, data, options = build(name)
    for holder in (model.config, *model.modules()):
        vars(holder).update({key: 0 for key in vars(holder) if key.endswith("layerdrop")})
    return model, data, options


def train(name, how, folder):
    with ss.init(seed=1, device="cpu"):
        model, data, options = without_layer_drop(name)
        if how == "whole":
            model.save_pretrained(folder / name)
        elif how == "sharded":
            ss.shard(model)
        else:
            with torch.device("meta"):
                model = without_layer_drop(name)[0]
            ss.shard(model, weights=folder / name)
        optimizer = optim.AdamW(model.parameters(), 0.01)
        step = ss.Step(model, optimizer, lambda m, b: m(**b, **options).loss, clip_norm=1.0)
        for batch in ss.Loader(data, batch_size=8, micro_batches=4).repeat(steps=2):
            step(batch)
        assert step.updates == 2
        return ss.digest(model)


def train_all(ways, folder):
    dist.init_process_group("gloo")
    found = {}
    for name in ARCHITECTURES:
        for how in ways:
            try:
                found[name, how] = train(name, how, folder)
            except Exception:
                found[name, how] = traceback.format_exc()
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (alone,) = run_on(1, train_all, ["whole", "sharded"], folder, patience=1000)
    return alone, run_on(3, train_all, ["from files"], folder, patience=1000)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_same_bits_or_named(runs, name):
    alone, three = runs
    sharded = [alone[name, "sharded"], *(rank[name, "from files"] for rank in three)]
    if name in NAMED:
        assert all(NAMED[name] in error for error in sharded), sharded
    else:
        assert "Traceback" not in sharded[0] and len(set(sharded)) == 1, sharded
        assert name in OWN_BITS or sharded[0] == alone[name, "whole"]
