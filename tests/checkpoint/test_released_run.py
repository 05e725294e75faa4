"""A right run that 0.1.0 saved goes on as it would have, though a new one takes another course."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import samestep as ss
from samestep.checkpoint.format.manifest import Manifest
from support.processes import agreed_on
from support.workloads import build

# Written at commit ef207b5: `train(folder, 2)`, and in parameters.json the result of `train(another, 6)`.
RELEASED = Path(__file__).parents[1] / "data/checkpoint-v1-seeds"


def train(folder, steps):
    with ss.init(seed=3, device="cpu"):
        ss.seed_everything(7)
        held_out, samples = (TensorDataset(torch.randn(n, 4, 5), torch.randint(3, (n, 5))) for n in (9, 23))
        loaders = [ss.Loader(each, batch_size=8, micro_batches=3) for each in (held_out, samples)]
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Conv1d(4, 3, 1))
        step = ss.Step(model, optim.SGD(model.parameters(), 0.5), lambda m, b: F.cross_entropy(m(b[0]), b[1]))
        with ss.Checkpoints(folder, step, loaders[1]):
            for batch in loaders[1].repeat(steps=steps):
                step(batch)
        return nn.utils.parameters_to_vector(model.parameters()).tolist()


@pytest.mark.filterwarnings("ignore:Bits may differ")
def test_it_keeps_its_order_its_dropout_and_its_weighting(tmp_path):
    expected = json.loads((RELEASED / "parameters.json").read_text())
    resumed = train(shutil.copytree(RELEASED, tmp_path / "one"), 6)
    assert resumed == pytest.approx(expected, abs=1e-5)  # Another CPU may round otherwise.
    assert agreed_on(2, train, shutil.copytree(RELEASED, tmp_path / "two"), 6) == resumed
    assert train(tmp_path / "new", 6) != pytest.approx(expected, abs=1e-2)


@pytest.mark.filterwarnings("ignore:Bits may differ")
def test_so_does_one_whose_step_has_only_the_first_entries(tmp_path):
    (path,) = shutil.copytree(RELEASED, tmp_path / "run").glob("step-*/manifest.json")
    document = {"unlisted": {}, "ranks": [], "beside": {}} | json.loads(path.read_text())
    for key in ("members", "optimizers", "attributes"):  # As at commit c614f3d.
        del document["objects"]["Step"]["state"][key]
    path.write_bytes(Manifest(**{key: document[key] for key in Manifest.__annotations__}).to_bytes())
    expected = json.loads((RELEASED / "parameters.json").read_text())
    assert train(tmp_path / "run", 6) == pytest.approx(expected, abs=1e-5)


def test_a_step_takes_a_state_dict_with_only_the_first_entries(run):
    (step, loader), (resumed, _) = build("mlp"), build("mlp")
    batches = loader.repeat(steps=2)
    step(next(batches))
    state = copy.deepcopy(step.state_dict())
    resumed.load_state_dict(
        {key: state[key] for key in state.keys() - {"members", "optimizers", "attributes"}}
    )
    batch = next(batches)
    twin = build("mlp")[1]
    twin.load_state_dict({"step": 1})
    assert step(batch).fingerprint == resumed(next(twin.repeat(steps=2))).fingerprint
    assert ss.digest(step.model) == ss.digest(resumed.model)
